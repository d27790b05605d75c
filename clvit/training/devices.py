"""Data parallelism. This is the only module that knows how many devices and hosts there are."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from clvit import hardware
from clvit.data.streams import Batch, Share
from clvit.errors import UserError

_AXIS = "devices"
_BATCHES_IN_FLIGHT = 3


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


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A function that runs on all devices. Its arguments come from `replicate` and `shard`."""

    function: Callable[..., Any]
    donate: tuple[int, ...] = ()

    def __call__(self, *arguments: PyTree) -> Any:
        return _interceptors[-1](self, arguments) if _interceptors else self.mapped(*arguments)

    @property
    def name(self) -> str:
        """The function's name, or its class's, in plain words."""
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return name.strip("_").replace("_", " ").lower()

    @functools.cached_property
    def mapped(self) -> Any:
        """The `jax.pmap` for this process's devices."""
        return self.mapped_over(None)

    def mapped_over(self, devices: Sequence[jax.Device] | None) -> Any:
        """Returns a `jax.pmap` for other devices, which may exist only as a description."""
        return jax.pmap(self.function, _AXIS, donate_argnums=self.donate, devices=devices)


Interceptor = Callable[[Program, tuple[PyTree, ...]], Any]
_interceptors: list[Interceptor] = []


@functools.lru_cache(maxsize=32)
def parallel(function: Callable[..., Any]) -> Program:
    """Returns the program of `function`. Equal functions share one, which is compiled once."""
    return Program(function)


@contextlib.contextmanager
def intercepted(interceptor: Interceptor) -> Iterator[None]:
    """Calls `interceptor` in place of every `Program` inside the block."""
    _interceptors.append(interceptor)
    try:
        yield
    finally:
        _interceptors.pop()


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
    """Splits this host's part of a batch among its devices."""
    count = jax.local_device_count()
    return _place(jax.tree.map(lambda leaf: leaf.reshape(count, -1, *leaf.shape[1:]), batch))


def nbytes(tree: PyTree) -> int:
    """Returns the size of a tree's arrays."""
    return sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(tree))


def memory_bytes() -> int:
    """Returns how much memory a device may use. The devices of a CPU share the host's."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // jax.local_device_count()


def map_batches(
    function: Callable[..., PyTree], arguments: tuple[PyTree, ...], batches: Iterable[Batch]
) -> Iterator[PyTree]:
    """Yields `function(*arguments, batch)` for each sharded batch, without its padding."""
    require_room({"the weights": nbytes(arguments)})
    return map_replicated(function, replicate(arguments), batches)


def map_replicated(
    function: Callable[..., PyTree], replicated: tuple[PyTree, ...], batches: Iterable[Batch]
) -> Iterator[PyTree]:
    """Like `map_batches`, for arguments that are already replicated on the devices."""
    # An accelerator computes while the host reads earlier results. A CPU has no cores to spare.
    ahead = 0 if hardware.platform() == "cpu" else _BATCHES_IN_FLIGHT
    program, in_flight = parallel(function), collections.deque[tuple[PyTree, jax.Array]]()
    for batch in batches:
        in_flight.append((program(*replicated, batch), batch["weight"]))
        if len(in_flight) > ahead:
            yield _unshard(*in_flight.popleft())
    yield from itertools.starmap(_unshard, in_flight)


def concatenate(outputs: Iterable[PyTree]) -> PyTree:
    """Joins what `map_batches` yields."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *outputs)


@contextlib.contextmanager
def computing(precision: str, micro_batches: int) -> Iterator[None]:
    """Sets the matmul precision, and turns an out-of-memory error into advice for the user."""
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


def require_room(parts: Mapping[str, int]) -> None:
    """Raises if arrays of these sizes, in bytes by name, exceed a device's memory."""
    if sum(parts.values()) > (limit := memory_bytes()):
        sizes = ", ".join(f"{size / 1e9:.1f} GB for {name}" for name, size in parts.items() if size)
        raise UserError(
            f"A device has {limit / 1e9:.1f} GB, and needs {sizes}.\nSmaller batches will not "
            "help. Choose a smaller model, train fewer of its parameters, or use a larger device."
        )


def _unshard(tree: PyTree, weight: jax.Array) -> PyTree:
    def joined(leaf: jax.Array) -> np.ndarray:
        return np.asarray(leaf).reshape(-1, *leaf.shape[2:])

    rows, weights = from_all_hosts(jax.tree.map(joined, (tree, weight)))
    return jax.tree.map(lambda leaf: leaf[: np.count_nonzero(weights)], rows)


def _place(tree: PyTree) -> PyTree:
    return jax.device_put(tree, _sharding())


def sharding_over(devices: Sequence[jax.Device]) -> jax.NamedSharding:
    """Returns how a program's arguments lie on those devices: a row of the first axis on each."""
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), (_AXIS,)), jax.P(_AXIS))


@functools.cache
def _sharding() -> jax.NamedSharding:
    return sharding_over(jax.local_devices())
