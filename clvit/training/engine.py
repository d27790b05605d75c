"""Runs a phase: feeds it, steps it, logs it, and offers its progress for saving."""

import dataclasses
import functools
import math
from collections.abc import Callable, Generator

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from clvit.data import streams, workers
from clvit.data.streams import Batch, seed_for
from clvit.data.transforms import Transform
from clvit.errors import UserError
from clvit.training import devices, feeds, flops, resizing
from clvit.training.phase import FlatParams, Phase, State
from clvit.training.step import (
    Carry,
    Metrics,
    compile_step,
    fresh_carry,
    join_params,
    split_params,
)


@dataclasses.dataclass
class Engine:
    """Starts phases, and keeps a frozen pass's results for as long as phases share them."""

    seed: int
    transform: Transform
    workers: int
    token_cache_mb: float
    micro_batches: int = 1
    counts_flops: bool = False
    _tables: dict[tuple[int, str], Batch | None] = dataclasses.field(default_factory=dict)

    def start(
        self, phase: Phase, task: int, state: State, step: int = 0, saved: PyTree = None
    ) -> "Training":
        """Readies `phase` at its beginning, or at a `step` where `Training.save` gave `saved`."""
        context = phase.context(state)
        trained, frozen = split_params(state["params"], phase.trains)
        carry = fresh_carry(trained, phase.optimizer)
        if saved is not None:
            carry = _restored(carry, saved, phase.name)
        feed = self._feed(phase, task, state, context)
        processes = self.workers if feed.table is None else 0
        in_step = phase.frozen_pass.apply if phase.frozen_pass and feed.table is None else None
        take_step = compile_step(
            phase.loss, phase.differentiate, phase.optimizer, in_step, self.micro_batches
        )
        return Training(
            phase, take_step, feed, processes, step, devices.replicate(carry), frozen, context
        )

    def _feed(self, phase: Phase, task: int, state: State, context: PyTree) -> feeds.Feed:
        pool, shared = phase.pool(state), phase.frozen_pass
        batch_size, seed = phase.sampling.batch_size, seed_for(self.seed, task, phase.name)
        share = devices.share_of(batch_size, self.micro_batches)
        feed = feeds.Feed(pool, phase.sampling, share, self.transform, seed)
        if shared is None or not shared.views:
            self._tables.clear()
            return feed
        seeds = streams.example_seeds(
            seed_for(self.seed, task, shared.name, "views"), shared.views * len(pool.examples)
        )
        feed = dataclasses.replace(feed, view_seeds=seeds.reshape(shared.views, -1))
        if phase.sampling.mixup:  # A blend's tokens are not a blend of tokens.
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
    """A phase under way. Its steps run one ahead of the host; the other methods wait."""

    phase: Phase
    take_step: Callable[..., tuple[Carry, Metrics]]
    feed: feeds.Feed
    workers: int
    step: int
    carry: Carry
    frozen: FlatParams
    context: PyTree
    _unread: list[Metrics] = dataclasses.field(default_factory=list)

    def steps(self) -> Generator[int, None, None]:
        """Takes the remaining steps, and yields the number done after each."""
        remaining = range(self.step, self.phase.sampling.steps)
        for batch in workers.batches(self.feed, remaining, self.workers):
            self.take(batch)
            yield self.step

    def take(self, batch: Batch) -> Metrics:
        """Starts the next step, on a batch from `feed`."""
        self.carry, metrics = self.take_step(*self.arguments(batch))
        # One step in flight keeps the devices busy. More would hide their pace from the clock.
        self.wait()
        self._unread.append(metrics)
        self.step += 1
        return metrics

    def wait(self) -> None:
        """Returns when the steps that `take` has counted are done."""
        jax.block_until_ready(self._unread[-1:])

    def arguments(self, batch: Batch) -> tuple[PyTree, ...]:
        """Returns what `take_step` takes next, on the devices."""
        rate = np.float32(self.phase.schedule(self.step / self.phase.sampling.steps_per_epoch))
        batch = resizing.at_full_size(devices.shard(batch), self.feed.transform.size)
        return self.carry, *self._constants, devices.replicate(rate), batch

    def flops(self, earlier_tasks: int) -> float:
        """Returns the floating-point operations of the products in all the phase's steps.

        A loop of open length is taken to go over the earlier tasks.
        """
        a_step = flops.count(self.take_step, *self.arguments(self.feed(0)), turns=earlier_tasks)
        return float(a_step * self.phase.sampling.steps)

    def read_metrics(self) -> dict[str, float]:
        """Returns each term's mean since the last call, and stops the run if one is not finite."""
        unread, self._unread = devices.unreplicate(self._unread), []
        means = {}
        for name in unread[0]:
            merged = functools.reduce(lambda a, b: a.merge(b), (step[name] for step in unread))
            means[name] = float(merged.compute())
        if not all(map(math.isfinite, means.values())):
            raise self._diverged()
        return means

    def save(self) -> PyTree:
        """Returns the trained parameters and the optimiser's state, each leaf under its path."""
        return traverse_util.unflatten_dict(_by_path(self._on_host(self.carry)), sep="/")

    def params(self) -> PyTree:
        """Returns all parameters as they stand."""
        return join_params(self._on_host(self.carry.trained), self.frozen)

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
            f"Training stopped being finite by step {self.step} of phase {self.phase.name!r}. "
            "No checkpoint was replaced.\nLower that phase's learning rate; a run then "
            "needs a new workdir."
        )


def _by_path(carry: Carry) -> dict[str, np.ndarray]:
    """Names each leaf, as in "optimizer_state/0/0/mu/head/linear/kernel"."""
    leaves = jax.tree.leaves_with_path(carry)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _restored(fresh: Carry, saved: PyTree, phase: str) -> Carry:
    """Fills `fresh` from what `Training.save` gave, and refuses a save that does not fit it."""
    wanted, found = _by_path(fresh), traverse_util.flatten_dict(saved, sep="/")
    if found.keys() == {str(index) for index in range(len(wanted))}:  # Format 1 numbers them.
        found = {path: found[str(index)] for index, path in enumerate(wanted)}
    for path in (*wanted, *found):
        if path not in found or path not in wanted or found[path].shape != np.shape(wanted[path]):
            raise UserError(
                f"The save was made inside phase {phase!r} with other parameters or another "
                f"optimiser: {path} differs.\nGo on with the code that began the run, or choose "
                "a new --workdir."
            )
    return jax.tree.unflatten(jax.tree.structure(fresh), [found[path] for path in wanted])
