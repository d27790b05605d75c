"""The base class of the linear heads that are fitted to class means and a pooled scatter."""

from collections.abc import Sequence
from typing import ClassVar

from clvit.heads import carrying, novelty, statistics
from clvit.heads.base import HeadParams, HeadStats, LinearHead
from clvit.heads.statistics import Features, Labels


class MomentsHead(LinearHead):
    """Keeps the classes' means and counts, and their pooled scatter if `has_scatter`."""

    keys: ClassVar[tuple[str, ...]] = ("heads.carry",)

    def add(self, stats: HeadStats | None, inputs: Features, labels: Labels) -> HeadStats:
        before = stats or statistics.empty(inputs.shape[1], self.has_scatter)
        return statistics.added(before, inputs, labels)

    def remove(self, stats: HeadStats, inputs: Features, labels: Labels) -> HeadStats:
        return statistics.added(stats, inputs, labels, sign=-1)

    def drop(self, stats: HeadStats, label: int) -> HeadStats:
        return statistics.dropped(stats, label)

    def merge(self, stats: HeadStats, other: HeadStats, labels: Labels) -> HeadStats:
        return statistics.joined(stats, other, labels)

    def merge_classes(self, stats: HeadStats, source: int, target: int) -> HeadStats:
        return statistics.merged(stats, source, target)

    def carry(self, stats: HeadStats, move: carrying.AffineMap) -> HeadStats:
        return carrying.carried(stats, move)

    def detector(self, stats: HeadStats, columns: Sequence[int]) -> HeadParams:
        if not self.has_scatter:
            return {}
        return novelty.detector(stats, columns, self.config.heads.shrinkage)
