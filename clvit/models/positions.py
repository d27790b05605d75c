"""Resizes a grid of position embeddings in the way that its own library would."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Float

Grid = Float[np.ndarray, "side side width"]
Resized = Float[np.ndarray, "new_side new_side width"]
Resize = Callable[[Grid, int], Resized]


def antialiased(grid: Grid, side: int) -> Resized:
    """Resizes a grid of position embeddings bicubically, with antialiasing."""
    return np.asarray(jax.image.resize(grid, (side, side, grid.shape[-1]), "cubic"))


def plain(grid: Grid, side: int) -> Resized:
    """Resizes a grid by PyTorch's bicubic, which JAX lacks: a = -0.75 and no antialiasing."""
    centres = (np.arange(side) + 0.5) * len(grid) / side - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    x, a = np.abs(centres[:, None] - taps), -0.75
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4))
    matrix = np.einsum("nt,nto->no", weights, np.eye(len(grid))[taps.clip(0, len(grid) - 1)])
    return np.einsum("ij,kl,jlw->ikw", matrix, matrix, grid, optimize=True).astype(np.float32)
