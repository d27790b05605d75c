"""Judges each labelled image by all the others, in closed form.

The classes are Gaussians with one shrunk covariance. Leaving an image out moves its class's mean
and takes one outer product off the scatter, so the Sherman-Morrison formula gives its distances to
all classes without another inversion.
"""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float

from clvit.heads.discriminant import likeliest_shrinkage
from clvit.heads.statistics import Features, Labels, Means, Square

Mask = Bool[np.ndarray, " examples"]

_LEAST_SHRINKAGE = 0.5  # More than a head takes, since wrong labels distort the covariance.


@dataclasses.dataclass(frozen=True)
class Gaussians:
    """Classes in a space where their covariance is the identity.

    Attributes:
        whitening: Takes features there.
        means: Each class's, there.
        counts: How many images each has.
        weight: That of one image's outer product in the covariance.
    """

    whitening: Square
    means: Means
    counts: Labels
    weight: float

    @classmethod
    def fit(cls, features: Features, labels: Labels, classes: int) -> "Gaussians":
        """Fits them to all these images."""
        counts = np.bincount(labels, minlength=classes)
        means = np.zeros((classes, features.shape[1]))
        np.add.at(means, labels, features)
        means /= counts.clip(1)[:, None]
        degrees = max(len(labels) - int(np.count_nonzero(counts)), 1)
        covariance = np.zeros((features.shape[1],) * 2)
        for rows in pieces(len(labels)):
            deviations = features[rows] - means[labels[rows]]
            covariance += deviations.T @ deviations / degrees
        if not np.trace(covariance):
            return cls(np.eye(len(covariance)), means, counts, 0.0)
        shrinkage = max(_LEAST_SHRINKAGE, likeliest_shrinkage(covariance, degrees))
        variances, axes = np.linalg.eigh(covariance)
        whitening = axes / np.sqrt((1 - shrinkage) * variances + shrinkage * variances.mean())
        return cls(whitening, means @ whitening, counts, (1 - shrinkage) / degrees)

    def distances(
        self, features: Features, labels: Labels, was_fitted: Mask
    ) -> Float[np.ndarray, "examples classes"]:
        """Returns the squared distances to the classes, as they would be without each image.

        The mean of n images is itself off by 1/n of their squared spread, so each distance is
        divided by 1 + 1/n. A class with no other image is infinitely far.
        """
        points, rows = features @ self.whitening, np.arange(len(labels))
        own, size = points - self.means[labels], self.counts[labels]
        squared = _squared(points)[:, None] - 2 * points @ self.means.T + _squared(self.means)[None]
        along_own = (points * own).sum(axis=1, keepdims=True) - own @ self.means.T
        stretch = np.where(was_fitted, size / (size - 1).clip(1), 1)
        lost = self.weight * stretch * was_fitted
        squared += (lost / (1 - lost * _squared(own)))[:, None] * along_own**2
        squared[rows, labels] *= stretch**2
        others = np.tile(self.counts, (len(labels), 1))
        others[rows, labels] -= was_fitted
        return np.where(others > 0, squared.clip(0) * others / (others + 1), np.inf)


def pieces(count: int, size: int = 2048) -> list[slice]:
    """Cuts that many rows into runs, so that nothing grows with images times classes."""
    return [slice(start, start + size) for start in range(0, count, size)]


def unit(vectors: Features) -> Features:
    """Scales each row to length 1."""
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def _squared(vectors: Features) -> Float[np.ndarray, " examples"]:
    return np.square(vectors).sum(axis=1)
