"""Temperature scaling (Guo et al., 2017)."""

import numpy as np
import scipy
from jaxtyping import Float

from clvit.heads.base import Logits
from clvit.heads.statistics import Labels


def temperature(
    logits: Logits, truth: Labels, weights: Float[np.ndarray, " examples"] | None = None
) -> float:
    """Returns the divisor of the logits that makes the right answers likeliest.

    As in Platt scaling, n examples support a confidence of (n + 1) / (n + 2) at most. Without that,
    a few right answers would send the temperature to 0.
    """
    logits = logits - logits.max(axis=1, keepdims=True)
    count, classes = logits.shape
    weights = np.ones(count) if weights is None else weights
    doubt = 1 / (weights.sum() ** 2 / np.square(weights).sum() + 2)  # Kish's effective number.
    right = logits[np.arange(count), truth]
    expected = (1 - doubt) * right + doubt * (logits.sum(axis=1) - right) / (classes - 1)
    scale = -logits.mean() or 1.0

    def loss(exponent: float) -> float:
        divisor = scale * np.exp(exponent)
        powers = logits / divisor  # Each row's greatest is 0, so their sum cannot overflow.
        losses = np.log(np.exp(powers, out=powers).sum(axis=1)) - expected / divisor
        return float(np.average(losses, weights=weights))

    return float(scale * np.exp(scipy.optimize.minimize_scalar(loss, bounds=(-9, 4)).x))
