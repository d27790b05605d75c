"""FeCAM (Goswami et al., 2023): the least Mahalanobis distance under each class's correlations."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from clvit.heads import statistics
from clvit.heads.base import Fitted, Head, Kept, Logits, Operation
from clvit.heads.statistics import Features, Labels, Linear, Square, Statistics, unit_length

_CLASSES_AT_ONCE = 32  # Bounds memory, since each class needs a copy of the embeddings.
_ALONE = np.zeros(1, int)  # In its own statistics, a class has the label 0.


class FeCAM(Head):
    """Works on L2-normalised embeddings, and keeps each class's own scatter under "classes"."""

    name = "fecam"
    keys = ("fecam.",)
    cannot: ClassVar[Mapping[Operation, str]] = {
        "carry": "keeps features of length 1, which cannot follow a change of the backbone"
    }

    def inputs(self, embeddings: Features) -> Features:
        return unit_length(super().inputs(embeddings))

    def add(self, kept: Kept | None, inputs: Features, labels: Labels) -> Kept:
        before = kept or statistics.empty(inputs.shape[1], has_scatter=False)
        return _added(before, inputs, labels, 1)

    def remove(self, kept: Kept, inputs: Features, labels: Labels) -> Kept:
        return _added(kept, inputs, labels, -1)

    def drop(self, kept: Kept, label: int) -> Kept:
        return _with_classes(statistics.dropped(kept, label), {})

    def merge(self, kept: Kept, other: Kept, labels: Labels) -> Kept:
        joined = {
            label: statistics.joined(_own(kept, label), _own(other, theirs), _ALONE)
            for theirs, label in enumerate(labels)
            if other["counts"][theirs]
        }
        return _with_classes(statistics.joined(kept, other, labels), joined)

    def merge_classes(self, kept: Kept, source: int, target: int) -> Kept:
        joined = statistics.joined(_own(kept, target), _own(kept, source), _ALONE)
        return _with_classes(statistics.merged(kept, source, target), {target: joined})

    def fit(self, kept: Kept, trained: Linear, task: int) -> Fitted:
        settings, (classes, width) = self.config.fecam, kept["means"].shape
        precisions = np.empty((classes, width, width), np.float32)
        for label in range(classes):
            scatter = _own(kept, label)["scatter"]
            shrunk = correlation(scatter, settings.shrinkage, settings.off_diagonal)
            precisions[label] = np.linalg.inv(shrunk)
        return {"means": kept["means"].astype(np.float32), "precisions": precisions}

    def served(self, fitted: Fitted, columns: Sequence[int], temperature: float) -> Fitted:
        precisions = fitted["precisions"][columns] / np.float32(temperature)
        return {"means": fitted["means"][columns], "precisions": precisions}

    def logits(self, fitted: Fitted, embeddings: Features) -> Logits:
        means, distances = fitted["means"], []
        inputs = unit_length(embeddings[:, : means.shape[1]]).astype(means.dtype)
        for start in range(0, len(means), _CLASSES_AT_ONCE):
            part = slice(start, start + _CLASSES_AT_ONCE)
            gaps = inputs[None] - means[part, None]
            distances.append(((gaps @ fitted["precisions"][part]) * gaps).sum(axis=2))
        return -inputs.__array_namespace__().concat(distances).T


def correlation(scatter: Square, shrinkage: float, off_diagonal: float) -> Square:
    """Shrinks a scatter matrix as FeCAM does, and normalises it to a correlation matrix."""
    width, total = len(scatter), np.trace(scatter)
    if total < 1e-12:  # One image has no spread.
        return np.eye(width)
    on, off = total / width, (scatter.sum() - total) / (width * (width - 1))
    shrunk = scatter + np.where(np.eye(width), shrinkage * on, off_diagonal * off)
    deviations = np.sqrt(np.diag(shrunk))
    return shrunk / np.outer(deviations, deviations)


def _own(kept: Kept, label: int) -> Statistics:
    own = kept.get("classes", {}).get(str(label))
    return own or statistics.empty(kept["means"].shape[1], has_scatter=True)


def _added(kept: Kept, inputs: Features, labels: Labels, sign: int) -> Kept:
    changed = {}
    for label in np.unique(labels):
        rows = inputs[labels == label]
        changed[label] = statistics.added(_own(kept, label), rows, _ALONE.repeat(len(rows)), sign)
    return _with_classes(statistics.added(kept, inputs, labels, sign), changed)


def _with_classes(kept: Kept, changed: Mapping[int, Statistics]) -> Kept:
    """Replaces the statistics of the `changed` classes, and drops classes that have no image."""
    present = np.flatnonzero(kept["counts"]).tolist()
    return kept | {"classes": {str(k): changed.get(k) or _own(kept, k) for k in present}}
