"""How well a model tells the images of classes that it does not know from the others."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from clvit.classifier.answers import Prediction


@dataclasses.dataclass(frozen=True)
class Unknowns:
    """How a model did on images of classes that it does not know.

    Attributes:
        images: How many there were.
        caught: The percentage that it called unknown.
        auroc: The chance, in percent, that such an image has a higher novelty than a known one.
        by_class: Each class's `images`, the percentage `caught`, and what the others were most
            often `taken_for`, if there were any.
    """

    images: int
    caught: float
    auroc: float
    by_class: dict[str, dict[str, Any]]


def of(
    known: Sequence[Prediction], labels: Sequence[str], others: Sequence[Prediction]
) -> Unknowns:
    """Scores the `others`, whose classes are `labels`, against the `known`."""
    by_class = collections.defaultdict(list)
    for label, prediction in zip(labels, others, strict=True):
        by_class[label].append(prediction)
    novelties = (np.array([one.novelty for one in own]) for own in (known, others))
    rows = {label: _row(own) for label, own in by_class.items()}
    return Unknowns(len(others), rejected(others), auroc(*novelties), rows)


def rejected(predictions: Sequence[Prediction]) -> float:
    """Returns the percentage that have no label."""
    return 100 * sum(not one.label for one in predictions) / len(predictions)


def auroc(known: np.ndarray, unknown: np.ndarray) -> float:
    """Returns the area under the ROC curve, in percent. A tie counts half."""
    known = np.sort(known)
    below = np.searchsorted(known, unknown, "left") + np.searchsorted(known, unknown, "right")
    return 50 * float(below.mean()) / len(known)


def _row(predictions: Sequence[Prediction]) -> dict[str, Any]:
    mistakes = collections.Counter(one.label for one in predictions if one.label)
    taken_for = mistakes.most_common(1)[0][0] if mistakes else None
    return {"images": len(predictions), "caught": rejected(predictions), "taken_for": taken_for}
