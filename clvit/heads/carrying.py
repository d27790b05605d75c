"""Drift compensation (`heads.carry`): updates old classes' statistics as the backbone trains.

The old images are gone, so the drift is estimated from the new task's features before and after.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from clvit.heads.statistics import Features, Square, Statistics


class AffineMap(NamedTuple):
    """Maps a row of features f to f @ matrix + shift."""

    matrix: Square
    shift: Float[np.ndarray, " width"]


def fit_map(before: Features, after: Features, ridge: float = 0.3) -> AffineMap:
    """Regresses `after` on `before`, with a ridge penalty that pulls towards the identity map.

    `ridge` is in units of the features' mean variance.
    """
    before, moves = before.astype(float), after.astype(float) - before
    centre, identity = before.mean(axis=0), np.eye(before.shape[1])
    centred = before - centre
    gram = centred.T @ centred
    penalty = ridge * np.trace(gram) / len(gram) or 1.0
    slope = np.linalg.solve(gram + penalty * identity, centred.T @ moves)
    return AffineMap(identity + slope, moves.mean(axis=0) - centre @ slope)


def carried(stats: Statistics, move: AffineMap) -> Statistics:
    """Returns the statistics that the images' features would have after `move`."""
    means = (stats["means"] @ move.matrix + move.shift) * (stats["counts"] > 0)[:, None]
    pooled = (
        {"scatter": move.matrix.T @ stats["scatter"] @ move.matrix} if "scatter" in stats else {}
    )
    return stats | {"means": means} | pooled
