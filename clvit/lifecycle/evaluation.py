"""Scores a model on labelled images."""

import collections
import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from clvit.data import copies, names, reading
from clvit.data.examples import Pixels
from clvit.data.labelled import ImageRef, Source, Split
from clvit.errors import UserError
from clvit.lifecycle import cautions, ledger
from clvit.lifecycle.predictor import Predictor
from clvit.lifecycle.saved import Trained
from clvit.lifecycle.scores import Scores
from clvit.training import progress

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """How a model did on labelled images.

    Attributes:
        accuracy: In percent.
        calibration_error: The mean gap between confidence and accuracy, in points.
        images: How many were scored.
        by_class: The accuracy on each class that had any.
        by_addition: The same for the classes that each `learn` added, by its number from "1".
        images_by_class: How many images each figure of `by_class` is of.
        images_by_addition: The same for `by_addition`.
        confusions: Each kind of mistake, the commonest first, as `label`, `taken_for` and `images`.
    """

    accuracy: float
    calibration_error: float
    images: int
    by_class: dict[str, float]
    by_addition: dict[str, float] = dataclasses.field(default_factory=dict)
    images_by_class: dict[str, int] = dataclasses.field(default_factory=dict)
    images_by_addition: dict[str, int] = dataclasses.field(default_factory=dict)
    confusions: list[dict[str, Any]] = dataclasses.field(default_factory=list)


def evaluate(predictor: Predictor, source: Source, model: Trained | None) -> Evaluation:
    """Scores the source's test images, or all if it sets none apart. An export has no `model`."""
    reading.announce(source)
    scores = score(predictor, source.test or source.train, model)
    return _summary(scores, model.additions if model else ())


def known_names(predictor: Predictor, model: Trained | None) -> dict[str, str]:
    """Returns the class that each name stands for. Only a `model` remembers former names."""
    return ledger.present_names(model) if model else {name: name for name in predictor.classes}


def score(predictor: Predictor, split: Split, model: Trained | None) -> Scores:
    """Answers for the images of known classes."""
    known = known_names(predictor, model)
    _report_unknown(split, known)
    listing = reading.list_images(split, only=known, for_scoring=True)
    if listing.skipped:
        log.warning("%d file(s) were skipped.", listing.skipped)
    places = {name: place for place, name in enumerate(predictor.classes)}
    truth = {image: places[known[name]] for name, own in listing.classes.items() for image in own}
    learned = ledger.learned_as(model) if model else {}
    if seen := sum(image.digest in learned for image in truth):
        log.warning("The model has learned %d of these images, so its scores are too high.", seen)
    labels = collections.Counter(digest for digest, _ in {(i.digest, k) for i, k in truth.items()})
    if doubled := [image.name for image in truth if labels[image.digest] > 1]:
        log.warning(
            "Some images stand in two classes, and count in both: %s.", names.listed(doubled)
        )

    backbone, prints = predictor.backbone, []

    def load(image: ImageRef) -> Pixels:
        pixels = image.read(backbone.decoding)
        if learned and image.digest not in learned:
            prints.append(copies.fingerprint(pixels))
        return backbone.transform.plain(pixels)

    stream = backbone.stream(truth, load)
    shown = progress.counted(stream, len(truth))
    best = [next(iter(predictor.ranking(embedding, 1).items())) for _, embedding in shown]
    if model:
        cautions.of_scored_copies(model, prints)
    answers, confidence = [places[name] for name, _ in best], [share for _, share in best]
    return Scores(predictor.classes, *map(np.array, ([*truth.values()], answers, confidence)))


def _report_unknown(split: Split, known: Mapping[str, str]) -> None:
    unknown = sorted(name for name in split.classes if name not in known)
    twins = [pair for pair in names.twins(unknown, [*known]).items() if pair[1] in known]
    advice = "".join(f" If {name!r} is its {other!r}, spell it so." for name, other in twins[:3])
    if len(unknown) == len(split.classes):
        raise UserError(
            f"The model knows none of the classes in {split.name}, such as {unknown[0]}."
            + (advice or f" Name them as it does, such as {next(iter(known.values()))}.")
        )
    if unknown:
        log.warning(
            "Left out classes that the model does not know: %s.%s",
            names.listed(unknown, 20),
            advice,
        )


def _summary(scores: Scores, tasks: Sequence[Collection[str]]) -> Evaluation:
    by_class = {name: own for name in scores.classes if (own := scores.of([name]))}
    by_task = {str(k): own for k, task in enumerate(tasks, start=1) if (own := scores.of(task))}
    return Evaluation(
        scores.accuracy,
        scores.calibration_error,
        len(scores),
        by_class={name: own.accuracy for name, own in by_class.items()},
        by_addition={number: own.accuracy for number, own in by_task.items()},
        images_by_class={name: len(own) for name, own in by_class.items()},
        images_by_addition={number: len(own) for number, own in by_task.items()},
        confusions=[
            {"label": label, "taken_for": answer, "images": count}
            for label, answer, count in scores.confusions(len(scores))
        ],
    )
