"""Ridge regression from sums over the rows, in float64.

A Gram matrix is symmetric, so it is held in LAPACK's rectangular full packed format. That takes
half the memory and half the checkpoint, and its routines are as fast as the dense ones.
"""

import math
from collections.abc import Callable

import numpy as np
import scipy  # SciPy imports its slow submodules only when they are first used.
from jaxtyping import Float, Int

Gram = Float[np.ndarray, " packed"]
Hidden = Float[np.ndarray, "examples units"]
Columns = Float[np.ndarray, "units outputs"]

MOST_UNITS = 32_768  # LAPACK counts the entries in 32 bits.
# A fraction of the trace. With fewer rows than units, a smaller ridge is lost to rounding.
_LEAST_RIDGE = 1e-12


def no_rows(units: int) -> Gram:
    """Returns the Gram matrix of no rows."""
    return np.zeros(units * (units + 1) // 2)


def with_rows(gram: Gram, hidden: Hidden, sign: int = 1) -> Gram:
    """Returns `gram` + `sign`·HᵀH."""
    rows, units = hidden.shape
    return scipy.linalg.lapack.dsfrk(units, rows, sign, hidden.T, 1, gram)


def trace(gram: Gram) -> float:
    """Returns the trace of a packed Gram matrix."""
    return float(gram[_diagonal(gram)].sum())


def solve(gram: Gram, right: Columns, ridge: float) -> Columns:
    """Returns (`gram` + `ridge`·I)⁻¹ · `right`."""
    return solver(gram, ridge)(right)


def solver(gram: Gram, ridge: float) -> Callable[[Columns], Columns]:
    """Returns `solve` for any number of right-hand sides, after one factorisation."""
    diagonal, shifted = _diagonal(gram), gram.copy()
    shifted[diagonal] += max(ridge, _LEAST_RIDGE * trace(gram))
    factor, failure = scipy.linalg.lapack.dpftrf(len(diagonal), shifted, overwrite_a=True)
    if failure:
        raise np.linalg.LinAlgError("The Gram matrix is not positive definite.")
    return lambda right: scipy.linalg.lapack.dpftrs(len(diagonal), factor, right)[0]


def _diagonal(gram: Gram) -> Int[np.ndarray, " units"]:
    """Returns the diagonal's indices in the packed format, which interleaves its two halves."""
    units = math.isqrt(2 * len(gram))
    half, column_length = units // 2, units + 1 - units % 2
    lower_right = half + (column_length + 1) * np.arange(units - half)
    return np.concatenate([lower_right[:half] + 1, lower_right])
