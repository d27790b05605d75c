"""The cosine head, or kernel ridge regression where cross-validation shows that it is better.

The cosine head wins on small and uneven classes, and kernel ridge on classes of hundreds of images.
The choice is made again at each change, from the features of all images. So it does not depend on
the order of learning, and an image that is withdrawn leaves nothing behind.
"""

from collections.abc import Sequence

import numpy as np

from clvit.heads import kernel_ridge
from clvit.heads.base import HeadParams, HeadStats, HeldOut, Logits
from clvit.heads.cosine import Cosine
from clvit.heads.folds import balanced_weights, is_clear_gain
from clvit.heads.statistics import Features, Labels

# Kernel ridge has not been seen to win on fewer images, and has too few landmarks for more classes.
FEWEST_IMAGES, _FEWEST_PER_CLASS, _MOST_CLASSES = 1000, 20, kernel_ridge.MOST_LANDMARKS // 5


class Auto(Cosine):
    """Keeps the cosine head's statistics, and is that head if it is not given the features."""

    name = "auto"
    reads_features = True

    def fit_features(
        self, stats: HeadStats, inputs: Features, labels: Labels, folds: HeldOut
    ) -> tuple[HeadParams, Logits]:
        linear = super().fit_features(stats, inputs, labels, folds)
        classes = np.count_nonzero(stats["counts"])
        is_large = len(labels) >= max(FEWEST_IMAGES, _FEWEST_PER_CLASS * classes)
        if not (folds and is_large and 1 < classes <= _MOST_CLASSES):
            return linear
        truth, is_live = labels[np.concatenate(folds)], stats["counts"] > 0

        def are_right(logits: Logits) -> np.ndarray:
            return np.where(is_live, logits, -np.inf).argmax(axis=1) == truth

        weights, before = balanced_weights(truth), are_right(linear[1])
        if not is_clear_gain(np.ones_like(before), before, weights):
            return linear  # It leaves nothing to gain.
        kernel = kernel_ridge.cross_validated(inputs, labels, len(is_live), folds)
        return kernel if is_clear_gain(are_right(kernel[1]), before, weights) else linear

    def served(self, fitted: HeadParams, columns: Sequence[int], temperature: float) -> HeadParams:
        return fitted | super().served(fitted, columns, temperature)

    def logits(self, fitted: HeadParams, embeddings: Features) -> Logits:
        if "landmarks" in fitted:
            return kernel_ridge.logits(fitted, embeddings)
        return super().logits(fitted, embeddings)
