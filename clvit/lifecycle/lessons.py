"""One call of `learn`, from a folder to the model and an account of what it took in."""

import dataclasses
import logging
from pathlib import Path

from ml_collections import ConfigDict

from clvit.config.loading import as_json, method_name
from clvit.data import folders
from clvit.errors import UserError
from clvit.lifecycle import evaluation, learning, ledger, recipes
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
    before: Trained | None, recipe: ConfigDict, folder: Path, scratch: Path
) -> tuple[Trained, Lesson]:
    """Returns the model after learning what is new in `folder`. That may be `before` itself."""
    train, test = folders.splits(folder)
    listing = folders.list_classes(train)
    if not before:
        _refuse_a_level_too_high(train, listing.classes)
    news = ledger.news(before, listing.classes)
    _report(news)
    counts = {name: len(files) for name, files in news.classes.items()}
    known = {
        name: counts.pop(name) for name in (before.classes if before else ()) if name in counts
    }
    skipped = listing.skipped + len(news.moved) + sum(map(len, news.doubled))
    lesson = Lesson(counts, known, news.known, skipped)
    if not news.classes:
        if before:
            return before, lesson
        raise UserError(f"Every image in {folder} stands in two classes. Keep each in one.")

    config = recipes.for_addition(recipe, [*counts.values()])
    total = sum(map(len, news.classes.values()))
    log.info(
        "Learning %s images by %s on %s, under the %s head, on %s in %s.",
        f"{total:,}",
        method_name(config),
        config.model.weights or "a ConViT",
        config.head,
        devices.describe(),
        networks.resolve_precision(config.precision),
    )
    model, scores = learning.learn(before, config, news.classes, scratch)
    change = f"learning {total:,} images from {folder.resolve().name}"
    model = dataclasses.replace(model, config=as_json(recipe), change=change)
    lesson = dataclasses.replace(lesson, method=method_name(config))
    if test:
        try:
            return model, _scored(
                lesson, evaluation.evaluate(predictor_of(model), test, model), f"images in {test}"
            )
        except UserError as error:  # The learning is good, whatever is wrong with these.
            log.warning("%s was not scored: %s", test, error)
    if not scores:
        return model, lesson
    covered = len(set(scores.truth.tolist()))
    return model, _scored(
        lesson, scores, f"held-out images of {covered} of the {len(model.classes)} classes"
    )


def _refuse_a_level_too_high(folder: Path, classes: folders.Classes) -> None:
    places = [path.relative_to(folder).parts for own in classes.values() for path in own]
    if len(classes) == 1 and min(map(len, places)) > 2 and len({one[1] for one in places}) > 1:
        inner = folder / places[0][0]
        raise UserError(
            f"{folder} has one class, and that holds only folders. If those are the classes, give "
            f"{inner}. Otherwise put an image directly in it."
        )


def _scored(lesson: Lesson, scores: Scores, images: str) -> Lesson:
    return dataclasses.replace(
        lesson,
        accuracy=scores.accuracy,
        calibration_error=scores.calibration_error,
        scored=len(scores),
        scored_on=images,
    )


def _report(news: ledger.News) -> None:
    for paths in news.doubled:
        log.warning("Skipped one image that is in two classes: %s.", " and ".join(map(str, paths)))
    for path, name in news.moved.items():
        log.warning("Skipped %s, which has moved class: it was learned as %s.", path, name)
    if news.moved:
        log.warning(
            "If a class has a new name, use `clvit classes MODEL_DIR rename`. To correct images, "
            "remove the class that they were learned as, and learn the folder again."
        )


def _listed(counts: dict[str, int]) -> str:
    shown = [f"{name} ({count:,})" for name, count in counts.items()][:_MOST_LISTED]
    more = f" and {len(counts) - len(shown)} more" if len(counts) > len(shown) else ""
    return ", ".join(shown) + more
