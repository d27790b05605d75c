"""Whitening by the pooled within-class covariance, shrunk towards a multiple of the identity."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from clvit.heads.statistics import Counts, Means, Square, Statistics

Squares = Float[np.ndarray, " classes"]

_PRIOR_IMAGES_PER_DIMENSION = (
    1.5  # The identity prior counts as this many images for each feature dimension.
)
# Subtracting all of a mean's noise is unbiased, but lets a class of one image win too often.
_NOISE_SUBTRACTED, _MOST_SUBTRACTED = 0.6, 0.7


class Metric(NamedTuple):
    """The inverse covariance, and a new image's expected squared distance to its class mean."""

    precision: Square
    spread: float

    def squared_lengths(self, means: Means, counts: Counts) -> Squares:
        """Returns the squared Mahalanobis norms of the class means, corrected for noise."""
        return subtract_noise(((means @ self.precision) * means).sum(axis=1), counts, self.spread)


def metric(stats: Statistics, least_shrinkage: float) -> Metric:
    """Inverts the pooled covariance, shrunk towards a multiple of I."""
    width, degrees = len(stats["scatter"]), int(stats["degrees"])
    if not degrees or not np.trace(stats["scatter"]):  # As with one image per class.
        return Metric(np.eye(width) / variance_of_means(stats["means"], stats["counts"]), 0.0)
    covariance = stats["scatter"] / degrees
    shrinkage = shrinkage_for(width, degrees, least_shrinkage)
    sphere = np.trace(covariance) / width * np.eye(width)
    precision = np.linalg.inv((1 - shrinkage) * covariance + shrinkage * sphere)
    learned = float((covariance * precision).sum())
    return Metric(precision, held_out_spread(learned, shrinkage, degrees))


def shrinkage_for(width: int, degrees: int, least: float) -> float:
    """Returns max(least, 1 / (1 + n / 1.5d)), for n degrees of freedom and d features."""
    return max(least, 1 / (1 + degrees / (_PRIOR_IMAGES_PER_DIMENSION * width)))


def held_out_spread(learned: float, shrinkage: float, degrees: int) -> float:
    """Corrects the training images' mean squared distance for their leverage on the covariance."""
    return learned / (1 - (1 - shrinkage) * learned / degrees)


def variance_of_means(means: Means, counts: Counts) -> float:
    """Returns the variance of the class means, for use when there is no within-class variance."""
    return means[counts > 0].var(axis=0).mean() or 1


def subtract_noise(squares: Squares, counts: Counts, spread: float) -> Squares:
    """Subtracts the sampling noise, about spread / count, from each mean's squared norm."""
    noise = _NOISE_SUBTRACTED * spread / counts.clip(1)
    return squares - np.minimum(noise, _MOST_SUBTRACTED * squares)
