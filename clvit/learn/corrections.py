"""What `learn` does about the images that a model has already, before it learns the others."""

import dataclasses
import logging

from clvit.classifier import backfill, features, locations
from clvit.classifier.calibration import refitted
from clvit.classifier.saved import Trained
from clvit.edit import forgetting
from clvit.learn import intake
from clvit.learn.intake import Intake

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Mended:
    """The model to go on from, what it is to learn, and those parts of the `Lesson`."""

    model: Trained
    taken: Intake
    relabelled: int
    gone: list[str]
    notes: list[str]


def mend(before: Trained, taken: Intake, source: str, relabel: bool) -> Mended:
    """Follows `heads.keep_features`. To `relabel`, it withdraws the moved images, to learn anew.

    If there is nothing to do, the model is `before` itself.
    """
    triage, keeps = taken.triage, taken.recipe.heads.keep_features
    gone = locations.gone(before.state["learned"], triage.present, source) if relabel else []
    for path in gone:
        log.warning("%s was learned, and is gone.", path)
    model, notes = _keeping(before, taken) if keeps else _not_keeping(before)
    if not keeps and (triage.new or (relabel and triage.moved)):
        model = backfill.with_probes(model, triage.present)
    moved = {image.digest for image in triage.moved} if relabel else set()
    if moved:
        model = backfill.completed(model, triage.present, moved)
        taken, choice = intake.with_moved(taken), forgetting.by_digest(moved)
        if remains := forgetting.remains(model, choice):
            notes += ["Something stays of their earlier labels.", *remains]
        rest = forgetting.without(model, choice, spared=taken.triage.new)
        if emptied := sorted({*model.classes} - {*rest.classes}):
            notes.append(f"No image is left of {', '.join(emptied)}, so it is no class any more.")
        model = rest
    if model is not before and not taken.triage.new:
        model = dataclasses.replace(refitted(model), change="noting its images")
    return Mended(model, taken, len(moved), gone, notes)


def _keeping(before: Trained, taken: Intake) -> tuple[Trained, list[str]]:
    present, had = taken.triage.present, features.are_kept(before).sum()
    if not present:
        return before, []
    model = backfill.completed(before, present, present)
    has = features.are_kept(model)
    if before.recipe().heads.keep_features and has.sum() == had:
        return before, []
    notes = [f"It now keeps the features of {has.sum():,} of its {len(has):,} earlier images."]
    if model.has_trained and not has.all() and model.head().is_closed_form:
        notes.append("Its backbone has trained, so it needs all of them in one source.")
    return _switched(model, True), notes


def _not_keeping(before: Trained) -> tuple[Trained, list[str]]:
    if not before.recipe().heads.keep_features:
        return before, []
    return _switched(before, False), ["It now keeps no paths or features, and no earlier version."]


def _switched(model: Trained, keeps: bool) -> Trained:
    heads = model.config["heads"] | {"keep_features": keeps}
    return dataclasses.replace(model, config=model.config | {"heads": heads})
