"""The base class of the linear heads that are fitted to class means and a pooled scatter."""

from collections.abc import Sequence
from typing import ClassVar

from clvit.heads import carrying, novelty, statistics
from clvit.heads.base import Fitted, Kept, LinearHead
from clvit.heads.statistics import Features, Labels


class MomentsHead(LinearHead):
    """Keeps the classes' means and counts, and their pooled scatter if `has_scatter`."""

    keys: ClassVar[tuple[str, ...]] = ("heads.carry",)
    has_scatter: ClassVar[bool] = False

    def add(self, kept: Kept | None, inputs: Features, labels: Labels) -> Kept:
        before = kept or statistics.empty(inputs.shape[1], self.has_scatter)
        return statistics.added(before, inputs, labels)

    def remove(self, kept: Kept, inputs: Features, labels: Labels) -> Kept:
        return statistics.added(kept, inputs, labels, sign=-1)

    def drop(self, kept: Kept, label: int) -> Kept:
        return statistics.dropped(kept, label)

    def merge(self, kept: Kept, other: Kept, labels: Labels) -> Kept:
        return statistics.joined(kept, other, labels)

    def merge_classes(self, kept: Kept, source: int, target: int) -> Kept:
        return statistics.merged(kept, source, target)

    def carry(self, kept: Kept, move: carrying.AffineMap) -> Kept:
        return carrying.carried(kept, move)

    def detector(self, kept: Kept, columns: Sequence[int]) -> Fitted:
        if not self.has_scatter:
            return {}
        return novelty.detector(kept, columns, self.config.heads.shrinkage)
