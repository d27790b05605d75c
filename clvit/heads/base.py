"""What a test-time head is."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from jaxtyping import Bool, Float
from ml_collections import ConfigDict

from clvit.errors import UserError
from clvit.heads.carrying import AffineMap
from clvit.heads.statistics import Features, Labels, Linear

# As in `models.networks` and `training.phase`. Those import JAX, which predicting can do without.
Network = dict[str, Any]
State = dict[str, Any]
Kept = dict[str, Any]  # What a head keeps of the images. The state's "statistics" has each head's.
Fitted = dict[str, np.ndarray]  # What it answers with. The state's "heads" has each head's.
Logits = Float[np.ndarray, "examples classes"]
Folds = Sequence[Bool[np.ndarray, " examples"]]
Operation = Literal["add", "remove", "merge", "merge_classes", "carry"]


class Head(abc.ABC):
    """Turns the network's embeddings into answers. It holds no state: its methods are given it.

    A label is a column's number. A head implements every `Operation` that `cannot` does not name.

    Attributes:
        name: Its value of the config's `head`.
        keys: The config keys that only some heads read, of which it is one.
        cannot: The reason against each operation that it lacks.
        is_closed_form: Whether it follows from what it keeps alone, with no trained column. Such a
            head may lack only "carry", and keeps its inputs' "means" and "counts" by class.
    """

    name: ClassVar[str]
    keys: ClassVar[tuple[str, ...]] = ()
    cannot: ClassVar[Mapping[Operation, str]] = {}
    is_closed_form: ClassVar[bool] = True

    def __init__(self, config: ConfigDict, network: Network):
        self.config, self.network = config, network

    @classmethod
    def can(cls, operation: Operation) -> bool:
        """Whether it has the operation."""
        return operation not in cls.cannot

    def inputs(self, embeddings: Features) -> Features:
        """Returns the part that it reads. Of DyTox's tokens, all classes have had the first."""
        vectors = 2 if self.network.get("is_joined") else 1
        return embeddings[:, : vectors * self.network["spec"]["width"]]

    def add(self, kept: Kept | None, inputs: Features, labels: Labels) -> Kept:
        """Adds images of new or known classes."""
        raise self._refusal("add")

    def remove(self, kept: Kept, inputs: Features, labels: Labels) -> Kept:
        """Undoes `add`."""
        raise self._refusal("remove")

    def drop(self, kept: Kept, label: int) -> Kept:
        """Forgets what it can of a class without being shown its images."""
        return kept

    def merge(self, kept: Kept, other: Kept, labels: Labels) -> Kept:
        """Adds the images of another head of its kind, whose class k is `labels[k]` here."""
        raise self._refusal("merge")

    def merge_classes(self, kept: Kept, source: int, target: int) -> Kept:
        """Returns what it would keep had the images of `source` been labelled `target`."""
        raise self._refusal("merge_classes")

    def carry(self, kept: Kept, move: AffineMap) -> Kept:
        """Returns what it would keep had all inputs gone through `move`."""
        raise self._refusal("carry")

    def start_column(self, state: State, column: int) -> State:
        """Makes up for the training that a class did not get, because it came alone."""
        return state

    def fit(self, kept: Kept, trained: Linear, task: int) -> Fitted:
        """Returns its arrays after `task`. `trained` is the network's own last layer."""
        raise self._refusal("add")

    def cross_validate(
        self, kept: Kept, inputs: Features, labels: Labels, folds: Folds
    ) -> tuple[Fitted, Logits]:
        """Returns its arrays, and the logits of some kept images with each fold left out in turn.

        Only a closed-form head can.
        """
        fitted = self.fit(kept, {}, 0)
        logits = np.zeros_like(self.logits(fitted, inputs), float)
        for fold in folds:
            rest = self.remove(kept, inputs[fold], labels[fold])
            logits[fold] = self.logits(self.fit(rest, {}, 0), inputs[fold])
        return fitted, logits

    def fitted(self, state: State) -> Fitted:
        """Returns its arrays as they stand in `state`."""
        return state["heads"][self.name]

    @abc.abstractmethod
    def served(self, fitted: Fitted, columns: Sequence[int], temperature: float) -> Fitted:
        """Returns arrays whose logits are those of `columns`, over `temperature`.

        They are its part of an export. A "kernel" and a "bias" alone are a linear layer, which
        other programs' classifiers can load.
        """

    @abc.abstractmethod
    def logits(self, fitted: Fitted, embeddings: Features) -> Logits:
        """Scores each column. It reads no config, and takes JAX's arrays as it does NumPy's."""

    def detector(self, kept: Kept, columns: Sequence[int]) -> Fitted:
        """Returns the arrays with which `novelty.score` tells `columns` from all else, if any."""
        return {}

    def _refusal(self, operation: Operation) -> UserError:
        return UserError(f"The {self.name} head {self.cannot[operation]}.")


class LinearHead(Head):
    """A head that answers with a "kernel" and a "bias" on the start of the embedding."""

    def served(self, fitted: Fitted, columns: Sequence[int], temperature: float) -> Fitted:
        return {
            name: fitted[name][..., columns].astype(float) / temperature
            for name in ("kernel", "bias")
        }

    def logits(self, fitted: Fitted, embeddings: Features) -> Logits:
        return embeddings[:, : len(fitted["kernel"])] @ fitted["kernel"] + fitted["bias"][None]
