"""The optax side of ARCL (equations 6-8)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PyTree

_CORRECT_CALL = """Pass both gradients to the update:

    updates, state = tx.update(grads, state, params, plain_grads=grads, masked_grads=masked)

With NNX: optimizer.update(model, grads, plain_grads=grads, masked_grads=masked).
Before there is a mask, pass masked_grads=None. TrainState.apply_gradients cannot pass them on."""
_MISSING: Any = object()


def scale_by_gradient_ratio(
    clip: int | float | Array = 10.0,
) -> optax.GradientTransformationExtraArgs:
    r"""Scales each update by the ratio of its masked gradient to its plain gradient.

    An adaptive optimiser would normalise a masked gradient back to full size. So it is given the
    plain gradient, and this transform, placed after it, scales its whole update:

    .. math:: \Delta W' = \mathrm{clip}(\nabla W' / \nabla W, -c, c) \odot \Delta W

    The ratio is elementwise, is computed in at least float32, and is 1 where it is 0/0.

    The update takes two keyword arguments. `plain_grads` is what the optimiser was given.
    `masked_grads` mirrors it, and a None leaf or subtree leaves that update as it is. Average both
    over devices first. For micro-batches use `accumulate_paired_gradients`, not `optax.MultiSteps`.

    Args:
        clip: The bound c on the ratio.

    Returns:
        A stateless transformation.

    Examples:
        >>> tx = optax.chain(optax.sgd(1.0), scale_by_gradient_ratio(clip=10.0))
        >>> grads = {"qkv": jnp.array([2.0, 4.0]), "head": jnp.array([3.0])}
        >>> masked = {"qkv": jnp.array([0.0, 1.0]), "head": None}
        >>> updates, _ = tx.update(grads, tx.init(grads), plain_grads=grads, masked_grads=masked)
        >>> updates["qkv"].tolist(), updates["head"].tolist()
        ([-0.0, -1.0], [-3.0])

    References:
        Lu et al., Attention Retention for Continual Learning with Vision Transformers, AAAI 2026.
    """
    if isinstance(clip, int | float) and not clip > 0:
        raise ValueError(f"clip must be above 0; got {clip}.")

    def update_fn(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        *,
        plain_grads: PyTree = _MISSING,
        masked_grads: PyTree = _MISSING,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        del params, extra_args
        _require(plain_grads=plain_grads, masked_grads=masked_grads)
        # Leaves are paired by path, because `optax.partition` hides parts of `updates` alone.
        plain, masked = _by_path(plain_grads), _by_path(masked_grads)
        _check_mirrors(masked, updates)

        def scale(path: jax.tree_util.KeyPath, update: Array) -> Array:
            if path not in masked:
                return update
            if path not in plain:
                raise ValueError(f"plain_grads lacks {jax.tree_util.keystr(path)}.")
            ratio = _ratio(masked[path], plain[path], clip)
            return (update.astype(ratio.dtype) * ratio).astype(update.dtype)

        return jax.tree.map_with_path(scale, updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update_fn)


class AccumulationState(NamedTuple):
    """The sums over the micro-batches since the last real update, in at least float32."""

    micro_batches: Int[Array, ""]
    update_sum: optax.Updates  # Not the plain gradient if, say, a clip comes first.
    plain_sum: optax.Updates
    masked_sum: optax.Updates
    inner_state: optax.OptState


def accumulate_paired_gradients(
    inner: optax.GradientTransformation, every: int
) -> optax.GradientTransformationExtraArgs:
    """Averages both gradients over `every` micro-batches, then runs `inner` once on the means.

    `optax.MultiSteps` averages the plain gradient alone and hands on the last micro-batch's extra
    arguments, so a ratio inside it is silently wrong. This takes the same call as
    `scale_by_gradient_ratio`, and returns zero updates on all but each last micro-batch.

    Args:
        inner: The optimiser, ending in `scale_by_gradient_ratio`.
        every: The number of equally large micro-batches in a batch.
    """
    if every < 1:
        raise ValueError(f"every must be 1 or more; got {every}.")
    inner = optax.with_extra_args_support(inner)

    def init_fn(params: optax.Params) -> AccumulationState:
        def zeros() -> optax.Updates:
            return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, _wide(leaf)), params)

        return AccumulationState(
            jnp.zeros((), jnp.int32), zeros(), zeros(), zeros(), inner.init(params)
        )

    def update_fn(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        *,
        plain_grads: PyTree = _MISSING,
        masked_grads: PyTree = _MISSING,
        **extra_args: Any,
    ) -> tuple[optax.Updates, AccumulationState]:
        _require(plain_grads=plain_grads, masked_grads=masked_grads)
        masked = _by_path(masked_grads)
        _check_mirrors(masked, updates)
        summed = state._replace(
            micro_batches=state.micro_batches + 1,
            update_sum=_add(state.update_sum, updates),
            plain_sum=_add(state.plain_sum, plain_grads),
            masked_sum=_add(state.masked_sum, masked_grads),
        )

        def apply() -> tuple[optax.Updates, AccumulationState]:
            plain_mean = optax.tree.scale(1 / every, summed.plain_sum)
            masked_mean = jax.tree.map_with_path(
                lambda path, total: total / every if path in masked else None, summed.masked_sum
            )
            result, inner_state = inner.update(
                optax.tree.cast_like(optax.tree.scale(1 / every, summed.update_sum), updates),
                state.inner_state,
                params,
                plain_grads=plain_mean,
                masked_grads=masked_mean,
                **extra_args,
            )
            fresh = optax.tree.zeros_like(summed)._replace(inner_state=inner_state)
            return optax.tree.cast_like((result, fresh), (updates, summed))

        return jax.lax.cond(
            summed.micro_batches == every, apply, lambda: (optax.tree.zeros_like(updates), summed)
        )

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _ratio(masked: Array, plain: Array, clip: int | float | Array) -> Array:
    if masked.shape != plain.shape:
        raise ValueError(
            f"A masked gradient is {masked.shape}, but its plain one is {plain.shape}."
        )
    masked, plain = (jnp.asarray(grad, _wide(plain)) for grad in (masked, plain))
    # x/0 is infinite, which the clip bounds. 0/0 is kept from ever becoming a NaN.
    both_zero = (masked == 0) & (plain == 0)
    return jnp.clip(jnp.where(both_zero, 1, masked) / jnp.where(both_zero, 1, plain), -clip, clip)


def _add(sums: optax.Updates, tree: PyTree) -> optax.Updates:
    leaves = _by_path(tree)
    return jax.tree.map_with_path(
        lambda path, total: total + jnp.asarray(leaves.get(path, 0), total.dtype), sums
    )


def _wide(leaf: Array) -> jnp.dtype:
    return jnp.dtype(jnp.float64 if leaf.dtype == jnp.float64 else jnp.float32)


def _by_path(tree: PyTree) -> dict[jax.tree_util.KeyPath, Array]:
    return dict(jax.tree.leaves_with_path(tree))


def _require(**arguments: PyTree) -> None:
    if missing := [name for name, value in arguments.items() if value is _MISSING]:
        raise TypeError(f"ARCL's update is missing {' and '.join(missing)}. {_CORRECT_CALL}")


def _check_mirrors(masked: dict[jax.tree_util.KeyPath, Array], updates: optax.Updates) -> None:
    """A masked gradient that matched no update would otherwise switch ARCL off in silence."""
    places = dict(
        jax.tree.leaves_with_path(updates, lambda node: isinstance(node, optax.MaskedNode))
    )
    for path in masked:
        hidden = (isinstance(places.get(path[:end]), optax.MaskedNode) for end in range(len(path)))
        if path not in places and not any(hidden):
            raise ValueError(
                f"masked_grads has {jax.tree_util.keystr(path) or 'an array'} where the updates "
                "have no such leaf. It must mirror them, with None for what is not masked."
            )
