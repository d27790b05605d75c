"""Data parallelism. This is the only module that knows how many devices there are."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from clvit.data.streams import Batch
from clvit.training.phase import Scalar

_AXIS = "devices"


def describe() -> str:
    """Names the devices, as in "4 x NVIDIA H100"."""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def resolve_precision(precision: str) -> str:
    """Turns "auto" into bfloat16 on an accelerator and float32 on a CPU."""
    if precision != "auto":
        return precision
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def parallel(function: Callable[..., Any], donate: tuple[int, ...] = ()) -> Callable[..., Any]:
    """Compiles `function` to run on all devices. Arguments come from `replicate` and `shard`."""
    return jax.pmap(function, axis_name=_AXIS, donate_argnums=donate)


def weighted_mean(tree: PyTree, weight: Scalar) -> tuple[PyTree, Scalar]:
    """Inside `parallel`: averages `tree` over devices by `weight`, and returns their sum too."""
    total = jax.lax.psum(weight, _AXIS)
    return jax.lax.psum(jax.tree.map(lambda leaf: leaf * (weight / total), tree), _AXIS), total


def replicate(tree: PyTree) -> PyTree:
    """Puts a copy of a host's `tree` on each device."""
    count = jax.local_device_count()
    return _place(jax.tree.map(lambda leaf: np.broadcast_to(leaf, (count, *np.shape(leaf))), tree))


def unreplicate(tree: PyTree) -> PyTree:
    """Copies the first device's replica to the host."""
    return jax.tree.map(lambda leaf: np.array(leaf.addressable_data(0))[0], tree)


def shard(batch: Batch, batch_size: int) -> Batch:
    """Deals a batch to the devices, padded with weightless examples to a constant shape."""
    count, size = jax.local_device_count(), len(batch["weight"])
    padded_size = count * math.ceil(batch_size / count)
    if size < padded_size:
        places = np.arange(padded_size)
        batch = jax.tree.map(lambda leaf: leaf[places % size], batch)
        batch["weight"] = batch["weight"] * (places < size)
    return _place(jax.tree.map(lambda leaf: leaf.reshape(count, -1, *leaf.shape[1:]), batch))


def map_batches(
    function: Callable[..., PyTree],
    arguments: tuple[PyTree, ...],
    batches: Iterable[Batch],
    batch_size: int,
) -> Iterator[PyTree]:
    """Yields `function(*arguments, batch)` on the host for each batch, without the padding."""
    compiled, replicated = _parallel_once(function), replicate(arguments)
    for batch in batches:
        outputs = compiled(*replicated, shard(batch, batch_size))
        yield _unshard(outputs, len(batch["weight"]))


def concatenate(outputs: Iterable[PyTree]) -> PyTree:
    """Joins what `map_batches` yields."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *outputs)


_parallel_once = functools.lru_cache(maxsize=32)(parallel)


def _unshard(tree: PyTree, size: int) -> PyTree:
    return jax.tree.map(lambda leaf: np.asarray(leaf).reshape(-1, *leaf.shape[2:])[:size], tree)


def _place(tree: PyTree) -> PyTree:
    return jax.device_put(tree, _sharding())


@functools.cache
def _sharding() -> jax.NamedSharding:
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), (_AXIS,))
    return jax.NamedSharding(mesh, jax.P(_AXIS))
