"""AnaCP (Momeni et al., 2025): a projection in closed form that moves the classes apart.

Three random-feature layers are each regressed onto a target vector for each class. A fourth layer
classifies their mean output, and is refitted after each task on samples from class Gaussians.

It differs from the authors' code in two ways. The covariance is the exact pooled one, so the order
of the tasks does not matter. The zero singular value that centring the means creates is not
increased, because its direction would be whichever the SVD happened to return.
"""

from collections.abc import Sequence

import numpy as np
import scipy  # SciPy imports its slow submodules only when they are first used.

from clvit.heads import random_features, ridge
from clvit.heads.base import HeadParams, HeadStats, Logits
from clvit.heads.random_features import Projection, RandomFeaturesHead
from clvit.heads.ridge import Hidden
from clvit.heads.statistics import Features, Linear, Means, Square, unit_length

_JITTER = 1e-4
_SAMPLES_PER_CLASS = 100


class AnaCP(RandomFeaturesHead):
    """Works on L2-normalised embeddings, and also keeps their pooled scatter matrix."""

    name = "anacp"
    keys = ("anacp.",)
    layers = 3
    has_scatter = True

    def inputs(self, embeddings: Features) -> Features:
        return unit_length(super().inputs(embeddings))

    def hidden(self, inputs: Features, projection: Projection) -> Hidden:
        x = inputs.astype(projection.dtype) @ projection
        if isinstance(x, np.ndarray):
            return x * scipy.special.ndtr(x)
        import jax

        return jax.nn.gelu(x, approximate=False)  # type: ignore[return-value]

    def fit(self, stats: HeadStats, trained: Linear, task: int) -> HeadParams:
        seed, settings = self.config.seed, self.config.anacp
        classes, width = np.flatnonzero(stats["counts"]), len(stats["scatter"])
        covariance = stats["scatter"] / max(stats["degrees"], 1) + _JITTER * np.eye(width)
        goals = targets(stats["means"][classes], covariance)
        fitted = {}
        for key, layer in stats["layers"].items():
            contrast = ridge.solve(layer["gram"], layer["sums"][classes].T, settings.ridge) @ goals
            fitted[f"projection{key}"] = layer["projection"]
            fitted[f"contrast{key}"] = contrast.astype(np.float32)

        labels = classes.repeat(_SAMPLES_PER_CLASS)
        noise = np.random.default_rng(seed).standard_normal((len(labels), width))
        samples = stats["means"][labels] + noise @ np.linalg.cholesky(covariance).T
        fitted["projection"] = random_features.random_projection(
            seed, self.layers, width, settings.units
        )
        empty = random_features.empty_layer(settings.units, len(stats["counts"]))
        last = random_features.with_images(
            empty, lambda rows: self._last_layer(fitted, rows), samples, labels, 1
        )
        readout = ridge.solve(last["gram"], last["sums"].T, settings.ridge)
        return fitted | {"readout": readout.astype(np.float32)}

    def served(self, fitted: HeadParams, columns: Sequence[int], temperature: float) -> HeadParams:
        return fitted | {"readout": fitted["readout"][:, columns] / np.float32(temperature)}

    def logits(self, fitted: HeadParams, embeddings: Features) -> Logits:
        inputs = unit_length(embeddings[:, : len(fitted["projection"])])
        return self._last_layer(fitted, inputs) @ fitted["readout"]

    def _last_layer(self, fitted: HeadParams, inputs: Features) -> Hidden:
        outputs = [
            unit_length(self.hidden(inputs, fitted[f"projection{k}"]) @ fitted[f"contrast{k}"])
            for k in range(self.layers)
        ]
        return self.hidden(sum(outputs[1:], outputs[0]) / self.layers, fitted["projection"])


def targets(means: Means, covariance: Square) -> Means:
    """Whitens the means, adds 1 to their singular values, whitens again, and L2-normalises."""
    variances, axes = np.linalg.eigh(covariance)
    whitening, centre = axes / np.sqrt(variances) @ axes.T, means.mean(axis=0)
    left, values, right = np.linalg.svd((means - centre) @ whitening, full_matrices=False)
    stretched = values + (values > 1e-9 * values[0])
    return unit_length(left * stretched @ right @ whitening + centre)
