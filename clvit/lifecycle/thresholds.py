"""Turns a wanted rate of error into a threshold, by split conformal prediction (Vovk et al., 2005).

The state's "held_out" has the "novelty" of known images that the head was not fitted to, and the
"probability" that it gave their own class. Each is sorted, so a new image like them is as likely to
fall into any gap between two values as into any other.
"""

import logging
import math
from collections.abc import Mapping

import numpy as np

from clvit.errors import UserError

log = logging.getLogger(__name__)

UNKNOWN_RATE = 0.05


def of_novelty(held_out: Mapping[str, np.ndarray], rate: float) -> float:
    """Returns the novelty that about `rate` of known images exceed."""
    _require_share("unknown rate", rate, UNKNOWN_RATE)
    values = _values(held_out, "novelty")
    if not (beyond := _beyond(len(values), rate)):
        log.warning(
            "A rate of %g takes %d held-out images, and the model has %d. Until it learns more, "
            "about one known image in %d will be called unknown.",
            *(rate, math.ceil(1 / rate - 1), len(values), len(values) + 1),
        )
    return float(values[-max(beyond, 1)])


def of_probability(held_out: Mapping[str, np.ndarray], coverage: float) -> float:
    """Returns the probability that the right class reaches for about `coverage` of known images."""
    _require_share("coverage", coverage, 0.95)
    values = _values(held_out, "probability")
    if not (beyond := _beyond(len(values), 1 - coverage)):
        log.warning(
            "A coverage of %g takes %d held-out images, and the model has %d. Every class will be "
            "a candidate, until it learns more.",
            *(coverage, math.ceil(round(coverage / (1 - coverage), 6)), len(values)),
        )
        return 0.0
    return float(values[beyond - 1])


def _beyond(count: int, rate: float) -> int:
    """Returns how many of the gaps around `count` values may lie beyond the threshold."""
    return min(math.floor(round((count + 1) * rate, 6)), count)


def _require_share(name: str, share: float, usual: float) -> None:
    if not 0 < share < 1:
        raise UserError(f"The {name} must be between 0 and 1, such as {usual}, and not {share:g}.")


def _values(held_out: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    if not held_out:
        raise UserError(
            "This model has held no images out, so it cannot say how often it would be wrong.\n"
            "Have it learn two classes or more, of five images or more. Give a benchmark's workdir "
            "its images: clvit learn MODEL_DIR SOURCE --config.heads.keep_features=True. "
            "An export needs its novelty.safetensors beside it; if it has none, make it again."
        )
    return held_out[name]
