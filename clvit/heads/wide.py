"""The cosine head on thousands of random ReLU features, for classes of hundreds of images.

Such classes can settle more than a linear layer holds. RanPAC regresses from the same features, and
so favours the large classes. Here each class is its mean, whatever its size.
"""

from collections.abc import Sequence

import numpy as np

from clvit.heads import cosine, novelty, ridge, whitening
from clvit.heads.base import Fitted, Kept, Logits
from clvit.heads.random_features import RandomFeaturesHead
from clvit.heads.ridge import Gram
from clvit.heads.statistics import Counts, Features, Linear, Means
from clvit.heads.unit_length import unit_length

_PROBES = 32  # Random vectors that estimate the inverse's trace, which spares forming it.
_ROUNDING = 1e-10  # Of the Gram matrix's trace. A smaller scatter is no spread at all.


class Wide(RandomFeaturesHead):
    """Its inputs have length 1. Their own scatter serves to tell unknown images."""

    name = "wide"
    keys = ("wide.", "heads.shrinkage")
    has_scatter = True

    def inputs(self, embeddings: Features) -> Features:
        return unit_length(super().inputs(embeddings))

    def drop(self, kept: Kept, label: int) -> Kept:
        """The class's mean leaves the Gram matrix. Its scatter cannot be told apart, and stays."""
        layer, own = kept["layers"]["0"], [label]
        gram = _about_means(layer["gram"], layer["sums"][own], kept["counts"][own])
        return super().drop(kept | {"layers": {"0": layer | {"gram": gram}}}, label)

    def fit(self, kept: Kept, trained: Linear, task: int) -> Fitted:
        layer, counts, degrees = kept["layers"]["0"], kept["counts"], int(kept["degrees"])
        means = layer["sums"] / counts.clip(1)[:, None]
        scatter = _about_means(layer["gram"], layer["sums"], counts)
        if degrees and ridge.trace(scatter) > _ROUNDING * ridge.trace(layer["gram"]):
            fitted = cosine.layer(means, counts, *self._metric(scatter, means.shape[1], degrees))
        else:
            scale = whitening.scale_of(means, counts)
            fitted = cosine.layer(means, counts, lambda columns: columns / scale, 0)
        return fitted | {"projection": layer["projection"]}

    def served(self, fitted: Fitted, columns: Sequence[int], temperature: float) -> Fitted:
        scale = np.float32(temperature)
        return fitted | {name: fitted[name][..., columns] / scale for name in ("kernel", "bias")}

    def logits(self, fitted: Fitted, embeddings: Features) -> Logits:
        projection = fitted["projection"]
        hidden = self.hidden(unit_length(embeddings[:, : len(projection)]), projection)
        return hidden @ fitted["kernel"] + fitted["bias"][None]

    def detector(self, kept: Kept, columns: Sequence[int]) -> Fitted:
        return novelty.detector(kept, columns, self.config.heads.shrinkage)

    def _metric(self, scatter: Gram, units: int, degrees: int) -> tuple[cosine.Whiten, float]:
        """Returns what `whitening.metric` does, with the precision as a function."""
        shrinkage = shrinkage_for(units, degrees)
        sphere = shrinkage * ridge.trace(scatter) / degrees / units
        whiten = ridge.solver(scatter * ((1 - shrinkage) / degrees), sphere)
        probes = np.random.default_rng(self.config.seed).choice([-1.0, 1.0], (units, _PROBES))
        # The shrunk covariance times its inverse has a trace of `units`, and this is the sphere's.
        of_sphere = sphere * (probes * whiten(probes)).sum() / _PROBES
        learned = (units - of_sphere) / (1 - shrinkage)
        return whiten, whitening.spread_of_new(learned, shrinkage, degrees)


def shrinkage_for(units: int, degrees: int) -> float:
    """It is the cosine head's, but falls faster once the images are enough to span the units."""
    return min(whitening.shrinkage_for(units, degrees, 0), 1 / (1 + (degrees / units) ** 2))


def _about_means(gram: Gram, sums: Means, counts: Counts) -> Gram:
    return ridge.with_rows(gram, sums / np.sqrt(counts.clip(1))[:, None], -1)
