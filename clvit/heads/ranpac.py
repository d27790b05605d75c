"""RanPAC (McDonnell et al., 2023): ridge regression onto the classes from random ReLU features."""

from collections.abc import Sequence

import numpy as np
import scipy  # SciPy imports its slow submodules only when they are first used.

from clvit.heads import ridge
from clvit.heads.base import HeadParams, HeadStats, Logits
from clvit.heads.random_features import RandomFeaturesHead
from clvit.heads.ridge import Hidden
from clvit.heads.statistics import Features, Labels, Linear

_RIDGES = 10.0 ** np.arange(8, -9, -1)  # In descending order, so the largest wins a tie.
_MOST_IMAGES = 5000  # Choosing the ridge costs the cube of this. It is one task of CIFAR-100.


class RanPAC(RandomFeaturesHead):
    """If `ranpac.ridge` is 0, each `add` chooses a penalty and keeps it as "ridge"."""

    name = "ranpac"
    keys = ("ranpac.",)

    def add(self, stats: HeadStats | None, inputs: Features, labels: Labels) -> HeadStats:
        stats = super().add(stats, inputs, labels)
        if self.config.ranpac.ridge:
            return stats
        order = np.random.default_rng(self.config.seed).permutation(len(labels))[:_MOST_IMAGES]
        hidden = self.hidden(inputs[order], stats["layers"]["0"]["projection"])
        return stats | {"ridge": np.array(best_ridge(hidden, labels[order]))}

    def fit(self, stats: HeadStats, trained: Linear, task: int) -> HeadParams:
        layer, penalty = stats["layers"]["0"], self.config.ranpac.ridge or float(stats["ridge"])
        readout = ridge.solve(layer["gram"], layer["sums"].T, penalty)
        return {"projection": layer["projection"], "readout": readout.astype(np.float32)}

    def served(self, fitted: HeadParams, columns: Sequence[int], temperature: float) -> HeadParams:
        return fitted | {"readout": fitted["readout"][:, columns] / np.float32(temperature)}

    def logits(self, fitted: HeadParams, embeddings: Features) -> Logits:
        projection = fitted["projection"]
        return self.hidden(embeddings[:, : len(projection)], projection) @ fitted["readout"]


def best_ridge(hidden: Hidden, labels: Labels) -> float:
    """Returns the power of ten with the least squared error, in an 80/20 split of the rows.

    There are fewer rows than units, so it solves the dual form, with one eigendecomposition for
    all.
    """
    if not (cut := 4 * len(labels) // 5):
        return float(_RIDGES[0])
    targets = (labels[:, None] == np.unique(labels)).astype(hidden.dtype)
    products = hidden @ hidden.T
    values, vectors = scipy.linalg.eigh(products[:cut, :cut], driver="evd")
    held_out, fitted = products[cut:, :cut] @ vectors, vectors.T @ targets[:cut]
    errors = [
        np.square(held_out @ (fitted / (values.clip(0) + one)[:, None]) - targets[cut:]).sum()
        for one in _RIDGES
    ]
    return float(_RIDGES[np.argmin(errors)])
