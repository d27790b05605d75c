"""The figures of an evaluation, and how they are shown."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from clvit.classifier import tables
from clvit.classifier.scores import Scores
from clvit.classifier.tables import Cell, Number, Table
from clvit.classifier.unknowns import Unknowns

ByClass = dict[str, float]

_CONFUSIONS = 10
_LEGEND = (
    "Precision is how often an answer of that class was right, recall is how many of its images\n"
    "were recognised, and F1 is their harmonic mean. All are in percent."
)


def per_class(scores: Scores) -> tuple[ByClass, ByClass, ByClass]:
    """Returns the precision, recall and F1 of each class that had an image or was an answer."""
    images, answers, right = (
        np.bincount(places, minlength=len(scores.classes))
        for places in (scores.truth, scores.answers, scores.truth[scores.truth == scores.answers])
    )

    def percent(part: np.ndarray, whole: np.ndarray) -> ByClass:
        values = 100 * (part / np.maximum(whole, 1))
        return {scores.classes[k]: float(values[k]) for k in np.flatnonzero(images + answers)}

    return percent(right, answers), percent(right, images), percent(2 * right, images + answers)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """How a model did on labelled images. Printing it gives what `clvit evaluate` does.

    Precision, recall and F1 are in percent, on the images of known classes. As in scikit-learn,
    they cover each class that had an image or was given as an answer, and 0 / 0 counts as 0.

    Attributes:
        accuracy: In percent.
        calibration_error: The mean gap between confidence and accuracy, in points.
        images: How many of known classes were scored.
        by_class: The accuracy on each class that had any.
        by_addition: The same for the classes that each `learn` added, by its number from "1".
        images_by_class: How many images each figure of `by_class` is of.
        images_by_addition: The same for `by_addition`.
        confusions: Each kind of mistake, the commonest first, as `label`, `taken_for` and `images`.
        unknown: How well it told classes that it does not know from the others, if there were any.
        known_rejected: The percentage of known images that it called unknown, if there were unknown
            classes or a rate was given.
        coverage: If one was asked for, the percentage of known images whose class was a candidate.
        candidates: How many candidates those images had, on average.
        learned: How many images were left out, because the model has learned them or their copies.
        balanced_accuracy: The mean of `by_class`, in which each class weighs the same.
        precision: The macro average, which is the mean of `precision_by_class`.
        recall: The mean of `recall_by_class`.
        f1: The mean of `f1_by_class`.
        precision_by_class: How many of the answers that named each class were right.
        recall_by_class: How many of each class's images got the right answer.
        f1_by_class: The harmonic mean of each class's precision and recall.
    """

    accuracy: float
    calibration_error: float
    images: int
    by_class: dict[str, float]
    by_addition: dict[str, float] = dataclasses.field(default_factory=dict)
    images_by_class: dict[str, int] = dataclasses.field(default_factory=dict)
    images_by_addition: dict[str, int] = dataclasses.field(default_factory=dict)
    confusions: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    unknown: Unknowns | None = None
    known_rejected: float | None = None
    coverage: float | None = None
    candidates: float | None = None
    learned: int = 0
    _: dataclasses.KW_ONLY
    balanced_accuracy: float
    precision: float
    recall: float
    f1: float
    precision_by_class: dict[str, float]
    recall_by_class: dict[str, float]
    f1_by_class: dict[str, float]

    def __str__(self) -> str:
        return tables.text_of("\n".join(_sentences(self)), *_tables(self))

    def __repr__(self) -> str:
        return tables.text_of(*self._preview())

    def _repr_html_(self) -> str:
        return tables.html_of(*self._preview())

    def _preview(self) -> list[str | Table]:
        return ["\n".join(_sentences(self)), *map(tables.shortened, _tables(self))]


def _sentences(result: Evaluation) -> Iterator[str]:
    yield (
        f"Accuracy is {result.accuracy:.1f}% and the calibration error "
        f"{result.calibration_error:.1f} points, on {result.images:,} images."
    )
    if result.learned:
        yield f"Another {result.learned:,} were left out: it has learned them, or copies of them."
    yield "The calibration error is the mean gap between its confidence and how often it is right."
    yield f"Balanced accuracy, which weighs classes equally, is {result.balanced_accuracy:.1f}%."
    yield (
        f"Averaged over the classes (macro), precision is {result.precision:.1f}%, "
        f"recall {result.recall:.1f}% and F1 {result.f1:.1f}%."
    )
    if absent := len(result.f1_by_class) - len(result.by_class):
        yield (
            f"{absent:,} class(es) had no image here but were given as answers. They count as 0 "
            "in these three averages."
        )
    if unknown := result.unknown:
        yield (
            f"It caught {unknown.caught:.1f}% of {unknown.images:,} images of unknown classes. "
            f"Its score for telling them from known ones (AUROC) is {unknown.auroc:.1f}, where 50 "
            "is chance and 100 is perfect."
        )
    if result.known_rejected is not None:
        yield f"It called {result.known_rejected:.1f}% of the known images unknown."
    if result.coverage is not None:
        yield (
            f"The right class was a candidate for {result.coverage:.1f}% of the known images, "
            f"which had {result.candidates:.2f} candidates on average."
        )


def _tables(result: Evaluation) -> list[Table]:
    by_class: list[dict[str, Cell]] = [
        {
            "Class": name,
            "Images": _count(result.images_by_class.get(name, 0)),
            "Precision": Number(result.precision_by_class[name]),
            "Recall": Number(result.recall_by_class[name]),
            "F1": Number(f1),
        }
        for name, f1 in result.f1_by_class.items()
    ]
    by_addition: list[dict[str, Cell]] = [
        {"Addition": k, "Images": _count(result.images_by_addition[k]), "Accuracy": Number(value)}
        for k, value in result.by_addition.items()
        if len(result.by_addition) > 1  # One row would repeat the accuracy.
    ]
    unknowns: list[dict[str, Cell]] = [
        {
            "Unknown class": name,
            "Images": _count(one["images"]),
            "Caught": Number(one["caught"]),
            "Else mostly taken for": one["taken_for"],
        }
        for name, one in (result.unknown.by_class if result.unknown else {}).items()
    ]
    confusions: list[dict[str, Cell]] = [
        {"Class": one["label"], "Taken for": one["taken_for"], "Images": _count(one["images"])}
        for one in result.confusions[:_CONFUSIONS]
    ]
    captioned = {
        _LEGEND: by_class,
        "This is the accuracy on the classes that each `learn` added.": by_addition,
        "The model has not learned these classes, and should call their images unknown.": unknowns,
        "These are the commonest mistakes.": confusions,
    }
    return [Table("", caption, rows) for caption, rows in captioned.items() if rows]


def _count(images: int) -> Number:
    return Number(images, style=",d")
