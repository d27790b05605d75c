"""The nearest-class-mean classifier, by cosine similarity."""

import numpy as np

from clvit.heads import statistics
from clvit.heads.base import Fitted, Kept
from clvit.heads.moments import MomentsHead
from clvit.heads.statistics import Linear


def nearest_mean(kept: statistics.Statistics) -> Linear:
    """Chooses the class whose mean has the greatest cosine with the features."""
    lengths = np.linalg.norm(kept["means"], axis=1)
    return {"kernel": kept["means"].T / np.where(lengths, lengths, 1), "bias": 0 * lengths}


class ClassMean(MomentsHead):
    """Keeps each class's mean and count."""

    name = "class_mean"

    def fit(self, kept: Kept, trained: Linear, task: int) -> Fitted:
        return statistics.in_float32(nearest_mean(kept))
