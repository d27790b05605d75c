"""The compiled, data-parallel training step, for any loss and optimiser, and its loop."""

import fnmatch
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from clu import metrics
from flax import traverse_util
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from clvit import hardware
from clvit.data.streams import Batch
from clvit.training import devices
from clvit.training.phase import Differentiate, FlatParams, Gradients, Loss, Scalar, Terms

Metrics = dict[str, metrics.Average]


class Carry(NamedTuple):
    """What a step changes."""

    trained: FlatParams
    optimizer_state: optax.OptState


def split_params(params: PyTree, trains: tuple[str, ...]) -> tuple[FlatParams, FlatParams]:
    """Returns the parameters whose path matches a pattern in `trains`, and the others."""
    flat = traverse_util.flatten_dict(params, sep="/")
    matches = {pattern: fnmatch.filter(flat, pattern) for pattern in trains}
    if idle := [pattern for pattern, paths in matches.items() if not paths]:
        raise ValueError(f"No parameter matches {idle}. The paths are {list(flat)}.")
    trained = {path: flat[path] for paths in matches.values() for path in paths}
    return trained, {path: leaf for path, leaf in flat.items() if path not in trained}


def join_params(trained: FlatParams, frozen: FlatParams) -> PyTree:
    """Undoes `split_params`."""
    return traverse_util.unflatten_dict(trained | frozen, sep="/")


def fresh_carry(
    trained: FlatParams, optimizer: Callable[[Any], optax.GradientTransformation]
) -> Carry:
    """Returns the carry before a phase's first step."""
    return Carry(trained, _init(optimizer, trained))


@functools.partial(jax.jit, static_argnums=0)
def _init(
    optimizer: Callable[[Any], optax.GradientTransformation], trained: FlatParams
) -> optax.OptState:
    return optimizer(0.0).init(trained)


@functools.lru_cache(maxsize=16)
def compile_step(
    loss: Loss,
    differentiate: Differentiate,
    optimizer: Callable[[Scalar], optax.GradientTransformation],
    frozen_pass: Callable[[PyTree, PyTree, Batch], Batch] | None,
    micro_batches: int = 1,
) -> devices.Program:
    """Returns the step. It takes replicated arguments and a sharded batch, and donates `carry`."""

    def step(
        carry: Carry, frozen: FlatParams, context: PyTree, learning_rate: Scalar, batch: Batch
    ) -> tuple[Carry, Metrics]:
        count = devices.total(batch["weight"].sum())

        def part_of_mean(piece: Batch) -> Gradients:
            if frozen_pass is not None:
                params = join_params(carry.trained, frozen)
                piece = _passed(functools.partial(frozen_pass, params, context), piece)

            def piece_loss(trained: FlatParams, context: PyTree) -> tuple[Scalar, Terms]:
                return loss(join_params(trained, frozen), context, piece)

            own = differentiate(piece_loss, carry.trained, context)
            return _as_one(functools.partial(optax.tree.scale, piece["weight"].sum() / count), own)

        summed = _summed(part_of_mean, batch, micro_batches)
        value, terms, grads, extra_args = _as_one(devices.total, summed)
        updates, state = optimizer(learning_rate).update(
            grads, carry.optimizer_state, carry.trained, **extra_args
        )
        terms |= {"loss": value, "grad_norm": _norm(grads)}
        averages = {name: metrics.Average(term * count, count) for name, term in terms.items()}
        return Carry(optax.apply_updates(carry.trained, updates), state), averages

    return devices.Program(step, donate=(0,))


@functools.lru_cache(maxsize=16)
def compile_steps(program: devices.Program) -> devices.Program:
    """Returns a program that runs the step `program` many times in one call.

    It takes a block of learning rates and batches, and runs rows `span[0]` to `span[1]`. The span
    is an argument, so calls of any length share one compiled program and round the same way. The
    metrics have a row for each step of the block, with a count of 0 outside the span.
    """
    step = jax.jit(program.function)  # It is traced once, for its shapes and for the loop.

    def steps(
        carry: Carry,
        frozen: FlatParams,
        context: PyTree,
        learning_rates: Float[Array, " length"],
        batches: Batch,
        span: Int[Array, " 2"],
    ) -> tuple[Carry, Metrics]:
        def take(row: ArrayLike, carry: Carry) -> tuple[Carry, Metrics]:
            learning_rate, batch = jax.tree.map(lambda leaf: leaf[row], (learning_rates, batches))
            return step(carry, frozen, context, learning_rate, batch)

        def body(row: Array, loop: tuple[Carry, Array]) -> tuple[Carry, Array]:
            carry, averages = take(row, loop[0])
            return carry, loop[1].at[row].set(ravel_pytree(averages)[0])

        blank, unravel = ravel_pytree(optax.tree.zeros_like(jax.eval_shape(take, 0, carry)[1]))
        table = jnp.zeros(
            (len(learning_rates), len(blank))
        )  # One array, so one write records a step.
        carry, table = jax.lax.fori_loop(span[0], span[1], body, (carry, table))
        return carry, jax.vmap(unravel)(table)

    return devices.Program(steps, donate=(0,))


def _passed(frozen_pass: Callable[[Batch], Batch], batch: Batch) -> Batch:
    """Adds the pass's results to a batch, and to each replay batch inside it."""
    inner = {name: one | frozen_pass(one) for name, one in batch.items() if isinstance(one, dict)}
    return batch | inner | frozen_pass(batch)


def _as_one(elementwise: Callable[[PyTree], PyTree], own: Gradients) -> Gradients:
    """Applies `elementwise`. An accelerator flattens first, to launch one kernel and not many."""
    if hardware.platform() == "cpu":
        return elementwise(own)
    flat, unravel = ravel_pytree(own)
    return unravel(elementwise(flat))


def _norm(grads: FlatParams) -> Scalar:
    """Returns the global norm. Flattening first saves kernels on an accelerator, but not a CPU."""
    return optax.tree.norm(grads if hardware.platform() == "cpu" else ravel_pytree(grads)[0])


def _summed(function: Callable[[Batch], Gradients], batch: Batch, pieces: int) -> Gradients:
    """Sums `function` over micro-batches, one at a time to bound the memory."""
    if pieces == 1:
        return function(batch)
    stacked = jax.tree.map(lambda leaf: leaf.reshape(pieces, -1, *leaf.shape[1:]), batch)
    shapes = jax.eval_shape(function, jax.tree.map(lambda leaf: leaf[0], stacked))
    total, _ = jax.lax.scan(
        lambda total, piece: (optax.tree.add(total, function(piece)), None),
        optax.tree.zeros_like(shapes),
        stacked,
    )
    return total
