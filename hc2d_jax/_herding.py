"""Exemplar selection for the replay memory."""

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int

Indices = Int[np.ndarray, " chosen"] | Int[jax.Array, " chosen"]
_MAX_ROUNDS = 1000


def herd(features: Float[ArrayLike, "examples width"], count: int) -> Indices:
    """Ranks one class's examples so that every prefix has a mean close to the class's.

    This is iCaRL's herding as DyTox runs it, on features scaled to unit length. An example can win
    several rounds and is listed once. If 1,000 rounds name too few, the rest follow in index order.
    It runs on the host in float64, so no accelerator's rounding decides a pick. Under jit it
    gets there by a callback, and `count` must be static.

    Args:
        features: One row for each example of the class.
        count: How many to choose. A class with fewer gives all it has.

    Returns:
        Row indices, best first.

    >>> herd(np.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]), 2).tolist()
    [2, 0]
    """
    if not isinstance(features, jax.core.Tracer):
        return _on_host(features, count)
    result = jax.ShapeDtypeStruct((min(count, features.shape[0]),), np.int32)
    return jax.pure_callback(
        lambda rows: _on_host(rows, count).astype(np.int32),
        result,
        features,
        vmap_method="sequential",
    )


def _on_host(features: ArrayLike, count: int) -> np.ndarray:
    rows = np.asarray(features, np.float64)
    rows = rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-8)
    count = min(count, len(rows))
    mean = rows.mean(axis=0)
    residual = mean.copy()
    chosen: list[int] = []
    for _ in range(_MAX_ROUNDS):
        if len(chosen) == count:
            break
        best = int(np.argmax(rows @ residual))
        if best not in chosen:
            chosen.append(best)
        residual += mean - rows[best]
    rest = np.setdiff1d(np.arange(len(rows)), chosen)
    return np.array([*chosen, *rest][:count], np.int64)
