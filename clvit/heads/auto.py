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
from clvit.heads.folds import balanced_weights, has_room_to_gain, is_clear_gain
from clvit.heads.statistics import Features, Labels

# Kernel ridge has not been seen to win on fewer images, and has too few landmarks for more classes.
FEWEST_IMAGES, _FEWEST_PER_CLASS = 1000, 20
_MOST_CLASSES = kernel_ridge.MOST_LANDMARKS // 10
_FEW_CLASSES = 10


class Auto(Cosine):
    """Keeps the cosine head's statistics, and is that head if it is not given the features."""

    name = "auto"
    reads_features = True

    def fit_features(
        self, stats: HeadStats, inputs: Features, labels: Labels, folds: HeldOut
    ) -> tuple[HeadParams, Logits]:
        linear, linear_logits = super().fit_features(stats, inputs, labels, folds)
        truth, is_live = labels[np.concatenate([np.zeros(0, int), *folds])], stats["counts"] > 0
        classes = int(is_live.sum())
        is_large = len(labels) >= max(FEWEST_IMAGES, _FEWEST_PER_CLASS * classes)
        # Kernel ridge all but loses a class of one image, which no fold could show.
        covers_all = len(np.unique(truth)) == classes
        if not (is_large and covers_all and 1 < classes <= _MOST_CLASSES):
            return linear, linear_logits

        def are_right(logits: Logits) -> np.ndarray:
            return np.where(is_live, logits, -np.inf).argmax(axis=1) == truth

        weights, before = balanced_weights(truth), are_right(linear_logits)
        if has_room_to_gain(before, weights):
            nonlinear, logits = self._kernel_ridge(stats, inputs, labels, folds)
            if is_clear_gain(are_right(logits), before, weights):
                return nonlinear, logits
        return linear, linear_logits

    def held_out_logits(
        self, fitted: HeadParams, stats: HeadStats, inputs: Features, labels: Labels, folds: HeldOut
    ) -> Logits:
        if "landmarks" in fitted:
            return self._kernel_ridge(stats, inputs, labels, folds)[1]
        return super().fit_features(stats, inputs, labels, folds)[1]

    def served(self, fitted: HeadParams, columns: Sequence[int], temperature: float) -> HeadParams:
        return fitted | super().served(fitted, columns, temperature)

    def logits(self, fitted: HeadParams, embeddings: Features) -> Logits:
        if "landmarks" in fitted:
            return kernel_ridge.logits(fitted, embeddings)
        return super().logits(fitted, embeddings)

    def logit_share(self, fitted: HeadParams, classes: int) -> float:
        """On validation images, the cosine head's logits help only among few classes.

        Choosing one score for each model by leaving out classes was worse: it favours the logits.
        """
        return 1.0 if "landmarks" in fitted else min(1.0, _FEW_CLASSES / classes)

    def _kernel_ridge(
        self, stats: HeadStats, inputs: Features, labels: Labels, folds: HeldOut
    ) -> tuple[HeadParams, Logits]:
        columns, widths = len(stats["counts"]), self.network.embedding_widths
        return kernel_ridge.cross_validated(inputs, labels, columns, folds, widths)
