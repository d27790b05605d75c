"""Data parallelism. This is the only module that knows how many devices and hosts there are."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from clvit.data.streams import Batch, Share
from clvit.errors import UserError

_AXIS = "devices"


def describe() -> str:
    """Names the devices, as in "8 x NVIDIA H100 on 2 hosts"."""
    hosts = f" on {jax.process_count()} hosts" if has_other_hosts() else ""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}{hosts}"


def has_other_hosts() -> bool:
    """Whether several processes train this run."""
    return jax.process_count() > 1


def is_first_host() -> bool:
    """Whether this process is the one that writes."""
    return jax.process_index() == 0


def from_all_hosts(tree: PyTree) -> PyTree:
    """Joins every host's arrays along their first axis. All hosts must call it together."""
    return multihost_utils.process_allgather(tree, tiled=True) if has_other_hosts() else tree


def share_of(batch_size: int, micro_batches: int = 1) -> Share:
    """Returns this host's part of a batch that all devices take in `micro_batches` equal pieces."""
    pieces = jax.device_count() * micro_batches
    size = pieces * math.ceil(batch_size / pieces) // jax.process_count()
    return Share(batch_size, range(jax.process_index() * size, (jax.process_index() + 1) * size))


def parallel(function: Callable[..., Any], donate: tuple[int, ...] = ()) -> Callable[..., Any]:
    """Compiles `function` to run on all devices. Arguments come from `replicate` and `shard`."""
    return jax.pmap(function, axis_name=_AXIS, donate_argnums=donate)


def total(tree: PyTree) -> PyTree:
    """Inside `parallel`: sums `tree` over the devices."""
    return jax.lax.psum(tree, _AXIS)


def replicate(tree: PyTree) -> PyTree:
    """Puts a copy of a host's `tree` on each of its devices."""
    count = jax.local_device_count()
    return _place(jax.tree.map(lambda leaf: np.broadcast_to(leaf, (count, *np.shape(leaf))), tree))


def unreplicate(tree: PyTree) -> PyTree:
    """Copies the first device's replica to the host."""
    return jax.tree.map(lambda leaf: np.array(leaf.addressable_data(0))[0], tree)


def shard(batch: Batch) -> Batch:
    """Deals this host's share of a batch to its devices."""
    count = jax.local_device_count()
    return _place(jax.tree.map(lambda leaf: leaf.reshape(count, -1, *leaf.shape[1:]), batch))


def map_batches(
    function: Callable[..., PyTree], arguments: tuple[PyTree, ...], batches: Iterable[Batch]
) -> Iterator[PyTree]:
    """Yields `function(*arguments, batch)` for each whole batch, without its padding."""
    return map_replicated(function, replicate(arguments), batches)


def map_replicated(
    function: Callable[..., PyTree], replicated: tuple[PyTree, ...], batches: Iterable[Batch]
) -> Iterator[PyTree]:
    """Does the same with arguments that are on the devices already."""
    compiled = _parallel_once(function)
    for batch in batches:
        yield _unshard(compiled(*replicated, shard(batch)), batch["weight"])


def concatenate(outputs: Iterable[PyTree]) -> PyTree:
    """Joins what `map_batches` yields."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *outputs)


@contextlib.contextmanager
def computing(precision: str, micro_batches: int) -> Iterator[None]:
    """Holds products to `precision`, and says what to do when a device runs out of memory."""
    try:
        # An accelerator rounds the inputs of a float32 product unless it is told not to.
        with jax.default_matmul_precision("highest" if precision == "float32" else None):
            yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise UserError(
            f"The device ran out of memory. Add --config.micro_batches={2 * micro_batches}: each "
            "batch is then taken in pieces, with the same result up to rounding."
        ) from error


_parallel_once = functools.lru_cache(maxsize=32)(parallel)


def _unshard(tree: PyTree, weight: np.ndarray) -> PyTree:
    rows = jax.tree.map(lambda leaf: np.asarray(leaf).reshape(-1, *leaf.shape[2:]), tree)
    rows, weight = from_all_hosts((rows, weight))
    return jax.tree.map(lambda leaf: leaf[: np.count_nonzero(weight)], rows)


def _place(tree: PyTree) -> PyTree:
    return jax.device_put(tree, _sharding())


@functools.cache
def _sharding() -> jax.NamedSharding:
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), (_AXIS,))
    return jax.NamedSharding(mesh, jax.P(_AXIS))
