"""The interface of a classifier head that is fitted to embeddings."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from jaxtyping import Bool, Float, Int
from ml_collections import ConfigDict

from clvit.errors import UserError
from clvit.heads.carrying import AffineMap
from clvit.heads.statistics import Features, Labels, Linear
from clvit.storage.network import Network

# As in `training.phase`, which imports JAX. Predicting can do without that.
State = dict[str, Any]
HeadStats = dict[str, Any]  # A head's statistics of its images, in state["statistics"][name].
HeadParams = dict[str, np.ndarray]  # The arrays that it predicts with, in state["heads"][name].
Logits = Float[np.ndarray, "examples classes"]
Folds = Sequence[Bool[np.ndarray, " examples"]]
HeldOut = Sequence[Int[np.ndarray, " rows"]]  # The rows of each fold.
Operation = Literal["add", "remove", "merge", "merge_classes", "carry", "solve"]


class Head(abc.ABC):
    """Turns embeddings into logits. It holds no state: statistics and parameters are arguments.

    A label is a column index. A head implements every `Operation` that is not a key of `cannot`.
    To "solve" is to `fit` in closed form, from the statistics alone. A head that can do so may lack
    only "carry", and keeps its inputs' "means" and "counts" by class.

    Attributes:
        name: The value of the config's `head` that selects it.
        keys: The head-specific config keys that it reads.
        cannot: For each unsupported operation, the reason that an error message gives.
        has_scatter: Whether its statistics include the pooled within-class scatter matrix.
        reads_features: Whether `fit_features` can do better than `fit`, given every image.
    """

    name: ClassVar[str]
    keys: ClassVar[tuple[str, ...]] = ()
    cannot: ClassVar[Mapping[Operation, str]] = {}
    has_scatter: ClassVar[bool] = False
    reads_features: ClassVar[bool] = False

    def __init__(self, config: ConfigDict, network: Network):
        self.config, self.network = config, network

    @classmethod
    def can(cls, operation: Operation) -> bool:
        """Returns whether the head supports the operation."""
        return operation not in cls.cannot

    def inputs(self, embeddings: Features) -> Features:
        """Returns the features that the head reads. For DyTox that is the first task's token."""
        return embeddings[:, : self.network.embedding_width]

    def add(self, stats: HeadStats | None, inputs: Features, labels: Labels) -> HeadStats:
        """Adds images of new or known classes."""
        raise self._refusal("add")

    def remove(self, stats: HeadStats, inputs: Features, labels: Labels) -> HeadStats:
        """Undoes `add`."""
        raise self._refusal("remove")

    def drop(self, stats: HeadStats, label: int) -> HeadStats:
        """Removes as much of a class as is possible without its images."""
        return stats

    def merge(self, stats: HeadStats, other: HeadStats, labels: Labels) -> HeadStats:
        """Adds another head's statistics, whose class k is class `labels[k]` here."""
        raise self._refusal("merge")

    def merge_classes(self, stats: HeadStats, source: int, target: int) -> HeadStats:
        """Returns the statistics as if the images of `source` had been labelled `target`."""
        raise self._refusal("merge_classes")

    def carry(self, stats: HeadStats, move: AffineMap) -> HeadStats:
        """Compensates drift: returns the statistics as if all inputs were mapped by `move`."""
        raise self._refusal("carry")

    def start_column(self, state: State, column: int) -> State:
        """Initialises the column of a class that was added alone, and so was never trained."""
        return state

    def fit(self, stats: HeadStats, trained: Linear, task: int) -> HeadParams:
        """Returns the head's parameters after `task`. `trained` is the network's last layer."""
        raise self._refusal("add")

    def cross_validate(
        self, stats: HeadStats, inputs: Features, labels: Labels, folds: Folds
    ) -> tuple[HeadParams, Logits]:
        """Returns the head's parameters, and each input's logits from a fit without its fold.

        The inputs must already be counted in the statistics, and the head must be able to solve.
        """
        fitted = self.fit(stats, {}, 0)
        logits = np.zeros_like(self.logits(fitted, inputs), float)
        for fold in folds:
            rest = self.remove(stats, inputs[fold], labels[fold])
            logits[fold] = self.logits(self.fit(rest, {}, 0), inputs[fold])
        return fitted, logits

    def fit_features(
        self, stats: HeadStats, inputs: Features, labels: Labels, folds: HeldOut
    ) -> tuple[HeadParams, Logits]:
        """Like `cross_validate`, but given all the images, in the order of their digests.

        The logits are those of the first fold's images, then the second's, and so on.
        """
        rows = np.concatenate([np.zeros(0, int), *folds])
        masks = [np.isin(rows, fold) for fold in folds]
        return self.cross_validate(stats, inputs[rows], labels[rows], masks)

    def held_out_logits(
        self, fitted: HeadParams, stats: HeadStats, inputs: Features, labels: Labels, folds: HeldOut
    ) -> Logits:
        """Returns the logits of `fit_features`, from the kind of fit that `fitted` is."""
        return self.fit_features(stats, inputs, labels, folds)[1]

    def fitted(self, state: State) -> HeadParams:
        """Returns the head's parameters from `state`."""
        return state["heads"][self.name]

    @abc.abstractmethod
    def served(self, fitted: HeadParams, columns: Sequence[int], temperature: float) -> HeadParams:
        """Returns parameters that give the logits of `columns`, divided by `temperature`.

        An export stores these. If they are only a "kernel" and a "bias", they are a linear layer
        that other libraries' classifiers can load.
        """

    @abc.abstractmethod
    def logits(self, fitted: HeadParams, embeddings: Features) -> Logits:
        """Returns every column's logit. It reads no config, and accepts NumPy or JAX arrays."""

    def detector(self, stats: HeadStats, columns: Sequence[int]) -> HeadParams:
        """Returns the arrays that `novelty.score` needs to detect unknown classes, if any."""
        return {}

    def logit_share(self, fitted: HeadParams, classes: int) -> float:
        """Returns how much the logits count in the novelty score, where the detector counts 1."""
        return 0.0

    def _refusal(self, operation: Operation) -> UserError:
        return UserError(f"The {self.name} head {self.cannot[operation]}.")


class LinearHead(Head):
    """A head that applies a "kernel" and a "bias" to the leading features of the embedding."""

    def served(self, fitted: HeadParams, columns: Sequence[int], temperature: float) -> HeadParams:
        return {
            name: fitted[name][..., columns].astype(float) / temperature
            for name in ("kernel", "bias")
        }

    def logits(self, fitted: HeadParams, embeddings: Features) -> Logits:
        return embeddings[:, : len(fitted["kernel"])] @ fitted["kernel"] + fitted["bias"][None]
