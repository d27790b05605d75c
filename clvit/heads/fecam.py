"""FeCAM (Goswami et al., 2023): the least Mahalanobis distance under each class's correlations."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from clvit.heads import statistics
from clvit.heads.base import Head, HeadParams, HeadStats, Logits, Operation
from clvit.heads.statistics import Features, Labels, Linear, Square, Statistics, unit_length

_CLASSES_AT_ONCE = 32  # Bounds memory, since each class needs a copy of the embeddings.
_ONLY_LABEL = np.zeros(1, int)  # In its own statistics, a class has the label 0.


class FeCAM(Head):
    """Works on L2-normalised embeddings, and keeps each class's own scatter under "classes"."""

    name = "fecam"
    keys = ("fecam.",)
    cannot: ClassVar[Mapping[Operation, str]] = {
        "carry": "keeps features of length 1, which cannot follow a change of the backbone"
    }

    def inputs(self, embeddings: Features) -> Features:
        return unit_length(super().inputs(embeddings))

    def add(self, stats: HeadStats | None, inputs: Features, labels: Labels) -> HeadStats:
        before = stats or statistics.empty(inputs.shape[1], has_scatter=False)
        return _added(before, inputs, labels, 1)

    def remove(self, stats: HeadStats, inputs: Features, labels: Labels) -> HeadStats:
        return _added(stats, inputs, labels, -1)

    def drop(self, stats: HeadStats, label: int) -> HeadStats:
        return _with_classes(statistics.dropped(stats, label), {})

    def merge(self, stats: HeadStats, other: HeadStats, labels: Labels) -> HeadStats:
        joined = {
            label: statistics.joined(_of_class(stats, label), _of_class(other, theirs), _ONLY_LABEL)
            for theirs, label in enumerate(labels)
            if other["counts"][theirs]
        }
        return _with_classes(statistics.joined(stats, other, labels), joined)

    def merge_classes(self, stats: HeadStats, source: int, target: int) -> HeadStats:
        joined = statistics.joined(_of_class(stats, target), _of_class(stats, source), _ONLY_LABEL)
        return _with_classes(statistics.merged(stats, source, target), {target: joined})

    def fit(self, stats: HeadStats, trained: Linear, task: int) -> HeadParams:
        settings, (classes, width) = self.config.fecam, stats["means"].shape
        precisions = np.empty((classes, width, width), np.float32)
        for label in range(classes):
            scatter = _of_class(stats, label)["scatter"]
            shrunk = correlation(scatter, settings.shrinkage, settings.off_diagonal)
            precisions[label] = np.linalg.inv(shrunk)
        return {"means": stats["means"].astype(np.float32), "precisions": precisions}

    def served(self, fitted: HeadParams, columns: Sequence[int], temperature: float) -> HeadParams:
        precisions = fitted["precisions"][columns] / np.float32(temperature)
        return {"means": fitted["means"][columns], "precisions": precisions}

    def logits(self, fitted: HeadParams, embeddings: Features) -> Logits:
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


def _of_class(stats: HeadStats, label: int) -> Statistics:
    own = stats.get("classes", {}).get(str(label))
    return own or statistics.empty(stats["means"].shape[1], has_scatter=True)


def _added(stats: HeadStats, inputs: Features, labels: Labels, sign: int) -> HeadStats:
    changed = {}
    for label in np.unique(labels):
        rows = inputs[labels == label]
        changed[label] = statistics.added(
            _of_class(stats, label), rows, _ONLY_LABEL.repeat(len(rows)), sign
        )
    return _with_classes(statistics.added(stats, inputs, labels, sign), changed)


def _with_classes(stats: HeadStats, changed: Mapping[int, Statistics]) -> HeadStats:
    """Replaces the statistics of the `changed` classes, and drops classes that have no image."""
    present = np.flatnonzero(stats["counts"]).tolist()
    return stats | {"classes": {str(k): changed.get(k) or _of_class(stats, k) for k in present}}
