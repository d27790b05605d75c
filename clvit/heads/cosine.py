"""The nearest class mean by cosine similarity, after whitening and centring the features.

A blurred or unusual image lies between its class mean and the centre of all classes. A distance, as
in the discriminant head, then picks a class near the centre, but the direction stays right. The
image's own norm is the same for every class, so the head is a linear layer.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from clvit.heads import statistics, whitening
from clvit.heads.base import HeadParams, HeadStats
from clvit.heads.moments import MomentsHead
from clvit.heads.statistics import Counts, Linear, Means

_Columns = Float[np.ndarray, "width columns"]
Whiten = Callable[[_Columns], _Columns]  # Multiplies by the inverse covariance.

# With few classes, one may lie at the centre and have no direction, as "ripe" does between "green"
# and "rotten". So angles are measured from a point above the centre, in one extra dimension. A very
# high point would rank the classes by distance. Its squared height is _HEIGHT / number of classes.
_HEIGHT = 1000


class Cosine(MomentsHead):
    """Keeps each class's mean and count, and the classes' pooled scatter."""

    name = "cosine"
    keys = (*MomentsHead.keys, "heads.shrinkage")
    has_scatter = True

    def fit(self, stats: HeadStats, trained: Linear, task: int) -> HeadParams:
        precision, spread = whitening.metric(stats, self.config.heads.shrinkage)
        return layer(stats["means"], stats["counts"], lambda columns: precision @ columns, spread)


def layer(means: Means, counts: Counts, whiten: Whiten, spread: float) -> Linear:
    """Returns the cosine head as a linear layer. `spread` is `whitening.Metric.spread`."""
    is_live = counts > 0
    centre, height = means[is_live].mean(axis=0), _HEIGHT / is_live.sum()
    directions = whiten((means - centre).T)
    squares = ((means - centre).T * directions).sum(axis=0)
    lengths = np.sqrt(whitening.subtract_noise(squares, counts, spread) + height)
    kernel = directions / lengths
    return statistics.in_float32({"kernel": kernel, "bias": height / lengths - centre @ kernel})
