"""Accumulation of both gradients, and an optimiser that has ARCL's parts in the right order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PyTree

from ._transform import (
    ALREADY_APPLIED,
    MISSING,
    Clip,
    at_least_float32,
    by_path,
    checked_pair,
    is_finite,
    scale_by_gradient_ratio,
)

Every = int | Array | Callable[[Array], Any]


def paired_optimizer(
    optimizer: optax.GradientTransformation,
    *,
    clip: Clip = 10.0,
    every: Every = 1,
    max_consecutive_errors: int | Array = 10,
) -> optax.GradientTransformationExtraArgs:
    """Makes any optimiser ARCL's. Its update takes `masked_grads`, which is None in the first task.

    It skips gradients that are not finite, averages micro-batches, runs `optimizer` on the plain
    gradient, and scales the result by the ratio.

    It must be the outermost transform, and cannot check that it is. Inside `optax.chain` or
    `optax.MultiSteps` it can be silently wrong. Put the chain in `optimizer`, and use `every`.

    Args:
        optimizer: Everything else, such as clipping, freezing, schedules and weight decay.
        clip: See `scale_by_gradient_ratio`.
        every: See `accumulate_paired_gradients`.
        max_consecutive_errors: A batch with a NaN or an infinity in either gradient changes
            nothing, and is counted in the state, which is `optax.apply_if_finite`'s. After this
            many in a row the NaN goes through, so that the run fails visibly. 0 skips none.

    Examples:
        >>> tx = paired_optimizer(optax.sgd(1.0))
        >>> grads, masked = jnp.array([2.0, 4.0]), jnp.array([0.0, 1.0])
        >>> tx.update(grads, tx.init(grads), masked_grads=masked)[0].tolist()
        [-0.0, -1.0]
    """
    base = optax.with_extra_args_support(optimizer)

    def init_base(params: optax.Params) -> optax.OptState:
        return _check_no_multi_steps(base.init(params))

    def update_base(*args: Any, **extra_args: Any) -> tuple[optax.Updates, optax.OptState]:
        return base.update(*args, **extra_args | {"masked_grads": ALREADY_APPLIED})

    inner = optax.chain(
        optax.GradientTransformationExtraArgs(init_base, update_base), scale_by_gradient_ratio(clip)
    )
    if not (isinstance(every, int) and every == 1):
        inner = accumulate_paired_gradients(inner, every)
    guarded = optax.apply_if_finite(inner, max_consecutive_errors)

    def update_fn(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        *,
        masked_grads: PyTree = MISSING,
        plain_grads: PyTree = MISSING,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        plain_grads = updates if plain_grads is MISSING else plain_grads
        checked_pair(updates, plain_grads, masked_grads)
        # `apply_if_finite` checks only the updates, so make them NaN if the masked gradient is bad.
        is_good = is_finite(masked_grads)
        updates, plain_grads = jax.tree.map(
            lambda leaf: jnp.where(is_good, leaf, jnp.nan), (updates, plain_grads)
        )
        return guarded.update(
            updates, state, params, plain_grads=plain_grads, masked_grads=masked_grads, **extra_args
        )

    return optax.GradientTransformationExtraArgs(guarded.init, update_fn)


def _check_no_multi_steps(state: optax.OptState) -> optax.OptState:
    """Returns an optimiser's state, or raises if any part of it belongs to `optax.MultiSteps`."""
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, optax.MultiStepsState))
    if any(isinstance(node, optax.MultiStepsState) for node in nodes):
        raise ValueError(
            "optax.MultiSteps averages only the plain gradient, so ARCL's ratio would be the last "
            "micro-batch's. Use arcl_jax.paired_optimizer(optimizer, every=...) instead."
        )
    return state


class AccumulationState(NamedTuple):
    """The sums over the micro-batches since the last real update, in at least float32."""

    micro_batches: Int[Array, ""]
    update_sum: optax.Updates  # It differs from `plain_sum` if a clip comes first.
    plain_sum: optax.Updates
    masked_sum: optax.Updates
    inner_state: optax.OptState


def accumulate_paired_gradients(
    inner: optax.GradientTransformation, every: Every
) -> optax.GradientTransformationExtraArgs:
    """Averages both gradients over `every` micro-batches, then runs `inner` once on the means.

    `optax.MultiSteps` averages the plain gradient alone and hands on the last micro-batch's extra
    arguments, so a ratio inside it would be wrong. This takes the same call as
    `scale_by_gradient_ratio`, and returns zero updates on all but each last micro-batch.

    Args:
        inner: The optimiser, ending in `scale_by_gradient_ratio`.
        every: The number of equally large micro-batches in a batch, or a schedule that gives it
            from the number of real updates so far.
    """
    if isinstance(every, int) and every < 1:
        raise ValueError(f"every must be 1 or more; got {every}.")
    if callable(every):  # This scale of 1 is added only for its state, which counts the updates.
        inner = optax.chain(inner, optax.scale_by_schedule(lambda _: 1))
    inner = optax.with_extra_args_support(inner)

    def init_fn(params: optax.Params) -> AccumulationState:
        def zeros() -> optax.Updates:
            return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, at_least_float32(leaf)), params)

        return AccumulationState(
            jnp.zeros((), jnp.int32), zeros(), zeros(), zeros(), inner.init(params)
        )

    def update_fn(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        *,
        plain_grads: PyTree = MISSING,
        masked_grads: PyTree = MISSING,
        **extra_args: Any,
    ) -> tuple[optax.Updates, AccumulationState]:
        plain_grads, masked_grads = checked_pair(updates, plain_grads, masked_grads)
        masked = by_path(masked_grads)
        summed = state._replace(
            micro_batches=state.micro_batches + 1,
            update_sum=_add(state.update_sum, updates),
            plain_sum=_add(state.plain_sum, plain_grads),
            masked_sum=_add(state.masked_sum, masked_grads),
        )

        def mean(total: Array) -> Array:
            return total / summed.micro_batches.astype(total.dtype)

        def apply() -> tuple[optax.Updates, AccumulationState]:
            result, inner_state = inner.update(
                optax.tree.cast_like(jax.tree.map(mean, summed.update_sum), updates),
                state.inner_state,
                params,
                plain_grads=jax.tree.map(mean, summed.plain_sum),
                masked_grads=jax.tree.map_with_path(
                    lambda path, total: mean(total) if path in masked else None, summed.masked_sum
                ),
                **extra_args,
            )
            fresh = optax.tree.zeros_like(summed)._replace(inner_state=inner_state)
            return optax.tree.cast_like((result, fresh), (updates, summed))

        wanted = every(state.inner_state[-1].count) if callable(every) else every
        return jax.lax.cond(
            summed.micro_batches >= wanted, apply, lambda: (optax.tree.zeros_like(updates), summed)
        )

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _add(sums: optax.Updates, tree: PyTree) -> optax.Updates:
    leaves = by_path(tree)
    return jax.tree.map_with_path(
        lambda path, total: total + jnp.asarray(leaves.get(path, 0), total.dtype), sums
    )
