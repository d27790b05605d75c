"""The base class of the heads that regress on the outputs of fixed random layers."""

from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np
from jaxtyping import Float

from clvit.errors import UserError
from clvit.heads import ridge, statistics
from clvit.heads.base import Head, HeadStats, Operation
from clvit.heads.ridge import Hidden
from clvit.heads.statistics import Features, Labels

Projection = Float[np.ndarray, "width units"]
_ROWS_AT_ONCE = 5000


def random_projection(seed: int, layer: int, width: int, units: int) -> Projection:
    """Draws standard normal entries, from the generator whose stream NumPy never changes."""
    return np.random.RandomState([seed, layer]).standard_normal((width, units)).astype(np.float32)


def with_images(
    layer: HeadStats,
    hidden: Callable[[Features], Hidden],
    inputs: Features,
    labels: Labels,
    sign: int,
) -> HeadStats:
    """Adds to a layer's "gram" matrix, and to its "sums", which are the classes' summed outputs."""
    gram, sums = layer["gram"], _with_room(layer["sums"], labels)
    for start in range(0, len(labels), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        rows = hidden(inputs[part]).astype(float, copy=False)
        gram = ridge.with_rows(gram, rows, sign)
        for label in np.unique(labels[part]):
            sums[label] += sign * rows[labels[part] == label].sum(axis=0)
    return layer | {"gram": gram, "sums": sums}


def empty_layer(units: int, classes: int = 0) -> HeadStats:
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

    def hidden(self, inputs: Features, projection: Projection) -> Hidden:
        """Returns a random layer's activations. The default activation is ReLU."""
        return (inputs.astype(projection.dtype) @ projection).clip(0)

    def add(self, stats: HeadStats | None, inputs: Features, labels: Labels) -> HeadStats:
        return self._added(stats or self._empty(inputs.shape[1]), inputs, labels, 1)

    def remove(self, stats: HeadStats, inputs: Features, labels: Labels) -> HeadStats:
        return self._added(stats, inputs, labels, -1)

    def drop(self, stats: HeadStats, label: int) -> HeadStats:
        """The class's contribution to the Gram matrix cannot be separated, so it remains."""
        is_kept = np.arange(len(stats["counts"]))[:, None] != label
        return _each_layer_of(
            statistics.dropped(stats, label),
            lambda _, layer: layer | {"sums": layer["sums"] * is_kept},
        )

    def merge(self, stats: HeadStats, other: HeadStats, labels: Labels) -> HeadStats:
        def joined(key: str, layer: HeadStats) -> HeadStats:
            theirs, sums = other["layers"][key], _with_room(layer["sums"], labels)
            if not np.array_equal(layer["projection"], theirs["projection"]):
                raise UserError(
                    f"The {self.name} heads have different random layers. Make the models with "
                    f"the same seed and {self.name}.units."
                )
            sums[labels] += theirs["sums"]
            return layer | {"gram": layer["gram"] + theirs["gram"], "sums": sums}

        return _each_layer_of(statistics.joined(stats, other, labels), joined)

    def merge_classes(self, stats: HeadStats, source: int, target: int) -> HeadStats:
        def pooled(_: str, layer: HeadStats) -> HeadStats:
            sums = layer["sums"].copy()
            sums[target], sums[source] = sums[target] + sums[source], 0
            return layer | {"sums": sums}

        return _each_layer_of(statistics.merged(stats, source, target), pooled)

    def _empty(self, width: int) -> HeadStats:
        seed, units = self.config.seed, self.config[self.name].units
        layers = {
            str(k): empty_layer(units) | {"projection": random_projection(seed, k, width, units)}
            for k in range(self.layers)
        }
        return statistics.empty(width, self.has_scatter) | {"layers": layers}

    def _added(self, stats: HeadStats, inputs: Features, labels: Labels, sign: int) -> HeadStats:
        def added(_: str, layer: HeadStats) -> HeadStats:
            # Use float64, so that `remove` undoes `add` however the images were batched.
            projection = layer["projection"].astype(float)
            return with_images(
                layer, lambda rows: self.hidden(rows, projection), inputs, labels, sign
            )

        return _each_layer_of(statistics.added(stats, inputs, labels, sign), added)


def _each_layer_of(stats: HeadStats, change: Callable[[str, HeadStats], HeadStats]) -> HeadStats:
    return stats | {"layers": {key: change(key, layer) for key, layer in stats["layers"].items()}}


def _with_room(sums: Float[np.ndarray, "classes units"], labels: Labels) -> np.ndarray:
    """Returns a copy that has a row for each of `labels`."""
    return np.pad(sums, ((0, max(labels.max() + 1 - len(sums), 0)), (0, 0)))
