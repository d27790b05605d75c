"""Linear discriminant analysis: Gaussian classes with equal priors and one shrunk covariance."""

import numpy as np

from clvit.heads import statistics
from clvit.heads.base import Folds, HeadParams, HeadStats, Logits
from clvit.heads.moments import MomentsHead
from clvit.heads.statistics import Features, Labels, Linear, Square, Statistics

_SHRINKAGES = np.geomspace(1e-3, 1, 121)
# The full correction is unbiased, but lets the noisy mean of a one-image class win too often.
_SMALL_CLASS_CORRECTION = 0.75


class Discriminant(MomentsHead):
    """Keeps each class's mean and count, and the classes' pooled scatter."""

    name = "discriminant"
    keys = (*MomentsHead.keys, "heads.shrinkage", "heads.fit_shrinkage")
    has_scatter = True

    def fit(self, stats: HeadStats, trained: Linear, task: int) -> HeadParams:
        return statistics.in_float32(discriminant(stats, self._precision(stats)))

    def cross_validate(
        self, stats: HeadStats, inputs: Features, labels: Labels, folds: Folds
    ) -> tuple[HeadParams, Logits]:
        """Cross-validates, and corrects the biases for the classes' sizes.

        The mean of n images has a squared error of s / n, where s is an image's expected squared
        distance to its class mean. That error lowers a small class's logit for every image, so it
        is added back to the bias. The held-out folds estimate s.
        """
        logits, inverse_counts = np.zeros((2, len(labels), len(stats["counts"])))
        spreads = np.zeros(len(labels))
        for fold in folds:
            rest = self.remove(stats, inputs[fold], labels[fold])
            inverse, own = self._precision(rest), labels[fold]
            logits[fold] = self.logits(discriminant(rest, inverse), inputs[fold])
            gaps = inputs[fold] - rest["means"][own]
            spreads[fold] = ((gaps @ inverse) * gaps).sum(axis=1) / (1 + 1 / rest["counts"][own])
            inverse_counts[fold] = 1 / rest["counts"].clip(1)
        credit = _SMALL_CLASS_CORRECTION * np.median(spreads) / 2 if len(labels) else 0
        fitted = self.fit(stats, {}, 0)
        fitted["bias"] += credit / stats["counts"].clip(1) * (stats["counts"] > 0)
        return fitted, logits + credit * inverse_counts

    def _precision(self, stats: HeadStats) -> Square:
        return precision(stats, self.config.heads.shrinkage, self.config.heads.fit_shrinkage)


def likeliest_shrinkage(covariance: Square, degrees: int) -> float:
    """Returns the shrinkage that maximises the leave-one-out Gaussian likelihood.

    As in generalised cross-validation, every image is given the mean leverage. That needs only the
    covariance's eigenvalues, and so no image or feature.
    """
    variances = np.linalg.eigvalsh(covariance).clip(0)
    weight = 1 - _SHRINKAGES
    shrunk = np.outer(weight, variances) + _SHRINKAGES[:, None] * variances.mean()
    distance = (variances / shrunk).sum(axis=1)
    left_out = distance / (1 - weight * distance / degrees)
    return float(_SHRINKAGES[np.argmin(np.log(shrunk).sum(axis=1) + left_out)])


def precision(stats: Statistics, shrinkage: float, fit: bool = False) -> Square:
    """Inverts the pooled covariance, shrunk towards a multiple of I.

    With `fit`, the shrinkage is raised to `likeliest_shrinkage` if that is greater.
    """
    width = len(stats["scatter"])
    if not stats["degrees"] or not np.trace(stats["scatter"]):  # As with one image per class.
        return np.eye(width)
    covariance = stats["scatter"] / stats["degrees"]
    if fit:
        shrinkage = max(shrinkage, likeliest_shrinkage(covariance, int(stats["degrees"])))
    sphere = np.trace(covariance) / width * np.eye(width)
    return np.linalg.inv((1 - shrinkage) * covariance + shrinkage * sphere)


def discriminant(stats: Statistics, inverse_covariance: Square) -> Linear:
    """Returns the layer whose logits are the classes' log-likelihoods, up to a shared term."""
    kernel = inverse_covariance @ stats["means"].T
    return {"kernel": kernel, "bias": -0.5 * np.einsum("cw,wc->c", stats["means"], kernel)}
