"""The nearest-class-mean classifier, by cosine similarity."""

import numpy as np

from clvit.heads import statistics
from clvit.heads.base import HeadParams, HeadStats
from clvit.heads.moments import MomentsHead
from clvit.heads.statistics import Linear


def nearest_mean(stats: statistics.Statistics) -> Linear:
    """Chooses the class whose mean has the greatest cosine with the features."""
    lengths = np.linalg.norm(stats["means"], axis=1)
    return {"kernel": stats["means"].T / np.where(lengths, lengths, 1), "bias": 0 * lengths}


class ClassMean(MomentsHead):
    """Keeps each class's mean and count."""

    name = "class_mean"

    def fit(self, stats: HeadStats, trained: Linear, task: int) -> HeadParams:
        return statistics.in_float32(nearest_mean(stats))
