"""One call of `learn`, from a source to the model and an account of what it learned."""

import dataclasses
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from clvit.config.loading import as_json, method_name
from clvit.data import names, reading
from clvit.data.labelled import Source
from clvit.errors import UserError
from clvit.lifecycle import cautions, evaluation, intake, ledger, next_task, recipes
from clvit.lifecycle.predictor import predictor_of
from clvit.lifecycle.saved import Trained
from clvit.lifecycle.scores import Scores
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
        calibration_error: In points, on the same images.
        scored: How many images those were.
        scored_on: Which they were, in words.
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

    def __str__(self) -> str:
        kinds = {
            "New classes": self.new_classes,
            "New images of known classes": self.improved_classes,
        }
        lines = [f"{kind}: {_listed(counts)}." for kind, counts in kinds.items() if counts]
        if not lines:
            lines.append("There was nothing new to learn, so the model is unchanged.")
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
        return "\n".join(lines)


def teach(
    before: Trained | None, recipe: ConfigDict, source: Source, scratch: Path
) -> tuple[Trained, Lesson]:
    """Learns what is new in `source` as one task. If nothing is, `before` itself comes back."""
    reading.announce(source)
    _warn_of_twins(before, sorted(source.train.classes))
    listing = reading.list_images(source.train)
    taken = intake.take_in(before, recipe, listing.classes)
    recipe, triage = taken.recipe, taken.triage
    _report_conflicts(triage)
    counts = {name: len(images) for name, images in triage.new.items()}
    improved = {
        name: counts.pop(name) for name in (before.classes if before else ()) if name in counts
    }
    skipped = listing.skipped + len(triage.moved) + sum(map(len, triage.doubled))
    lesson = Lesson(counts, improved, triage.known, skipped)
    if not triage.new:
        if before:
            return before, lesson
        raise UserError(f"Every image in {source.name} stands in two classes. Keep each in one.")
    if not before and len(counts) == 1:
        log.warning(
            "The model will have only one class, %s, and so answer that for every image with "
            "probability 1, until it learns a second.",
            *counts,
        )

    config = recipes.for_addition(recipe, [*counts.values()])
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
    model, held_out = next_task.learn(before, config, triage.new, taken.looks, scratch)
    change = f"learning {total:,} images from {Path(source.name).resolve().name}"
    model = dataclasses.replace(model, config=as_json(recipe), change=change)
    lesson = dataclasses.replace(lesson, method=method_name(config))
    if test := source.test:
        try:
            scores = evaluation.score(predictor_of(model), test, model)
        except UserError as error:  # The learning is good, whatever is wrong with these.
            log.warning("%s was not scored: %s", test.name, error)
        else:
            cautions.of_classes(model, triage.new, scores)
            return model, _scored(lesson, scores, f"images in {test.name}")
    cautions.of_classes(model, triage.new, held_out)
    if not held_out:
        return model, lesson
    covered = len(set(held_out.truth.tolist()))
    return model, _scored(
        lesson, held_out, f"held-out images of {covered} of the {len(model.classes)} classes"
    )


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
            "If a class has a new name, use `clvit classes MODEL_DIR rename`. To correct images, "
            "remove the class that they were learned as, and learn the folder again."
        )


def _listed(counts: dict[str, int]) -> str:
    return names.listed((f"{name} ({count:,})" for name, count in counts.items()), _MOST_LISTED)
