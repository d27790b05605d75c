"""Class-balanced kernel ridge regression, by the Nyström method (Williams and Seeger, 2001).

The kernel is k(u, v) = exp(u·v - 1), on centred embeddings of length 1. With K the images' kernel
values with the landmarks, G the landmarks' own, W the images' weights and Y their one-hot labels,
the coefficients are (KᵀWK + λG)⁻¹ KᵀWY.

An export holds the landmarks. So each is the mean of several neighbouring images, none is close to
one of those, and there are at most half as many as images.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float

from clvit.heads.base import HeadParams, HeldOut, Logits
from clvit.heads.folds import balanced_weights
from clvit.heads.statistics import Features, Labels, in_float32, unit_length

Landmarks = Float[np.ndarray, "landmarks width"]

MOST_LANDMARKS = 10_000  # On CIFAR-100's validation images, half as many lose 0.7 points.
_NEIGHBOURS, _MOST_SEARCHED = 8, 20_000
_CLOSEST = 0.97  # The mean of near-duplicates passes this cosine with one of them.
_RIDGE = 0.05  # λ, for weights of mean 1.
_JITTER = 1e-6  # Times trace / √landmarks, this outweighs the rounding of products in float32.
_ROWS_AT_ONCE = 2048


def logits(fitted: HeadParams, embeddings: Features) -> Logits:
    """Returns every column's output. It accepts NumPy or JAX arrays."""
    inputs = _directions(fitted, embeddings)
    landmarks = fitted["landmarks"]  # Wider inputs would convert them all, for each image.
    return (
        _kernel(inputs.astype(landmarks.dtype), landmarks) @ fitted["kernel"] + fitted["bias"][None]
    )


def cross_validated(
    inputs: Features, labels: Labels, columns: int, folds: HeldOut, widths: Sequence[int] = ()
) -> tuple[HeadParams, Logits]:
    """Returns the fit to all images, and the outputs for each fold's images without that fold.

    The landmarks follow the order of the images, so give those in an order that is always the same.
    `widths` says how many of the features come from each backbone.
    """
    frame = _frame(inputs, widths)
    inputs = _directions(frame, inputs.astype(np.float32, copy=False))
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

    system = np.empty((len(landmarks),) * 2)
    for rows in _pieces(len(landmarks)):
        system[rows] = _RIDGE * _kernel(landmarks[rows].astype(float), landmarks)
    for piece in map(weighted, _pieces(len(inputs))):
        system += piece.T @ piece
    system[np.diag_indices_from(system)] += _JITTER * np.trace(system) / np.sqrt(len(system))
    factor = scipy.linalg.cholesky(system.T, lower=True, overwrite_a=True, check_finite=False)
    right = len(inputs) * priors * (means - centre).T
    coefficients = scipy.linalg.cho_solve((factor, True), right, check_finite=False)

    def hat_factor(rows: Any) -> Float[np.ndarray, "examples landmarks+1"]:
        """Returns these images' rows of Z, where ZZᵀ is the hat matrix."""
        half = scipy.linalg.solve_triangular(
            factor, weighted(rows).T, lower=True, check_finite=False
        )
        return np.hstack([half.T, roots[rows] / np.sqrt(len(inputs))])

    def residuals(rows: Any) -> Logits:
        targets = _one_hot(labels[rows], columns) - priors
        return roots[rows] * targets - weighted(rows) @ coefficients

    def held_out(rows: Any) -> Logits:
        """A fold's residuals without it are (I - ZZᵀ)⁻¹ times those with it."""
        pieces = [rows[own] for own in _pieces(len(rows))]
        errors = np.vstack([*map(residuals, pieces)])
        if len(pieces) == 1:
            z = hat_factor(rows)
            errors = np.linalg.solve(np.eye(len(z)) - z @ z.T, errors)
        else:  # Large groups make large folds. By Woodbury's identity, their cost stays linear.
            small, projected = np.eye(len(landmarks) + 1), np.zeros((len(landmarks) + 1, columns))
            for own in _pieces(len(rows)):
                z = hat_factor(rows[own])
                small -= z.T @ z
                projected += z.T @ errors[own]
            correction = np.linalg.solve(small, projected)
            errors += np.vstack([hat_factor(piece) @ correction for piece in pieces])
        return _one_hot(labels[rows], columns) - errors / roots[rows]

    layer = {"kernel": coefficients, "bias": priors - centre @ coefficients}
    fitted = in_float32(layer | frame | {"landmarks": landmarks})
    return fitted, np.vstack([*map(held_out, folds)])


def _frame(inputs: Features, widths: Sequence[int]) -> HeadParams:
    """Returns the features' mean, and scales that give several backbones the same total variance.

    Unscaled, a backbone whose embeddings share a large mean, as SigLIP's do, has little say.
    """
    frame = {"origin": inputs.mean(axis=0, dtype=float)}
    if len(widths) > 1:
        parts = np.split(inputs, np.cumsum(widths)[:-1], axis=1)
        spreads = np.sqrt([part.var(axis=0, dtype=float).sum() for part in parts])
        frame["scales"] = np.repeat(1 / np.where(spreads, spreads, 1), widths)
    return in_float32(frame)


def _directions(frame: HeadParams, embeddings: Features) -> Features:
    centred = embeddings[:, : len(frame["origin"])] - frame["origin"][None]
    return unit_length(centred * frame["scales"][None] if "scales" in frame else centred)


def _kernel(inputs: Any, landmarks: Landmarks) -> Any:
    return inputs.__array_namespace__().exp(inputs @ landmarks.T - 1)


def _landmarks(inputs: Features) -> Landmarks:
    """Averages the nearest neighbours of each of the last images. No label plays a part."""
    searched, seeds = inputs[-_MOST_SEARCHED:], inputs[-min(len(inputs) // 2, MOST_LANDMARKS) :]
    landmarks = []
    for rows in _pieces(len(seeds), 512):
        nearest = np.argpartition(seeds[rows] @ searched.T, -_NEIGHBOURS, axis=1)[:, -_NEIGHBOURS:]
        neighbours = searched[np.sort(nearest)]
        means = unit_length(neighbours.sum(axis=1))
        landmarks.append(means[np.einsum("lnw,lw->ln", neighbours, means).max(axis=1) < _CLOSEST])
    # The origin's kernel values are constant. It keeps the system solvable if no other is left.
    kept = np.vstack(landmarks)
    return kept if len(kept) else np.zeros_like(inputs[:1])


def _one_hot(labels: Labels, columns: int) -> Float[np.ndarray, "examples columns"]:
    return (labels[:, None] == np.arange(columns)).astype(np.float32)


def _pieces(count: int, size: int | None = None) -> Iterator[slice]:
    size = size or _ROWS_AT_ONCE
    return (slice(start, start + size) for start in range(0, count, size))
