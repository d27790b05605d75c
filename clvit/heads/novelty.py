"""How unlike all known classes an image is, from plain arrays that an export can hold."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from clvit.heads.statistics import Features

Novelty = Float[np.ndarray, " examples"]


def score(
    detector: Mapping[str, np.ndarray],
    embeddings: Features,
    logits: Float[np.ndarray, "examples classes"],
) -> Novelty:
    """Higher is stranger. It takes JAX's arrays as it does NumPy's.

    Args:
        detector: What `Head.detector` gave. Without any arrays, the logits alone decide.
        embeddings: The network's.
        logits: The classes', at the model's temperature.
    """
    if not detector:
        return -logits.max(axis=1)
    inputs = embeddings[:, : len(detector["kernel"])]
    nearness = (inputs @ detector["kernel"] + detector["bias"][None]).max(axis=1)
    return ((inputs @ detector["quadratic"]) * inputs).sum(axis=1) - 2 * nearness
