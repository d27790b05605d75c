"""Rotary positions in two dimensions, as DINOv3 has them."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

ByHead = Float[Array, "batch tokens heads depth"]


def angles(side: int, depth: int, theta: float) -> Float[np.ndarray, "patches half_depth"]:
    """Returns each patch's angles: half by its row, half by its column, both scaled to ±1."""
    centres = (2 * np.arange(side) + 1) / side - 1
    by_axis = 2 * np.pi * centres[:, None] * theta ** -np.arange(0, 1, 4 / depth)
    return np.hstack([np.repeat(by_axis, side, axis=0), np.tile(by_axis, (side, 1))])


def rotated(x: ByHead, prefix_tokens: int, theta: float) -> ByHead:
    """Applies DINOv3's 2D rotary positions, which rotate each patch's pairs (i, i + depth / 2)."""
    if x.shape[1] <= prefix_tokens:
        return x
    of_patches = angles(math.isqrt(x.shape[1] - prefix_tokens), x.shape[-1], theta)
    turns = np.pad(of_patches, ((prefix_tokens, 0), (0, 0)))[None, :, None]
    cos, sin = np.cos(turns).astype(np.float32), np.sin(turns).astype(np.float32)
    first, second = jnp.split(x, 2, axis=-1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)
