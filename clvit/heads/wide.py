"""The cosine head on thousands of random ReLU features, for classes of hundreds of images.

Large classes have enough images to fit more than a linear layer. RanPAC regresses on the same
features, which favours the largest classes. Here each class is represented by its mean.
"""

from collections.abc import Sequence

import numpy as np

from clvit.heads import cosine, novelty, ridge, whitening
from clvit.heads.base import HeadParams, HeadStats, Logits
from clvit.heads.random_features import RandomFeaturesHead
from clvit.heads.ridge import Gram
from clvit.heads.statistics import Counts, Features, Linear, Means, unit_length

_PROBES = 32  # Random vectors for Hutchinson's estimate of the inverse covariance's trace.
_ROUNDING = 1e-10  # A scatter below this fraction of the Gram matrix's trace is rounding error.


class Wide(RandomFeaturesHead):
    """Works on L2-normalised embeddings, whose pooled scatter it keeps to detect unknown images."""

    name = "wide"
    keys = ("wide.", "heads.shrinkage")
    has_scatter = True

    def inputs(self, embeddings: Features) -> Features:
        return unit_length(super().inputs(embeddings))

    def drop(self, stats: HeadStats, label: int) -> HeadStats:
        """Subtracts the class's mean from the Gram matrix. Its scatter cannot be separated."""
        layer, own = stats["layers"]["0"], [label]
        gram = _about_means(layer["gram"], layer["sums"][own], stats["counts"][own])
        return super().drop(stats | {"layers": {"0": layer | {"gram": gram}}}, label)

    def fit(self, stats: HeadStats, trained: Linear, task: int) -> HeadParams:
        layer, counts, degrees = stats["layers"]["0"], stats["counts"], int(stats["degrees"])
        means = layer["sums"] / counts.clip(1)[:, None]
        scatter = _about_means(layer["gram"], layer["sums"], counts)
        if degrees and ridge.trace(scatter) > _ROUNDING * ridge.trace(layer["gram"]):
            fitted = cosine.layer(means, counts, *self._metric(scatter, means.shape[1], degrees))
        else:
            scale = whitening.variance_of_means(means, counts)
            fitted = cosine.layer(means, counts, lambda columns: columns / scale, 0)
        return fitted | {"projection": layer["projection"]}

    def served(self, fitted: HeadParams, columns: Sequence[int], temperature: float) -> HeadParams:
        scale = np.float32(temperature)
        return fitted | {name: fitted[name][..., columns] / scale for name in ("kernel", "bias")}

    def logits(self, fitted: HeadParams, embeddings: Features) -> Logits:
        projection = fitted["projection"]
        hidden = self.hidden(unit_length(embeddings[:, : len(projection)]), projection)
        return hidden @ fitted["kernel"] + fitted["bias"][None]

    def detector(self, stats: HeadStats, columns: Sequence[int]) -> HeadParams:
        return novelty.detector(stats, columns, self.config.heads.shrinkage)

    def _metric(self, scatter: Gram, units: int, degrees: int) -> tuple[cosine.Whiten, float]:
        """Returns what `whitening.metric` does, with the precision as a function."""
        shrinkage = shrinkage_for(units, degrees)
        sphere = shrinkage * ridge.trace(scatter) / degrees / units
        whiten = ridge.solver(scatter * ((1 - shrinkage) / degrees), sphere)
        probes = np.random.default_rng(self.config.seed).choice([-1.0, 1.0], (units, _PROBES))
        # With C = (1 - shrinkage) Σ + sphere I, units = tr(C C⁻¹). This is the term sphere tr(C⁻¹).
        of_sphere = sphere * (probes * whiten(probes)).sum() / _PROBES
        learned = (units - of_sphere) / (1 - shrinkage)
        return whiten, whitening.held_out_spread(learned, shrinkage, degrees)


def shrinkage_for(units: int, degrees: int) -> float:
    """Returns the cosine head's shrinkage, or 1 / (1 + (degrees / units)²) if that is smaller.

    On 45,000 images, 0.03 was 0.8 points better on validation images than the cosine head's 0.25.
    On 1,600 images, or on uneven classes, less shrinkage than the cosine head's was worse.
    """
    return min(whitening.shrinkage_for(units, degrees, 0), 1 / (1 + (degrees / units) ** 2))


def _about_means(gram: Gram, sums: Means, counts: Counts) -> Gram:
    return ridge.with_rows(gram, sums / np.sqrt(counts.clip(1))[:, None], -1)
