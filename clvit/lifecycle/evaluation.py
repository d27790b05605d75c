"""Scores a model on a folder of class folders."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from clvit.data import folders
from clvit.errors import UserError
from clvit.lifecycle import ledger
from clvit.lifecycle.predictor import Predictor
from clvit.lifecycle.saved import Trained
from clvit.lifecycle.scores import Scores
from clvit.training import progress

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """How a model did on a folder.

    Attributes:
        accuracy: In percent.
        calibration_error: The mean gap between confidence and accuracy, in points.
        images: How many were scored.
        by_class: The accuracy on each class that had any.
    """

    accuracy: float
    calibration_error: float
    images: int
    by_class: dict[str, float]


def summary(scores: Scores) -> Evaluation:
    """Adds the scores up."""
    by_class = {name: own.accuracy for name in scores.classes if (own := scores.of([name]))}
    return Evaluation(scores.accuracy, scores.calibration_error, len(scores), by_class)


def folder_to_score(root: Path) -> Path:
    """Returns its test folder if it has one, and else the one that holds its classes."""
    train, test = folders.splits(root)
    return test or train


def evaluate(predictor: Predictor, folder: Path, model: Trained | None = None) -> Scores:
    """Scores the images of known classes. A `model` brings its former names and learned images."""
    listing, places = folders.list_classes(folder), {n: k for k, n in enumerate(predictor.classes)}
    names = ledger.present_names(model) if model else {name: name for name in places}
    unknown = [name for name in listing.classes if name not in names]
    if len(unknown) == len(listing.classes):
        raise UserError(
            f"The model knows none of the classes in {folder}, such as {unknown[0]}. "
            f"Name the class folders as it does, such as {predictor.classes[0]}."
        )
    if unknown:
        log.warning("Left out classes that the model does not know: %s.", ", ".join(unknown))
    if listing.skipped:
        log.warning("%d file(s) were skipped.", listing.skipped)
    known = {name: files for name, files in listing.classes.items() if name in names}
    truth = {path: places[names[name]] for name, files in known.items() for path in files}
    learned = ledger.learned_as(model) if model else {}
    if seen := sum(digest in learned for files in known.values() for digest in files.values()):
        log.warning("The model has learned %d of these images, so its scores are too high.", seen)

    stream = predictor.backbone.stream(truth, predictor.backbone.pixels)
    shown = progress.counted(stream, len(truth))
    best = [next(iter(predictor.ranking(embedding, 1).items())) for _, embedding in shown]
    answers, confidence = [places[name] for name, _ in best], [share for _, share in best]
    return Scores(predictor.classes, *map(np.array, ([*truth.values()], answers, confidence)))
