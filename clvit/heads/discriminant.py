"""Linear discriminant analysis: Gaussian classes with equal priors and one shrunk covariance."""

import numpy as np

from clvit.heads import statistics
from clvit.heads.base import Fitted, Folds, Kept, Logits
from clvit.heads.moments import MomentsHead
from clvit.heads.statistics import Features, Labels, Linear, Square, Statistics

_SHRINKAGES = np.geomspace(1e-3, 1, 121)
# The whole correction is unbiased, but lets the noisy mean of a one-image class win too often.
_SMALL_CLASS_CORRECTION = 0.75


class Discriminant(MomentsHead):
    """Keeps each class's mean and count, and the classes' pooled scatter."""

    name = "discriminant"
    keys = (*MomentsHead.keys, "heads.shrinkage", "heads.fit_shrinkage")
    has_scatter = True

    def fit(self, kept: Kept, trained: Linear, task: int) -> Fitted:
        return statistics.in_float32(discriminant(kept, self._precision(kept)))

    def cross_validate(
        self, kept: Kept, inputs: Features, labels: Labels, folds: Folds
    ) -> tuple[Fitted, Logits]:
        """Also corrects for the classes' sizes.

        The mean of n images is off by 1/n of a class's squared spread. That distance counts against
        a small class for every image, so it is given back. The folds measure the spread.
        """
        logits, inverse_counts = np.zeros((2, len(labels), len(kept["counts"])))
        spreads = np.zeros(len(labels))
        for fold in folds:
            rest = self.remove(kept, inputs[fold], labels[fold])
            inverse, own = self._precision(rest), labels[fold]
            logits[fold] = self.logits(discriminant(rest, inverse), inputs[fold])
            gaps = inputs[fold] - rest["means"][own]
            spreads[fold] = ((gaps @ inverse) * gaps).sum(axis=1) / (1 + 1 / rest["counts"][own])
            inverse_counts[fold] = 1 / rest["counts"].clip(1)
        credit = _SMALL_CLASS_CORRECTION * np.median(spreads) / 2 if len(labels) else 0
        fitted = self.fit(kept, {}, 0)
        fitted["bias"] += credit / kept["counts"].clip(1) * (kept["counts"] > 0)
        return fitted, logits + credit * inverse_counts

    def _precision(self, kept: Kept) -> Square:
        return precision(kept, self.config.heads.shrinkage, self.config.heads.fit_shrinkage)


def likeliest_shrinkage(covariance: Square, degrees: int) -> float:
    """Returns the shrinkage under which each image is likeliest, had it been left out.

    As in generalised cross-validation, every image is given the mean leverage. That needs only the
    covariance's eigenvalues, and so no image or feature.
    """
    variances = np.linalg.eigvalsh(covariance).clip(0)
    kept = 1 - _SHRINKAGES
    shrunk = np.outer(kept, variances) + _SHRINKAGES[:, None] * variances.mean()
    distance = (variances / shrunk).sum(axis=1)
    left_out = distance / (1 - kept * distance / degrees)
    return float(_SHRINKAGES[np.argmin(np.log(shrunk).sum(axis=1) + left_out)])


def precision(kept: Statistics, shrinkage: float, fit: bool = False) -> Square:
    """Inverts the pooled covariance, shrunk towards a multiple of I.

    With `fit`, it is shrunk further if there are too few images to bear so little.
    """
    width = len(kept["scatter"])
    if not kept["degrees"] or not np.trace(kept["scatter"]):  # One image a class has no spread.
        return np.eye(width)
    covariance = kept["scatter"] / kept["degrees"]
    if fit:
        shrinkage = max(shrinkage, likeliest_shrinkage(covariance, int(kept["degrees"])))
    sphere = np.trace(covariance) / width * np.eye(width)
    return np.linalg.inv((1 - shrinkage) * covariance + shrinkage * sphere)


def discriminant(kept: Statistics, inverse_covariance: Square) -> Linear:
    """Returns the layer whose logits are the classes' log-likelihoods, less a shared term."""
    kernel = inverse_covariance @ kept["means"].T
    return {"kernel": kernel, "bias": -0.5 * np.einsum("cw,wc->c", kept["means"], kernel)}
