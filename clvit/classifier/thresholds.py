"""Turns a wanted rate of error into a threshold, by split conformal prediction (Vovk et al., 2005).

A model's `held_out` has the "novelty" of known images that the head was not fitted to, and the
"probability" that it gave their own class. Each is sorted, so a new image like them is as likely to
fall into any gap between two values as into any other. Each value has a weight, so that every class
counts the same (Tibshirani et al., 2019).
"""

import logging
import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from clvit.errors import UserError

log = logging.getLogger(__name__)

UNKNOWN_RATE = 0.05
_MOST_OLD = 4096

Values = Float[np.ndarray, " images"]


def of_novelty(held_out: Mapping[str, np.ndarray], rate: float) -> float:
    """Returns the novelty that about `rate` of known images exceed."""
    _require_share("unknown rate", rate, UNKNOWN_RATE)
    values, weights = weighted(held_out, "novelty")
    if not (beyond := _beyond(weights[::-1], rate)) and rate * (len(values) + 1) < 1:
        log.warning(
            "An unknown rate of %g takes %d held-out images, and the model has %d. Until it learns "
            "more, about one known image in %d will be called unknown.",
            *(rate, math.ceil(1 / rate - 1), len(values), len(values) + 1),
        )
    return float(values[-max(beyond, 1)])


def of_probability(held_out: Mapping[str, np.ndarray], coverage: float) -> float:
    """Returns the probability that the right class reaches for about `coverage` of known images."""
    _require_share("coverage", coverage, 0.95)
    values, weights = weighted(held_out, "probability")
    if not _beyond(np.ones(len(values)), 1 - coverage):
        log.warning(
            "A coverage of %g takes %d held-out images, and the model has %d. Every class will be "
            "a candidate, until it learns more.",
            *(coverage, math.ceil(round(coverage / (1 - coverage), 6)), len(values)),
        )
        return 0.0
    return float(values[max(_beyond(weights, 1 - coverage), 1) - 1])


def entry(name: str, values: Values, weights: Values) -> dict[str, np.ndarray]:
    """Returns the part of "held_out" that holds these values."""
    order = np.argsort(values, kind="stable")
    return {name: values[order], f"{name}_weights": weights[order] / weights.mean()}


def mixed(
    name: str, new: Mapping[str, np.ndarray], old: Mapping[str, np.ndarray], share: float
) -> dict[str, np.ndarray]:
    """Returns the `entry` of both sets of values, with that `share` of the weight on `old`."""
    (ours, our_weights), (theirs, their_weights) = weighted(new, name), weighted(old, name)
    if len(theirs) > _MOST_OLD:  # Evenly spaced quantiles stand in, so that it stops growing.
        levels = (np.arange(_MOST_OLD) + 0.5) / _MOST_OLD * their_weights.sum()
        theirs = theirs[np.searchsorted(their_weights.cumsum(), levels)]
        their_weights = np.ones(_MOST_OLD)
    weights = (
        our_weights * (1 - share) / our_weights.sum(),
        their_weights * share / their_weights.sum(),
    )
    return entry(name, np.concatenate([ours, theirs]), np.concatenate(weights))


def _beyond(weights: Values, rate: float) -> int:
    """Returns how many values, from the first on, may lie at or beyond the threshold."""
    new = np.square(weights).sum() / weights.sum()  # A new image's expected weight.
    allowed = round((weights.sum() + new) * rate, 6)
    return int(np.searchsorted(weights.cumsum().round(6), allowed, side="right"))


def _require_share(name: str, share: float, usual: float) -> None:
    if not 0 < share < 1:
        raise UserError(f"The {name} must be between 0 and 1, such as {usual}, and not {share:g}.")


def weighted(held_out: Mapping[str, np.ndarray], name: str) -> tuple[Values, Values]:
    """Returns the sorted values of that name, and their weights."""
    if not held_out:
        raise UserError(
            "This model has held no images out, so it cannot say how often it would be wrong.\n"
            "Have it learn two classes or more, of five images or more. Give a benchmark's workdir "
            "its images: clvit learn MODEL_DIR SOURCE --config.heads.keep_features=True. "
            "An export needs its novelty.safetensors beside it; if it has none, make it again."
        )
    return held_out[name], held_out[f"{name}_weights"]
