"""The class mean with the greatest cosine, once the features are whitened and centred.

A blurred or unusual image lies between its class and the centre of all classes. By distance, as the
discriminant goes, it then falls to whichever class is near the centre. Its direction stays right.
An image's own length is the same for every class, so the head is a linear layer.
"""

import numpy as np

from clvit.heads import statistics, whitening
from clvit.heads.base import Fitted, Kept
from clvit.heads.moments import MomentsHead
from clvit.heads.statistics import Linear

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
        metric, is_live = whitening.metric(kept, self.config.heads.shrinkage), kept["counts"] > 0
        centre, height = kept["means"][is_live].mean(axis=0), _HEIGHT / is_live.sum()
        means = kept["means"] - centre
        lengths = np.sqrt(metric.squared_lengths(means, kept["counts"]) + height)
        kernel = metric.precision @ means.T / lengths
        return statistics.in_float32({"kernel": kernel, "bias": height / lengths - centre @ kernel})
