"""Scores how unlike all known classes an image is, from plain arrays that can be exported."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from clvit.heads import statistics, whitening
from clvit.heads.statistics import Features, Statistics

Novelty = Float[np.ndarray, " examples"]
ByClass = Float[np.ndarray, "examples classes"]

_LEAST_SPREAD = 1e-3  # Logits that vary less differ only by rounding.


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
    logits: ByClass,
) -> Novelty:
    """Returns each image's novelty, which is higher for unfamiliar images. Accepts JAX arrays too.

    Args:
        arrays: The result of `Head.detector`. If it is empty, novelty is minus the largest logit.
        embeddings: The network's embeddings of the images.
        logits: The images' logits, at the model's temperature.
    """
    if not arrays:
        return -logits.max(axis=1)
    return 1 - similarities(arrays, embeddings, logits).max(axis=1)


def similarities(
    arrays: Mapping[str, np.ndarray], embeddings: Features, logits: ByClass
) -> ByClass:
    """Returns the whitened cosines with the class means, after `with_logits` and `rescaled`."""
    white = embeddings[:, : len(arrays["whitening"])] @ arrays["whitening"]
    values = white @ arrays["directions"] / (white * white).sum(axis=1, keepdims=True) ** 0.5
    if "logit_weights" in arrays:
        values = values + logits * arrays["logit_weights"][None]
    return values + arrays["offsets"][None] if "offsets" in arrays else values


def logit_term(cosines: ByClass, logits: ByClass, share: float) -> tuple[float, float]:
    """Returns a weight and an offset for the logits, which are then added to the cosines.

    The highest logit then has `share` times the standard deviation of the highest cosine.
    """
    highest = logits.max(axis=1)
    spread = highest.std()
    weight = share * cosines.max(axis=1).std() / spread if spread > _LEAST_SPREAD else 0.0
    return float(weight), float(-weight * highest.max())  # Novelty then stays above about 0.


def with_logits(
    arrays: Mapping[str, np.ndarray], weight: float, offset: float
) -> dict[str, np.ndarray]:
    """Returns the detector that adds `weight` * logit + `offset` to each class's cosine."""
    ones = np.ones(arrays["directions"].shape[1], np.float32)
    return {**arrays, "logit_weights": weight * ones, "offsets": offset * ones}


def rescaled(
    arrays: Mapping[str, np.ndarray],
    scales: Float[np.ndarray, " classes"],
    offsets: Float[np.ndarray, " classes"],
) -> dict[str, np.ndarray]:
    """Returns the detector under which a class's similarity s becomes `scales` * s + `offsets`."""
    changed = {k: arrays[k] * scales for k in ("directions", "logit_weights") if k in arrays}
    changed["offsets"] = arrays.get("offsets", 0) * scales + offsets
    return {**arrays, **statistics.in_float32(changed)}
