"""One call of `learn`, from a source to the model and an account of what it learned."""

import dataclasses
import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from clvit.classifier import evaluation, features, ledger, locations, markers
from clvit.classifier.predictor import predictor_of
from clvit.classifier.saved import Trained
from clvit.classifier.scores import Scores
from clvit.config.loading import as_json, method_name
from clvit.data.labelled import ImageRef, Source
from clvit.data.sources import names, reader
from clvit.errors import UserError
from clvit.learn import corrections, data_warnings, intake, recipes, train_task, training_gate
from clvit.models import networks
from clvit.training import devices

log = logging.getLogger(__name__)

_MOST_LISTED = 10


@dataclasses.dataclass(frozen=True)
class Lesson:
    """What `learn` did. Printing it gives a few lines.

    Attributes:
        new_classes: The number of images of each class that the model did not have.
        improved_classes: The number of new images of each class that it had.
        known: How many images it had learned before.
        skipped: How many files were broken, had moved class or stood in two.
        method: What learned them, such as "frozen". Empty if there was nothing new.
        accuracy: In percent, on images that the model was not fitted to. None if there were none.
            On held-out images each class weighs the same, whatever its size.
        calibration_error: In points, on the same images.
        scored: How many images those were.
        scored_on: Which they were, in words.
        relabelled: How many images were moved to the class that they are in now.
        gone: When relabelling, the paths of learned images that the source no longer has.
        notes: In sentences, what else changed, what remains of a relabelled image's old class,
            and whether training was kept.
        withdrawn: How many images were left out because they had been forgotten or removed.
    """

    new_classes: dict[str, int]
    improved_classes: dict[str, int]
    known: int
    skipped: int
    method: str = ""
    accuracy: float | None = None
    calibration_error: float | None = None
    scored: int = 0
    scored_on: str = ""
    relabelled: int = 0
    gone: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    withdrawn: int = 0

    def __str__(self) -> str:
        kinds = {
            "New classes": self.new_classes,
            "New images of known classes": self.improved_classes,
        }
        lines = [f"{kind}: {_listed(counts)}." for kind, counts in kinds.items() if counts]
        if self.relabelled:
            lines.append(f"Relabelled {self.relabelled:,} image(s).")
        if not lines:
            outcome = "" if self.notes else ", so the model is unchanged"
            lines.append(f"There was nothing new to learn{outcome}.")
        elif self.accuracy is None:
            lines.append("There were too few images or classes to say how well it does.")
        else:
            lines.append(
                f"Accuracy is {self.accuracy:.1f}% and the calibration error "
                f"{self.calibration_error:.1f} points, on {self.scored:,} {self.scored_on}."
            )
        left = {"already learned": self.known, "skipped": self.skipped}
        if counts := [f"{count:,} {reason}" for reason, count in left.items() if count]:
            lines.append(f"Other images: {', '.join(counts)}.")
        if self.withdrawn:
            lines.append(
                f"Left out {self.withdrawn:,} image(s) that were forgotten or removed. --relearn "
                "learns them again."
            )
        if self.gone:
            lines.append(
                f"{len(self.gone):,} learned image(s) are gone from the source, and still in the "
                "model. `clvit forget MODEL_DIR PATH...` withdraws them."
            )
        return "\n".join([*lines, *self.notes])


def teach(
    before: Trained | None,
    recipe: ConfigDict,
    source: Source,
    scratch: Path | None = None,
    *,
    relabel: bool = False,
    relearn: bool = False,
) -> tuple[Trained, Lesson]:
    """Learns what is new in `source` as one task. If nothing changes, it returns `before`.

    Training saves under `scratch`, if given.
    """
    source = reader.without_placeholders(source, before.classes if before else ())
    reader.announce(source)
    _warn_of_twins(before, sorted(source.train.classes))
    taken = intake.take_in(before, recipe, source.train, relearn)
    return teach_taken(before, taken, source, [source.name], scratch, relabel)


def teach_taken(
    before: Trained | None,
    taken: intake.Intake,
    source: Source,
    roots: Sequence[str],
    scratch: Path | None,
    relabel: bool = False,
) -> tuple[Trained, Lesson]:
    """Does the same with images that have been looked at. Paths are kept relative to `roots`."""
    unchanged = before
    recipe, sizes = taken.recipe, {name: len(own) for name, own in taken.triage.new.items()}
    improved = {name: sizes[name] for name in (before.classes if before else ()) if name in sizes}
    lesson = Lesson({}, improved, taken.triage.known, 0, withdrawn=taken.withdrawn)
    if before:
        mended = corrections.mend(before, taken, source.name, relabel)
        before, taken = mended.model, mended.taken
        lesson = dataclasses.replace(
            lesson, relabelled=mended.relabelled, gone=mended.gone, notes=mended.notes
        )
    triage, known = taken.triage, {*(before.classes if before else ())}
    _report_conflicts(triage)
    counts = {name: len(images) for name, images in triage.new.items() if name not in known}
    skipped = taken.broken + len(triage.moved) + sum(map(len, triage.doubled))
    lesson = dataclasses.replace(lesson, new_classes=counts, skipped=skipped)
    if not triage.new:
        if before:
            located = _located(before, triage.present, roots)
            if before is not unchanged or _paths(located) == _paths(before):
                return (before if before is unchanged else located), lesson
            notes = ["It has noted where its images are now."]
            return located, dataclasses.replace(lesson, notes=notes)
        raise UserError(f"Every image in {source.name} stands in two classes. Keep each in one.")
    if not before and len(counts) == 1:
        log.warning(
            "The model will have only one class, %s, and so answer that for every image with "
            "probability 1, until it learns a second.",
            *counts,
        )

    at_hand = triage.present | {image.digest: image for own in triage.new.values() for image in own}
    config = recipes.for_addition(
        recipe,
        [*counts.values()],
        lambda: training_gate.unchecked(before, at_hand) if before else [],
    )
    total = sum(map(len, triage.new.values()))
    log.info(
        "Learning %s images by %s on %s, under the %s head, on %s in %s.",
        f"{total:,}",
        method_name(config),
        config.model.weights or "a ConViT",
        config.head,
        devices.describe(),
        networks.resolve_precision(config.precision),
    )
    model, held_out = train_task.learn(before, config, triage.new, taken.looks, scratch)
    if rival := recipes.to_beat(recipe, config):
        frozen, its_scores = train_task.learn(before, rival, triage.new, taken.looks, scratch)
        verdict = training_gate.judge(model, frozen, at_hand)
        lesson = dataclasses.replace(lesson, notes=[*lesson.notes, str(verdict)])
        if not verdict.has_helped:
            model, held_out, config = frozen, its_scores, rival
    change = f"learning {total:,} images from {Path(source.name).resolve().name}"
    model = dataclasses.replace(model, config=as_json(recipe), change=change)
    model = features.trimmed(markers.inherited(_located(model, at_hand, roots)))
    lesson = dataclasses.replace(lesson, method=method_name(config))
    if test := source.test:
        try:
            scores = evaluation.score(predictor_of(model), test, model)
        except UserError as error:  # The learning is good, whatever is wrong with these.
            log.warning("%s was not scored: %s", test.name, error)
        else:
            data_warnings.of_classes(model, triage.new, scores)
            return model, _scored(lesson, scores, f"images in {test.name}")
    data_warnings.of_classes(model, triage.new, held_out)
    if not held_out:
        return model, lesson
    covered = len(set(held_out.truth.tolist()))
    images = f"held-out images of {covered} of the {len(model.classes)} classes, weighed equally"
    return model, _scored(lesson, held_out, images)


def _located(model: Trained, at_hand: Mapping[bytes, ImageRef], roots: Sequence[str]) -> Trained:
    if not model.recipe().heads.keep_features:
        return model
    return model.with_entries(learned=locations.noted(model.state["learned"], at_hand, roots))


def _paths(model: Trained) -> list[str]:
    return locations.paths(model.state["learned"])


def _warn_of_twins(model: Trained | None, given: Sequence[str]) -> None:
    """Names each new class that is spelled nearly as another. It may be meant, as A beside a."""
    known = ledger.present_names(model) if model else {}
    for name, other in names.twins(given, [*known]).items():
        other = known.get(other, other)
        merge = shlex.join(
            ["clvit", "classes", "MODEL_DIR", "merge", other, name, f"--into={other}"]
        )
        log.warning(
            "%r becomes a class of its own, beside %r. If they are one, stop and spell them alike, "
            "or afterwards run: %s",
            name,
            other,
            merge,
        )


def _scored(lesson: Lesson, scores: Scores, images: str) -> Lesson:
    return dataclasses.replace(
        lesson,
        accuracy=scores.accuracy,
        calibration_error=scores.calibration_error,
        scored=len(scores),
        scored_on=images,
    )


def _report_conflicts(triage: ledger.Triage) -> None:
    for copies in triage.doubled:
        log.warning("Skipped one image that is in two classes: %s.", " and ".join(copies))
    for image, name in triage.moved.items():
        log.warning("Skipped %s, which has moved class: it was learned as %s.", image.name, name)
    if triage.moved:
        log.warning(
            "If a class has a new name, use `clvit classes MODEL_DIR rename`. To correct these "
            "images' labels, learn again with --relabel."
        )


def _listed(counts: dict[str, int]) -> str:
    return names.listed((f"{name} ({count:,})" for name, count in counts.items()), _MOST_LISTED)
