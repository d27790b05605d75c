"""Features scaled to length 1, for NumPy's arrays and JAX's alike."""

from typing import Any, TypeVar

_Rows = TypeVar("_Rows", bound=Any)


def unit_length(rows: _Rows) -> _Rows:
    """Scales each row to length 1. A row of zeros stays as it is."""
    return rows / ((rows * rows).sum(axis=1, keepdims=True) ** 0.5).clip(1e-12)
