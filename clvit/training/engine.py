"""Runs one phase: makes its batches, takes its steps, and exposes its metrics and state."""

import dataclasses
import functools
import math
import sys
import time
from collections.abc import Generator

import jax
import numpy as np
from clu import metrics
from flax import traverse_util
from jaxtyping import Array, PyTree

from clvit.data import streams, workers
from clvit.data.augment.transforms import Transform
from clvit.data.streams import Batch, seed_for
from clvit.errors import UserError
from clvit.storage import migrations
from clvit.training import devices, feeds, flops
from clvit.training.device_feeds import DeviceFeed, Resident, Uploads
from clvit.training.phase import FlatParams, Phase, State
from clvit.training.step import (
    Carry,
    Metrics,
    compile_step,
    compile_steps,
    fresh_carry,
    join_params,
    split_params,
)

_Call = tuple[devices.Program, tuple[PyTree, ...]]

CALL_SECONDS = 0.5  # The target length of a multi-step call, and so the delay of a signal.


@dataclasses.dataclass
class Engine:
    """Starts phases, and keeps a frozen pass's results for as long as phases share them."""

    seed: int
    transform: Transform
    workers: int
    token_cache_mb: float
    micro_batches: int = 1
    counts_flops: bool = False
    uploads: Uploads = dataclasses.field(default_factory=lambda: Uploads(math.inf))
    _tables: dict[tuple[int, str], Batch | None] = dataclasses.field(default_factory=dict)

    def start(
        self, phase: Phase, task: int, state: State, step: int = 0, saved: PyTree = None
    ) -> "Training":
        """Starts `phase`, or resumes it at `step` from `saved`, a result of `Training.save`."""
        context = phase.context(state)
        trained, frozen = split_params(state["params"], phase.trains)
        _require_room(phase, trained, frozen, context)
        carry = fresh_carry(trained, phase.optimizer)
        if saved is not None:
            carry = _restored(carry, saved, phase.name)
        feed = self._feed(phase, task, state, context)
        processes = self.workers if feed.table is None else 0
        in_step = phase.frozen_pass.apply if phase.frozen_pass and feed.table is None else None
        take_step = compile_step(
            phase.loss, phase.differentiate, phase.optimizer, in_step, self.micro_batches
        )
        resident = self.uploads.resident(feed) if isinstance(feed, DeviceFeed) else None
        carry = devices.replicate(carry)
        return Training(phase, take_step, feed, resident, processes, step, carry, frozen, context)

    def _feed(self, phase: Phase, task: int, state: State, context: PyTree) -> feeds.Feed:
        pool, shared = phase.pool(state), phase.frozen_pass
        batch_size, seed = phase.sampling.batch_size, seed_for(self.seed, task, phase.name)
        share = devices.share_of(batch_size, self.micro_batches)
        kind = DeviceFeed if self.transform.on_device else feeds.Feed
        feed = kind(pool, phase.sampling, share, self.transform, seed)
        if shared is None or not shared.views:
            self._tables.clear()
            return feed
        seeds = streams.example_seeds(
            seed_for(self.seed, task, shared.name, "views"), shared.views * len(pool.examples)
        )
        feed = dataclasses.replace(feed, view_seeds=seeds.reshape(shared.views, -1))
        if phase.sampling.mixup:  # The tokens of a mixed image cannot be made from cached tokens.
            return feed
        if shared.table:
            return dataclasses.replace(feed, table=shared.table(state["params"], pool.examples))
        if (key := (task, shared.name)) not in self._tables:
            self._tables.clear()
            piece = devices.share_of(math.ceil(batch_size / self.micro_batches))
            self._tables[key] = feeds.tabulate(
                feed, shared, (state["params"], context), piece, self.token_cache_mb
            )
        return dataclasses.replace(feed, table=self._tables[key])


@dataclasses.dataclass
class Training:
    """A phase in progress. The host prepares each call while the devices run the previous one.

    A call takes one step on a batch from `feed`, or many steps if the pool is `resident`.
    """

    phase: Phase
    take_step: devices.Program
    feed: feeds.Feed
    resident: Resident | None
    workers: int
    step: int
    carry: Carry
    frozen: FlatParams
    context: PyTree
    _unread: list[Metrics] = dataclasses.field(default_factory=list)

    def steps(
        self, interval: int = 0, call_seconds: float = CALL_SECONDS
    ) -> Generator[int, None, None]:
        """Takes the remaining steps, and yields the number done after each call.

        A call ends at each multiple of `interval`, and lasts about `call_seconds` at most.
        """
        length = self.phase.sampling.steps
        if self.resident:
            yield from self._in_blocks(self.resident, interval or length, call_seconds)
            return
        for batch in workers.batches(self.feed, range(self.step, length), self.workers):
            self.take(batch)
            yield self.step

    def take(self, batch: Batch) -> None:
        """Starts the next step, on a batch from `feed`."""
        self._call(self.take_step, self.arguments(batch), 1)

    def wait(self) -> None:
        """Blocks until all steps that have been started are done."""
        jax.block_until_ready(self._unread[-1:])

    def arguments(self, batch: Batch) -> tuple[PyTree, ...]:
        """Returns what `take_step` takes next, on the devices."""
        learning_rate = devices.replicate(np.float32(self.learning_rate(self.step)))
        return self.carry, *self._constants, learning_rate, self.feed.on_devices(batch)

    def next_call(self) -> _Call:
        """Returns the program that `steps` would call next, and its arguments."""
        if self.resident:
            return self._in_block(self._block(self.resident), 1)
        return self.take_step, self.arguments(self.feed(self.step))

    def learning_rate(self, step: int) -> float:
        """Returns the learning rate of a step, counted from 0."""
        return self.phase.schedule(step / self.phase.sampling.steps_per_epoch)

    def flops(self, earlier_tasks: int) -> float:
        """Returns the floating-point operations of the products in all the phase's steps.

        A loop of dynamic length is assumed to run once for each earlier task.
        """
        arguments = self.arguments(self.feed(0))
        a_step = flops.count(self.take_step.mapped, *arguments, turns=earlier_tasks)
        return float(a_step * self.phase.sampling.steps)

    def read_metrics(self) -> dict[str, float]:
        """Returns each term's mean since the last call, and stops the run if one is not finite."""
        means = self.unchecked_metrics()
        if not all(map(math.isfinite, means.values())):
            raise self._diverged()
        return means

    def unchecked_metrics(self) -> dict[str, float]:
        """Returns each term's mean since the last call, even if it is not finite."""
        unread, self._unread = devices.unreplicate(self._unread), []
        # Unlike a pairwise sum, a running sum does not depend on how steps were split into calls.
        sums: dict[str, metrics.Average] = jax.tree.map(
            lambda *calls: np.hstack(calls).cumsum()[-1], *unread
        )
        return {name: float(average.compute()) for name, average in sums.items()}

    def save(self) -> PyTree:
        """Returns the trained parameters and the optimiser's state, each leaf under its path."""
        return traverse_util.unflatten_dict(_by_path(self._on_host(self.carry)), sep="/")

    def params(self) -> PyTree:
        """Returns all parameters as they stand."""
        return join_params(self._on_host(self.carry.trained), self.frozen)

    def _in_blocks(
        self, resident: Resident, interval: int, call_seconds: float
    ) -> Generator[int, None, None]:
        call_length, length = _CallLength(call_seconds), self.phase.sampling.steps
        while self.step < length:
            block = self._block(resident)
            end = min((self.step // resident.length + 1) * resident.length, length)
            while self.step < end:
                count = min(
                    call_length.steps(self.step), end - self.step, interval - self.step % interval
                )
                self._call(*self._in_block(block, count), count)
                yield self.step

    def _block(self, resident: Resident) -> tuple[Array, Batch]:
        """Returns the learning rates and the batches of the block that holds the next step."""
        first = self.step - self.step % resident.length
        last = self.phase.sampling.steps - 1  # A schedule need not be defined beyond its end.
        learning_rates = [
            self.learning_rate(min(first + row, last)) for row in range(resident.length)
        ]
        return devices.replicate(np.array(learning_rates, np.float32)), resident.block(first)

    def _in_block(self, block: tuple[Array, Batch], count: int) -> _Call:
        row = self.step % block[0].shape[1]
        span = devices.replicate(np.array([row, row + count], np.int32))
        return compile_steps(self.take_step), (self.carry, *self._constants, *block, span)

    def _call(self, program: devices.Program, arguments: tuple[PyTree, ...], count: int) -> None:
        self.carry, averages = program(*arguments)
        # One call in flight keeps the devices busy. With more, the host could not time them.
        self.wait()
        self._unread.append(averages)
        self.step += count

    @functools.cached_property
    def _constants(self) -> tuple[FlatParams, PyTree]:
        return devices.replicate((self.frozen, self.context))

    def _on_host(self, tree: PyTree) -> PyTree:
        tree = devices.unreplicate(tree)
        # A finite loss and gradient can still end in an update that overflows.
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
            raise self._diverged()
        return tree

    def _diverged(self) -> UserError:
        return UserError(
            f"Training gave NaN or infinity by step {self.step} of phase {self.phase.name!r}. "
            "No checkpoint was replaced.\nLower that phase's learning rate; a run then "
            "needs a new workdir."
        )


@dataclasses.dataclass
class _CallLength:
    """Chooses the number of steps in each call, from how long the earlier ones took."""

    call_seconds: float
    _calls: int = 0
    _start: tuple[float, int] = (0, 0)

    def steps(self, step: int) -> int:
        if math.isinf(self.call_seconds):
            return sys.maxsize
        self._calls += 1
        if self._calls <= 2:  # The first call compiles, so the clock starts after it.
            self._start = time.monotonic(), step
            return 1
        seconds, done = time.monotonic() - self._start[0], step - self._start[1]
        count = max(1, int(done * min(1, self.call_seconds / seconds)))  # It at most doubles.
        return int(devices.from_all_hosts(np.array([count])).min())


def _require_room(phase: Phase, trained: FlatParams, frozen: FlatParams, context: PyTree) -> None:
    carry = jax.eval_shape(lambda trained: fresh_carry(trained, phase.optimizer), trained)
    state = jax.tree.leaves(carry.optimizer_state)
    devices.require_room(
        {
            "the weights": devices.nbytes((trained, frozen)),
            "their gradients": devices.nbytes(trained),
            "the optimiser": sum(leaf.size * leaf.dtype.itemsize for leaf in state),
            "the teachers": devices.nbytes(context),
        }
    )


def _by_path(carry: Carry) -> dict[str, np.ndarray]:
    """Names each leaf, as in "optimizer_state/0/0/mu/head/linear/kernel"."""
    leaves = jax.tree.leaves_with_path(carry)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _restored(fresh: Carry, saved: PyTree, phase: str) -> Carry:
    """Fills `fresh` from what `Training.save` gave, and refuses a save that does not fit it."""
    wanted = _by_path(fresh)
    found = migrations.training_leaves(traverse_util.flatten_dict(saved, sep="/"), wanted)
    for path in (*wanted, *found):
        if path not in found or path not in wanted or found[path].shape != np.shape(wanted[path]):
            raise UserError(
                f"The save was made inside phase {phase!r} with other parameters or another "
                f"optimiser: {path} differs.\nGo on with the code that began the run, or choose "
                "a new --workdir."
            )
    return jax.tree.unflatten(jax.tree.structure(fresh), [found[path] for path in wanted])
