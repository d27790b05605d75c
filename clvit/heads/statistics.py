"""Class statistics, and the heads that follow from them in closed form. All is float64 NumPy."""

import numpy as np
from jaxtyping import Float, Int

Features = Float[np.ndarray, "examples width"]
Means = Float[np.ndarray, "classes width"]
Square = Float[np.ndarray, "width width"]
Linear = dict[str, np.ndarray]  # "kernel" [width, classes] and "bias" [classes].

_JITTER = 1e-4


def class_mean(features: Features) -> Float[np.ndarray, " width"]:
    """Returns the mean of one class's features."""
    return features.mean(axis=0, dtype=np.float64)


def scatter(features: Features) -> Square:
    """Returns the sum of the outer products of one class's deviations from its mean."""
    deviations = features - class_mean(features)
    return deviations.T @ deviations


def covariance_factor(features: Features) -> Square:
    """Returns L such that L·Lᵀ is one class's covariance plus 1e-4·I."""
    covariance = scatter(features) / max(len(features) - 1, 1)
    return np.linalg.cholesky(covariance + _JITTER * np.eye(len(covariance)))


def nearest_mean(means: Means) -> Linear:
    """Chooses the class whose mean has the greatest cosine with the features."""
    directions = means / np.linalg.norm(means, axis=1, keepdims=True)
    return {"kernel": directions.T, "bias": np.zeros(len(means))}


def discriminant(
    means: Means, total_scatter: Square, counts: Int[np.ndarray, " classes"], shrinkage: float
) -> Linear:
    """Gaussian classes with equal priors and one covariance, shrunk towards a multiple of I."""
    covariance = total_scatter / max(counts.sum() - len(counts), 1)
    width = len(covariance)
    variance = np.trace(covariance) / width or 1.0  # With one image a class there is no spread.
    shrunk = (1 - shrinkage) * covariance + shrinkage * variance * np.eye(width)
    kernel = np.linalg.solve(shrunk, means.T)
    return {"kernel": kernel, "bias": -0.5 * np.einsum("cw,wc->c", means, kernel)}
