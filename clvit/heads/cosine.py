"""The class mean with the greatest cosine, once the features are whitened and centred.

A blurred or unusual image lies between its class and the centre of all classes. By distance, as the
discriminant goes, it then falls to whichever class is near the centre. Its direction stays right.
An image's own length is the same for every class, so the head is a linear layer.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from clvit.heads import statistics, whitening
from clvit.heads.base import Fitted, Kept
from clvit.heads.moments import MomentsHead
from clvit.heads.statistics import Counts, Linear, Means

_Columns = Float[np.ndarray, "width columns"]
Whiten = Callable[[_Columns], _Columns]  # Multiplies by the inverse covariance.

# Of a few classes, one may lie at the centre and have no direction, as "ripe" does between "green"
# and "rotten". So the angles are taken from a point outside the features' space, above the centre.
# From far above they rank the classes as distances do. Its squared height is this over
# the number of classes.
_HEIGHT = 1000


class Cosine(MomentsHead):
    """Keeps each class's mean and count, and the classes' pooled scatter."""

    name = "cosine"
    keys = (*MomentsHead.keys, "heads.shrinkage")
    has_scatter = True

    def fit(self, kept: Kept, trained: Linear, task: int) -> Fitted:
        precision, spread = whitening.metric(kept, self.config.heads.shrinkage)
        return layer(kept["means"], kept["counts"], lambda columns: precision @ columns, spread)


def layer(means: Means, counts: Counts, whiten: Whiten, spread: float) -> Linear:
    """Returns the head of these classes. `spread` is that of `whitening.Metric`."""
    is_live = counts > 0
    centre, height = means[is_live].mean(axis=0), _HEIGHT / is_live.sum()
    directions = whiten((means - centre).T)
    squares = ((means - centre).T * directions).sum(axis=0)
    lengths = np.sqrt(whitening.less_noise(squares, counts, spread) + height)
    kernel = directions / lengths
    return statistics.in_float32({"kernel": kernel, "bias": height / lengths - centre @ kernel})
