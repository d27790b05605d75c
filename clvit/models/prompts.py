"""Prompts that each image chooses for itself: those of L2P, DualPrompt and CODA-Prompt.

An image's choice does not depend on the rest of the batch. Prompts are selected by a product with
one-hot weights, because accelerators sum a gather's gradients in no fixed order.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from clvit.errors import UserError
from clvit.models.adapting import Prefixes, Prompts
from clvit.models.layers import Features

_LEAST_SQUARE = 1e-12  # A zero vector then has a cosine of 0, and a finite gradient.


def cosines(query: Features, keys: Float[ArrayLike, "keys features"]) -> Float[Array, "batch keys"]:
    """Returns the cosine of each query with each key."""
    return jnp.dot(_unit(query), _unit(keys).T, precision="highest")


@dataclasses.dataclass(frozen=True)
class Pool(Prompts):
    """L2P's pool: `size` prompts of `length` tokens. An image uses the `picks` with nearest keys.

    The parameters are keys [size, width] and prompts [size, length, width]. They start uniform in
    ±`spread`, or in [0, `spread`] if not `signed`. `features` says whether the model's features are
    the mean output of the "prompts" or the output of the "class" token.
    """

    size: int = 10
    length: int = 10
    picks: int = 4
    spread: float = 1.0
    features: str = "prompts"
    signed: bool = dataclasses.field(default=True, kw_only=True)
    name: str = dataclasses.field(default="pool", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_sizes("size", "length", "picks")
        if self.picks > self.size:
            raise UserError(f"A pool of {self.size} prompts has too few for {self.picks} picks.")

    @property
    def num_tokens(self) -> int:
        return self.picks * self.length

    @property
    def is_read(self) -> bool:
        return self.features == "prompts"

    def draw(self, key: Array, width: int) -> PyTree:
        shape = self.size, 1 + self.length, width
        rows = self.spread * jax.random.uniform(key, shape, minval=-self.signed)
        return {"keys": rows[:, 0], "prompts": rows[:, 1:]}

    def picked(self, params: PyTree, query: Features) -> Float[Array, "batch picks size"]:
        """Returns each image's picks as one-hot rows, with the nearest key first."""
        _, nearest = jax.lax.top_k(cosines(query, params["keys"]), self.picks)
        return jax.nn.one_hot(nearest, self.size)

    def tokens(self, params: PyTree, query: Features) -> Float[Array, "batch prompts width"]:
        prompts = _weighted(self.picked(params, query), params["prompts"])
        return prompts.reshape(len(query), self.num_tokens, -1)


@dataclasses.dataclass(frozen=True)
class TaskPrefixes(Prompts):
    """DualPrompt's prefixes. An image uses those of the task whose key is nearest to its query.

    The parameters are keys [tasks, width] and prefixes [tasks, layers, 2, length, width]. A task
    whose key is zero has not been learned, and is passed over.
    """

    length: int = 5
    layers: Sequence[int] = dataclasses.field(default=(2, 3, 4), kw_only=True)
    name: str = dataclasses.field(default="task_prefixes", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_sizes("length")

    def draw(self, key: Array, width: int) -> PyTree:
        prefixes = jnp.zeros((1, len(self.layers), 2, self.length, width))
        return {"keys": jnp.zeros((1, width)), "prefixes": prefixes}

    def prefixes(self, params: PyTree, query: Features) -> dict[int, Prefixes]:
        is_learned = jnp.abs(params["keys"]).max(axis=1) > 0
        nearest = jnp.where(is_learned[None], cosines(query, params["keys"]), -2).argmax(axis=1)
        chosen = _weighted(jax.nn.one_hot(nearest, len(is_learned)), params["prefixes"])
        return {layer: chosen[:, place] for place, layer in enumerate(self.layers)}


@dataclasses.dataclass(frozen=True)
class Components(Prompts):
    """A block's prefix is a sum of components, each weighted by cos(query ⊙ mask, key).

    The parameters are keys and masks [tasks, layers, per_task, width], and prefixes [tasks, layers,
    per_task, 2, length, width]. Those of a task that has not been learned are zero.
    """

    per_task: int = 10
    length: int = 4
    layers: Sequence[int] = dataclasses.field(default=(0, 1, 2, 3, 4), kw_only=True)
    name: str = dataclasses.field(default="components", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_sizes("per_task", "length")

    def draw(self, key: Array, width: int) -> PyTree:
        shape = 1, len(self.layers), self.per_task
        vectors = jnp.zeros((*shape, width))
        prefixes = jnp.zeros((*shape, 2, self.length, width))
        return {"keys": vectors, "masks": vectors, "prefixes": prefixes}

    def prefixes(self, params: PyTree, query: Features) -> dict[int, Prefixes]:
        def of_layer(place: int) -> Array:
            keys, masks, prefixes = (
                params[name][:, place].reshape(-1, *params[name].shape[3:])
                for name in ("keys", "masks", "prefixes")
            )
            weights = (_unit(query[:, None] * masks[None]) * _unit(keys)[None]).sum(axis=-1)
            return _weighted(weights, prefixes)

        return {layer: of_layer(place) for place, layer in enumerate(self.layers)}


def _unit(rows: Float[ArrayLike, "*rows width"]) -> Float[Array, "*rows width"]:
    squares = jnp.square(rows).sum(axis=-1, keepdims=True)
    return jnp.asarray(rows) * jax.lax.rsqrt(jnp.maximum(squares, _LEAST_SQUARE))


def _weighted(weights: Array, choices: ArrayLike) -> Array:
    """Sums the rows of `choices` by the last axis of `weights`."""
    return jnp.tensordot(weights, choices, axes=1, precision="highest")
