"""The metric in which the images of a class spread alike in every direction."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from clvit.heads.statistics import Counts, Means, Square, Statistics

Squares = Float[np.ndarray, " classes"]

_PRIOR_IMAGES = 1.5  # For each value of an embedding: how many images the round prior is worth.
# Taking off all of a mean's noise is unbiased, but lets a class of one image win too often.
_NOISE_TAKEN_OFF, _MOST_TAKEN_OFF = 0.6, 0.7


class Metric(NamedTuple):
    """The inverse covariance, and under it a new image's expected squared distance to its class."""

    precision: Square
    spread: float

    def squared_lengths(self, means: Means, counts: Counts) -> Squares:
        """Returns those of the classes' means, less their noise."""
        return less_noise(((means @ self.precision) * means).sum(axis=1), counts, self.spread)


def metric(kept: Statistics, least_shrinkage: float) -> Metric:
    """Inverts the pooled covariance, shrunk towards a multiple of I."""
    width, degrees = len(kept["scatter"]), int(kept["degrees"])
    if not degrees or not np.trace(kept["scatter"]):  # One image a class has no spread.
        return Metric(np.eye(width) / scale_of(kept["means"], kept["counts"]), 0.0)
    covariance = kept["scatter"] / degrees
    shrinkage = shrinkage_for(width, degrees, least_shrinkage)
    sphere = np.trace(covariance) / width * np.eye(width)
    precision = np.linalg.inv((1 - shrinkage) * covariance + shrinkage * sphere)
    learned = float((covariance * precision).sum())
    return Metric(precision, spread_of_new(learned, shrinkage, degrees))


def shrinkage_for(width: int, degrees: int, least: float) -> float:
    """The fewer the images, the greater it is."""
    return max(least, 1 / (1 + degrees / (_PRIOR_IMAGES * width)))


def spread_of_new(learned: float, shrinkage: float, degrees: int) -> float:
    """The learned images shaped the metric, so they lie closer, by their mean leverage."""
    return learned / (1 - (1 - shrinkage) * learned / degrees)


def scale_of(means: Means, counts: Counts) -> float:
    """Returns the variance that stands in where no class has any spread: that of the means."""
    return means[counts > 0].var(axis=0).mean() or 1


def less_noise(squares: Squares, counts: Counts, spread: float) -> Squares:
    """Takes from the means' squared lengths the noise that a mean of few images has."""
    noise = _NOISE_TAKEN_OFF * spread / counts.clip(1)
    return squares - np.minimum(noise, _MOST_TAKEN_OFF * squares)
