"""Scores a model on labelled images."""

import collections
import dataclasses
import logging
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clvit.classifier import answers, groups, unknowns
from clvit.classifier.answers import Prediction
from clvit.classifier.metrics import Evaluation, per_class
from clvit.classifier.model import SavedModel
from clvit.classifier.predictor import Predictor
from clvit.classifier.scores import Scores
from clvit.data.examples import Pixels
from clvit.data.image_summary import Inspector, Summary
from clvit.data.labelled import ImageRef, Source, Split
from clvit.data.sources import names, reader
from clvit.errors import UserError
from clvit.training import progress

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Observed:
    """Labelled images, each with the name of its class and the model's prediction."""

    classes: list[str]  # The model's.
    images: list[ImageRef]
    labels: list[str]
    predictions: list[Prediction]
    learned: int = 0  # How many were left out, as in `Evaluation`.

    def where(self, is_known: bool) -> "Observed":
        """Returns the images of the model's classes, or else the others."""
        known = {*self.classes}
        places = [k for k, label in enumerate(self.labels) if (label in known) == is_known]
        images, labels = [self.images[k] for k in places], [self.labels[k] for k in places]
        return Observed(self.classes, images, labels, [self.predictions[k] for k in places])

    def scores(self) -> Scores:
        """Scores the likeliest class of each known image, even if it was called unknown."""
        known, places = self.where(True), {name: k for k, name in enumerate(self.classes)}
        truth = np.array([places[label] for label in known.labels])
        best = np.array([places[next(iter(one.top))] for one in known.predictions])
        return Scores(
            self.classes, truth, best, np.array([p.probability for p in known.predictions])
        )


def observe(
    predictor: Predictor,
    source: Source,
    model: SavedModel | None,
    rate: float | None = None,
    coverage: float | None = None,
) -> Observed:
    """Answers for the source's test images, or all if it sets none apart. An export has no `model`.

    With unknown classes among them, `rate` has its default.
    """
    reader.announce(source)
    split, known = source.test or source.train, known_names(predictor, model)
    has_unknown = any(name not in known for name in split.classes)
    rate = answers.unknown_rate(has_unknown and bool(predictor.held_out), rate)
    return _observed(predictor, split, model, rate, coverage)


def known_names(predictor: Predictor, model: SavedModel | None) -> dict[str, str]:
    """Returns the class that each name stands for. Only a `model` remembers former names."""
    return model.present_names if model else {name: name for name in predictor.classes}


def score(predictor: Predictor, split: Split, model: SavedModel | None) -> Scores:
    """Answers for the images of known classes."""
    return _observed(predictor, split, model, None, None).scores()


def _observed(
    predictor: Predictor,
    split: Split,
    model: SavedModel | None,
    rate: float | None,
    coverage: float | None,
) -> Observed:
    """Without a `rate`, it leaves out the classes that the model does not know."""
    known, answer = known_names(predictor, model), answers.answerer(predictor, 1, rate, coverage)
    _report_unknown(split, known, is_left_out=rate is None)
    backbone, learned = predictor.backbone, model.class_of_image if model else {}
    inspector = Inspector(backbone.decoding)
    listing = reader.list_images(
        split,
        only=known if rate is None else (),
        for_scoring=True,
        stamps=model.images.stamps if model else {},
        examine=lambda image: image.digest in learned or inspector.inspect(image),
    )
    if listing.skipped:
        log.warning("%d file(s) were skipped.", listing.skipped)
    given = {image: known.get(name, name) for name, own in listing.classes.items() for image in own}
    unseen = [image for image in given if image.digest not in learned]
    if model and unseen:
        are_copies = _are_copies(model, inspector.summaries(unseen))
        unseen = [image for image, is_copy in zip(unseen, are_copies, strict=True) if not is_copy]
    truth, left_out = _without_doubled({i: given[i] for i in unseen}), len(given) - len(unseen)
    if not any(name in known for name in truth.values()):
        if left_out:
            raise UserError(
                f"The model has learned the images of its classes in {split.name}, or copies of "
                "them, so a score would say nothing. Give images that it has not learned."
            )
        raise UserError(f"{split.name} holds no image of a class that the model knows.")
    if left_out:
        log.warning("Left out %d image(s) that the model has learned, or copies of them.", left_out)

    def load(image: ImageRef) -> Pixels:
        return backbone.transform.plain(inspector.with_pixels(image).read(backbone.decoding))

    stream = backbone.stream(truth, load)
    predictions = [answer(embedding) for _, embedding in progress.counted(stream, len(truth))]
    return Observed(predictor.classes, [*truth], [*truth.values()], predictions, left_out)


def _are_copies(model: SavedModel, summaries: Sequence[Summary]) -> list[bool]:
    """Whether each image has the pixels of a learned one, or is a near-duplicate of one."""
    are_near = groups.are_copies_of(model.images, [one.fingerprint for one in summaries])
    pairs = zip(summaries, are_near, strict=True)
    return [is_near or one.pixel_digest in model.images.row_of for one, is_near in pairs]


def _without_doubled(truth: dict[ImageRef, str]) -> dict[ImageRef, str]:
    """Leaves out each image that stands in two classes, since one of its labels must be wrong."""
    labels = collections.Counter(digest for digest, _ in {(i.digest, k) for i, k in truth.items()})
    if doubled := [image.name for image in truth if labels[image.digest] > 1]:
        log.warning("Left out images that stand in two classes: %s.", names.listed(doubled))
    return {image: name for image, name in truth.items() if labels[image.digest] == 1}


def _report_unknown(split: Split, known: Mapping[str, str], is_left_out: bool) -> None:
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
            "%s classes that the model does not know: %s.%s",
            "Left out" if is_left_out else "Scoring as unknown the",
            names.listed(unknown, 20),
            advice,
        )


def summary(observed: Observed, model: SavedModel | None) -> Evaluation:
    """Adds the answers up."""
    known, others = observed.where(True), observed.where(False)
    scores, tasks, first = known.scores(), model.additions if model else [], known.predictions[0]
    extras: dict[str, Any] = {}
    if first.novelty is not None:
        extras["known_rejected"] = unknowns.rejected(known.predictions)
    if others.labels:
        extras["unknown"] = unknowns.of(known.predictions, others.labels, others.predictions)
    if first.candidates is not None:
        sets = [one.candidates or [] for one in known.predictions]
        extras["coverage"] = 100 * sum(map(list.__contains__, sets, known.labels)) / len(sets)
        extras["candidates"] = sum(map(len, sets)) / len(sets)
    sizes = np.bincount(scores.truth).tolist()
    right = np.bincount(scores.truth, scores.answers == scores.truth).tolist()
    scored = [(scores.classes[k], size, right[k]) for k, size in enumerate(sizes) if size]
    by_task = {str(k): own for k, task in enumerate(tasks, start=1) if (own := scores.of(task))}
    precision, recall, f1 = per_class(scores)
    by_class = {name: 100 * (count / size) for name, size, count in scored}
    return Evaluation(
        scores.accuracy,
        scores.calibration_error,
        len(scores),
        by_class=by_class,
        by_addition={number: own.accuracy for number, own in by_task.items()},
        images_by_class={name: size for name, size, _ in scored},
        images_by_addition={number: len(own) for number, own in by_task.items()},
        confusions=[
            {"label": label, "taken_for": answer, "images": count}
            for label, answer, count in scores.confusions(len(scores))
        ],
        learned=observed.learned,
        balanced_accuracy=statistics.fmean(by_class.values()),
        precision=statistics.fmean(precision.values()),
        recall=statistics.fmean(recall.values()),
        f1=statistics.fmean(f1.values()),
        precision_by_class=precision,
        recall_by_class=recall,
        f1_by_class=f1,
        **extras,
    )
