"""The metric in which the images of a class spread alike in every direction."""

from typing import NamedTuple

import numpy as np

from clvit.heads.statistics import Square, Statistics

_PRIOR_IMAGES = 1.5  # For each value of an embedding: how many images the round prior is worth.
# Taking off all of a mean's noise is unbiased, but lets a class of one image win too often.
_NOISE_TAKEN_OFF, _MOST_TAKEN_OFF = 0.6, 0.7


class Metric(NamedTuple):
    """The inverse covariance, and under it a new image's expected squared distance to its class."""

    precision: Square
    spread: float

    def squared_lengths(self, means: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Returns those of the classes' means, less the noise that a mean of few images has."""
        squares = ((means @ self.precision) * means).sum(axis=1)
        noise = _NOISE_TAKEN_OFF * self.spread / counts.clip(1)
        return squares - np.minimum(noise, _MOST_TAKEN_OFF * squares)


def metric(kept: Statistics, least_shrinkage: float) -> Metric:
    """Shrinks the pooled covariance towards a multiple of I, the more the fewer the images."""
    width, degrees = len(kept["scatter"]), int(kept["degrees"])
    if not degrees or not np.trace(kept["scatter"]):  # One image a class has no spread.
        scale = kept["means"][kept["counts"] > 0].var(axis=0).mean()
        return Metric(np.eye(width) / (scale or 1), 0.0)
    covariance = kept["scatter"] / degrees
    shrinkage = max(least_shrinkage, 1 / (1 + degrees / (_PRIOR_IMAGES * width)))
    sphere = np.trace(covariance) / width * np.eye(width)
    precision = np.linalg.inv((1 - shrinkage) * covariance + shrinkage * sphere)
    # The learned images shaped the metric, so they lie closer. Their mean leverage says how much.
    learned = float((covariance * precision).sum())
    return Metric(precision, learned / (1 - (1 - shrinkage) * learned / degrees))
