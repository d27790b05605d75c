"""Features scaled to length 1, for NumPy's arrays and JAX's alike."""

from clvit.heads.statistics import Features


def unit_length(rows: Features) -> Features:
    """Scales each row to length 1. A row of zeros stays as it is."""
    return rows / ((rows * rows).sum(axis=1, keepdims=True) ** 0.5).clip(1e-12)
