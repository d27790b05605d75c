"""Ridge regression from sums over the rows, in float64.

A Gram matrix is symmetric, so it is held in LAPACK's rectangular full packed format. That takes
half the memory and half the checkpoint, and its routines are as fast as the dense ones.
"""

import numpy as np
import scipy  # It loads its slow parts when they are first used.
from jaxtyping import Float, Int

Gram = Float[np.ndarray, " packed"]
Hidden = Float[np.ndarray, "examples units"]

MOST_UNITS = 32_768  # LAPACK counts the entries in 32 bits.
# Of the trace. With fewer rows than units, a smaller ridge would be lost in the sums' rounding.
_LEAST_RIDGE = 1e-12


def no_rows(units: int) -> Gram:
    """Returns the Gram matrix of no rows."""
    return np.zeros(units * (units + 1) // 2)


def with_rows(gram: Gram, hidden: Hidden, sign: int = 1) -> Gram:
    """Returns `gram` + `sign`·HᵀH."""
    rows, units = hidden.shape
    return scipy.linalg.lapack.dsfrk(units, rows, sign, hidden.T, 1, gram)


def solve(
    gram: Gram, right: Float[np.ndarray, "units outputs"], ridge: float
) -> Float[np.ndarray, "units outputs"]:
    """Returns (`gram` + `ridge`·I)⁻¹ · `right`."""
    units, shifted = len(right), gram.copy()
    diagonal = _diagonal(units)
    shifted[diagonal] += max(ridge, _LEAST_RIDGE * gram[diagonal].sum())
    factor, failure = scipy.linalg.lapack.dpftrf(units, shifted, overwrite_a=True)
    if failure:
        raise np.linalg.LinAlgError("The Gram matrix is not positive definite.")
    return scipy.linalg.lapack.dpftrs(units, factor, right)[0]


def _diagonal(units: int) -> Int[np.ndarray, " units"]:
    """The format folds one half's triangle under the other's, so their diagonals are adjacent."""
    half, column_length = units // 2, units + 1 - units % 2
    lower_right = half + (column_length + 1) * np.arange(units - half)
    return np.concatenate([lower_right[:half] + 1, lower_right])
