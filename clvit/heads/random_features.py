"""The base class of the heads that regress on the outputs of fixed random layers."""

from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np
from jaxtyping import Float

from clvit.errors import UserError
from clvit.heads import ridge, statistics
from clvit.heads.base import Head, Kept, Operation
from clvit.heads.ridge import Hidden
from clvit.heads.statistics import Features, Labels

Projection = Float[np.ndarray, "width units"]
_ROWS_AT_ONCE = 5000


def random_projection(seed: int, layer: int, width: int, units: int) -> Projection:
    """Draws standard normal entries, from the generator whose stream NumPy never changes."""
    return np.random.RandomState([seed, layer]).standard_normal((width, units)).astype(np.float32)


def with_images(
    layer: Kept, hidden: Callable[[Features], Hidden], inputs: Features, labels: Labels, sign: int
) -> Kept:
    """Adds to a layer's "gram" matrix, and to its "sums", which are the classes' summed outputs."""
    gram, sums = layer["gram"], _with_room(layer["sums"], labels)
    for start in range(0, len(labels), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        rows = hidden(inputs[part]).astype(float, copy=False)
        gram = ridge.with_rows(gram, rows, sign)
        for label in np.unique(labels[part]):
            sums[label] += sign * rows[labels[part] == label].sum(axis=0)
    return layer | {"gram": gram, "sums": sums}


def empty_layer(units: int, classes: int = 0) -> Kept:
    """Returns the sums over no images."""
    return {"gram": ridge.no_rows(units), "sums": np.zeros((classes, units))}


class RandomFeaturesHead(Head):
    """Keeps the inputs' statistics, and each random layer's projection and sums under "layers".

    The size of those sums depends on the units, and hardly on the images or the classes.
    """

    cannot: ClassVar[Mapping[Operation, str]] = {
        "carry": "keeps sums of random features, which cannot follow a change of the backbone"
    }
    layers: ClassVar[int] = 1
    has_scatter: ClassVar[bool] = False

    def hidden(self, inputs: Features, projection: Projection) -> Hidden:
        """Returns a random layer's activations. The default activation is ReLU."""
        return (inputs.astype(projection.dtype) @ projection).clip(0)

    def add(self, kept: Kept | None, inputs: Features, labels: Labels) -> Kept:
        return self._added(kept or self._empty(inputs.shape[1]), inputs, labels, 1)

    def remove(self, kept: Kept, inputs: Features, labels: Labels) -> Kept:
        return self._added(kept, inputs, labels, -1)

    def drop(self, kept: Kept, label: int) -> Kept:
        """The class's contribution to the Gram matrix cannot be separated, so it remains."""
        is_kept = np.arange(len(kept["counts"]))[:, None] != label
        return _each_layer_of(
            statistics.dropped(kept, label),
            lambda _, layer: layer | {"sums": layer["sums"] * is_kept},
        )

    def merge(self, kept: Kept, other: Kept, labels: Labels) -> Kept:
        def joined(key: str, layer: Kept) -> Kept:
            theirs, sums = other["layers"][key], _with_room(layer["sums"], labels)
            if not np.array_equal(layer["projection"], theirs["projection"]):
                raise UserError(
                    f"The {self.name} heads have different random layers. Make the models with "
                    f"the same seed and {self.name}.units."
                )
            sums[labels] += theirs["sums"]
            return layer | {"gram": layer["gram"] + theirs["gram"], "sums": sums}

        return _each_layer_of(statistics.joined(kept, other, labels), joined)

    def merge_classes(self, kept: Kept, source: int, target: int) -> Kept:
        def pooled(_: str, layer: Kept) -> Kept:
            sums = layer["sums"].copy()
            sums[target], sums[source] = sums[target] + sums[source], 0
            return layer | {"sums": sums}

        return _each_layer_of(statistics.merged(kept, source, target), pooled)

    def _empty(self, width: int) -> Kept:
        seed, units = self.config.seed, self.config[self.name].units
        layers = {
            str(k): empty_layer(units) | {"projection": random_projection(seed, k, width, units)}
            for k in range(self.layers)
        }
        return statistics.empty(width, self.has_scatter) | {"layers": layers}

    def _added(self, kept: Kept, inputs: Features, labels: Labels, sign: int) -> Kept:
        def added(_: str, layer: Kept) -> Kept:
            # Use float64, so that `remove` undoes `add` however the images were batched.
            projection = layer["projection"].astype(float)
            return with_images(
                layer, lambda rows: self.hidden(rows, projection), inputs, labels, sign
            )

        return _each_layer_of(statistics.added(kept, inputs, labels, sign), added)


def _each_layer_of(kept: Kept, change: Callable[[str, Kept], Kept]) -> Kept:
    return kept | {"layers": {key: change(key, layer) for key, layer in kept["layers"].items()}}


def _with_room(sums: Float[np.ndarray, "classes units"], labels: Labels) -> np.ndarray:
    """Returns a copy that has a row for each of `labels`."""
    return np.pad(sums, ((0, max(labels.max() + 1 - len(sums), 0)), (0, 0)))
