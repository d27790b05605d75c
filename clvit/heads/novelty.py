"""Scores how unlike all known classes an image is, from plain arrays that can be exported."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from clvit.heads import statistics, whitening
from clvit.heads.statistics import Features, Statistics

Novelty = Float[np.ndarray, " examples"]


def detector(stats: Statistics, columns: Sequence[int], shrinkage: float) -> dict[str, np.ndarray]:
    """Returns the arrays for novelty = 1 - max over classes of cos(whitened image, whitened mean).

    The features are not centred, because the centre of a few classes says little about other
    images.
    """
    metric = whitening.metric(stats, shrinkage)
    factor, means = np.linalg.cholesky(metric.precision), stats["means"][columns]
    lengths = np.sqrt(metric.squared_lengths(means, stats["counts"][columns]))
    directions = (means @ factor).T / np.where(lengths, lengths, 1)
    return statistics.in_float32({"whitening": factor, "directions": directions})


def score(
    arrays: Mapping[str, np.ndarray],
    embeddings: Features,
    logits: Float[np.ndarray, "examples classes"],
) -> Novelty:
    """Returns each image's novelty, which is higher for unfamiliar images. Accepts JAX arrays too.

    Args:
        arrays: The result of `Head.detector`. If it is empty, novelty is minus the largest logit.
        embeddings: The network's embeddings of the images.
        logits: The images' logits, at the model's temperature.
    """
    if not arrays:
        return -logits.max(axis=1)
    return 1 - similarities(arrays, embeddings).max(axis=1)


def similarities(
    arrays: Mapping[str, np.ndarray], embeddings: Features
) -> Float[np.ndarray, "examples classes"]:
    """Returns the whitened cosines with the class means, including any change by `rescaled`."""
    white = embeddings[:, : len(arrays["whitening"])] @ arrays["whitening"]
    cosines = white @ arrays["directions"] / (white * white).sum(axis=1, keepdims=True) ** 0.5
    return cosines + arrays["offsets"][None] if "offsets" in arrays else cosines


def rescaled(
    arrays: Mapping[str, np.ndarray],
    scales: Float[np.ndarray, " classes"],
    offsets: Float[np.ndarray, " classes"],
) -> dict[str, np.ndarray]:
    """Returns the detector under which a class's cosine c becomes `scales` * c + `offsets`."""
    changed = {"directions": arrays["directions"] * scales, "offsets": offsets}
    return {**arrays, **statistics.in_float32(changed)}
