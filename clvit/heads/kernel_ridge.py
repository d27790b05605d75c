"""Class-balanced kernel ridge regression, by the Nyström method (Williams and Seeger, 2001).

The kernel is k(u, v) = exp(u·v - 1), on centred embeddings of length 1. With K the images' kernel
values with the landmarks, G the landmarks' own, W the images' weights and Y their one-hot labels,
the coefficients are (KᵀWK + λG)⁻¹ KᵀWY.

An export holds the landmarks. So each is the mean of several neighbouring images, and there are at
most half as many as images.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float

from clvit.heads.base import HeadParams, HeldOut, Logits
from clvit.heads.folds import balanced_weights
from clvit.heads.statistics import Features, Labels, in_float32, unit_length

Landmarks = Float[np.ndarray, "landmarks width"]

MOST_LANDMARKS = 5000
_NEIGHBOURS, _MOST_SEARCHED = 8, 20_000
_RIDGE = 0.05  # λ, for weights of mean 1.
_JITTER = 1e-6  # Times trace / √landmarks, this outweighs the rounding of products in float32.
_ROWS_AT_ONCE = 2048


def logits(fitted: HeadParams, embeddings: Features) -> Logits:
    """Returns every column's output. It accepts NumPy or JAX arrays."""
    inputs = unit_length(embeddings[:, : len(fitted["origin"])] - fitted["origin"][None])
    return _kernel(inputs, fitted["landmarks"]) @ fitted["kernel"] + fitted["bias"][None]


def cross_validated(
    inputs: Features, labels: Labels, columns: int, folds: HeldOut
) -> tuple[HeadParams, Logits]:
    """Returns the fit to all images, and the outputs for each fold's images without that fold.

    The landmarks follow the order of the images, so give those in an order that is always the same.
    """
    origin = inputs.mean(axis=0, dtype=float).astype(np.float32)
    inputs = unit_length(inputs.astype(np.float32, copy=False) - origin)
    landmarks, roots = _landmarks(inputs), np.sqrt(balanced_weights(labels))[:, None]
    # Centring the kernel values keeps their products small, and leaves the bias unpenalised.
    sums = np.zeros((columns, len(landmarks)))
    for rows in _pieces(len(inputs)):
        sums += _one_hot(labels[rows], columns).T @ _kernel(inputs[rows], landmarks)
    counts = np.bincount(labels, minlength=columns)
    priors, means = (counts > 0) / np.count_nonzero(counts), sums / counts.clip(1)[:, None]
    centre = priors @ means

    def weighted(rows: Any) -> Float[np.ndarray, "examples landmarks"]:
        return (roots[rows] * (_kernel(inputs[rows], landmarks) - centre)).astype(np.float32)

    system = _RIDGE * _kernel(landmarks.astype(float), landmarks)
    for piece in map(weighted, _pieces(len(inputs))):
        system += piece.T @ piece
    system[np.diag_indices_from(system)] += _JITTER * np.trace(system) / np.sqrt(len(system))
    factor = scipy.linalg.cholesky(system.T, lower=True, overwrite_a=True, check_finite=False)
    right = len(inputs) * priors * (means - centre).T
    coefficients = scipy.linalg.cho_solve((factor, True), right, check_finite=False)

    def held_out(rows: Any) -> Logits:
        """A fold's residuals without it are (I - H)⁻¹ times those with it, for the hat matrix H."""
        values, targets = weighted(rows), _one_hot(labels[rows], columns)
        half = scipy.linalg.solve_triangular(factor, values.T, lower=True, check_finite=False)
        hat = half.T @ half + roots[rows] @ roots[rows].T / len(inputs)
        residuals = roots[rows] * (targets - priors) - values @ coefficients
        return targets - np.linalg.solve(np.eye(len(hat)) - hat, residuals) / roots[rows]

    layer = {"kernel": coefficients, "bias": priors - centre @ coefficients}
    fitted = in_float32(layer | {"origin": origin, "landmarks": landmarks})
    return fitted, np.vstack([*map(held_out, folds)])


def _kernel(inputs: Any, landmarks: Landmarks) -> Any:
    return inputs.__array_namespace__().exp(inputs @ landmarks.T - 1)


def _landmarks(inputs: Features) -> Landmarks:
    """Averages the nearest neighbours of each of the last images. No label plays a part."""
    searched, seeds = inputs[-_MOST_SEARCHED:], inputs[-min(len(inputs) // 2, MOST_LANDMARKS) :]
    sums = []
    for rows in _pieces(len(seeds), 512):
        nearest = np.argpartition(seeds[rows] @ searched.T, -_NEIGHBOURS, axis=1)[:, -_NEIGHBOURS:]
        sums.append(searched[np.sort(nearest)].sum(axis=1))
    return unit_length(np.vstack(sums))


def _one_hot(labels: Labels, columns: int) -> Float[np.ndarray, "examples columns"]:
    return (labels[:, None] == np.arange(columns)).astype(np.float32)


def _pieces(count: int, size: int = _ROWS_AT_ONCE) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))
