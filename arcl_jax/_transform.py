"""The optax side of ARCL (equations 6-8)."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

_CORRECT_CALL = """Pass both gradients to the update:

    updates, state = tx.update(grads, state, params, plain_grads=grads, masked_grads=masked)

With NNX: optimizer.update(model, grads, plain_grads=grads, masked_grads=masked).
paired_optimizer needs only masked_grads. Before there is a mask, pass masked_grads=None.
TrainState.apply_gradients cannot pass them on, so call state.tx.update yourself."""
MISSING: Any = object()
ALREADY_APPLIED = (
    object()
)  # Passed as `masked_grads` when an outer transform already applies the ratio.
Clip = int | float | Array | None


def scale_by_gradient_ratio(
    clip: Clip = 10.0, *, skip_nonfinite: bool = True
) -> optax.GradientTransformationExtraArgs:
    r"""Scales each update by the ratio of its masked gradient to its plain gradient.

    An adaptive optimiser would normalise a masked gradient back to full size. So it is given the
    plain gradient, and this transform, placed after it, scales its whole update:

    .. math:: \Delta W' = \mathrm{clip}(\nabla W' / \nabla W, -c, c) \odot \Delta W

    The ratio is elementwise, is computed in at least float32, and is 1 where it is 0/0.

    The update takes two keyword arguments. `plain_grads` is what the optimiser was given.
    `masked_grads` mirrors it, and a None leaf or subtree leaves that update as it is. Average both
    over devices first.

    Prefer `paired_optimizer`, which puts this transform in the right place. It raises if it is
    first in a chain, but cannot see what else surrounds it. It is silently wrong anywhere before
    the optimiser, and inside or after `optax.MultiSteps`.

    Args:
        clip: The bound c on the ratio. With None there is none, and the ratio is 0 where it is x/0.
        skip_nonfinite: Whether a step whose masked gradient alone is not finite gets zero updates.
            Turn it off in a loop that should stop at a NaN.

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
        plain_grads: PyTree = MISSING,
        masked_grads: PyTree = MISSING,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        del params, extra_args
        plain, masked = map(by_path, checked_pair(updates, plain_grads, masked_grads))
        _check_follows_optimizer(updates, plain_grads)
        # Skip a step only if the masked gradient alone is not finite. Other NaNs stay visible.
        is_applied = is_finite(masked_grads) | ~is_finite(plain_grads)

        def unless_skipped(value: Array) -> Array:
            return jnp.where(is_applied, value, 0) if skip_nonfinite else value

        def scale(path: jax.tree_util.KeyPath, update: Array) -> Array:
            update = unless_skipped(update)
            if path not in masked:
                return update
            if path not in plain:
                raise ValueError(f"plain_grads lacks {jax.tree_util.keystr(path)}.")
            ratio = unless_skipped(_ratio(masked[path], plain[path], clip))
            return (update.astype(ratio.dtype) * ratio).astype(update.dtype)

        return jax.tree.map_with_path(scale, updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update_fn)


def checked_pair(
    updates: optax.Updates, plain_grads: PyTree, masked_grads: PyTree
) -> tuple[PyTree, PyTree]:
    """Returns an update's two gradients, laid out as `updates` is."""
    arguments = {"plain_grads": plain_grads, "masked_grads": masked_grads}
    if missing := [name for name, value in arguments.items() if value is MISSING]:
        raise TypeError(f"ARCL's update is missing {' and '.join(missing)}. {_CORRECT_CALL}")
    if masked_grads is ALREADY_APPLIED:
        raise ValueError("paired_optimizer already has the ratio. Give it an ordinary optimiser.")
    if _is_flattened(updates, plain_grads):
        masked = by_path(masked_grads)
        _check_mirrors(masked, plain_grads)
        whole = jax.tree.map_with_path(lambda path, grad: masked.get(path, grad), plain_grads)
        return ravel_pytree(plain_grads)[0], ravel_pytree(whole)[0]
    _check_mirrors(by_path(masked_grads), updates)
    return plain_grads, masked_grads


def is_finite(tree: PyTree) -> Array:
    """Returns whether no leaf holds a NaN or an infinity."""
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()


def at_least_float32(leaf: Array) -> jnp.dtype:
    """Returns float32, or float64 for a leaf that has it."""
    return jnp.dtype(jnp.float64 if leaf.dtype == jnp.float64 else jnp.float32)


def by_path(tree: PyTree) -> dict[jax.tree_util.KeyPath, Array]:
    """Leaves are paired by path, because `optax.partition` hides parts of the updates alone."""
    return dict(jax.tree.leaves_with_path(tree))


def _ratio(masked: Array, plain: Array, clip: Clip) -> Array:
    if masked.shape != plain.shape:
        raise ValueError(
            f"A masked gradient is {masked.shape}, but its plain one is {plain.shape}."
        )
    masked, plain = (jnp.asarray(grad, at_least_float32(plain)) for grad in (masked, plain))
    # x/0 is infinite, which the clip bounds. 0/0 is kept from ever becoming a NaN.
    both_zero = (masked == 0) & (plain == 0)
    ratio = jnp.where(both_zero, 1, masked) / jnp.where(both_zero, 1, plain)
    return jnp.where(jnp.isinf(ratio), 0, ratio) if clip is None else jnp.clip(ratio, -clip, clip)


def _is_flattened(updates: optax.Updates, plain_grads: PyTree) -> bool:
    """`optax.flatten` joins the updates into one vector, and leaves other arguments as they are."""
    return (
        isinstance(updates, jax.Array)
        and getattr(plain_grads, "shape", None) != updates.shape
        and updates.shape == (optax.tree.size(plain_grads),)
    )


def _check_follows_optimizer(updates: optax.Updates, plain_grads: PyTree) -> None:
    """Raises if the updates are still the gradient's own arrays, so no optimiser has run."""
    plain, leaves = by_path(plain_grads), by_path(updates)
    if leaves and all(leaf is plain.get(path) for path, leaf in leaves.items()):
        raise ValueError(
            "scale_by_gradient_ratio was given the raw gradient, so it stands before the "
            "optimiser, whose moments would undo the mask. Use "
            "arcl_jax.paired_optimizer(optimizer), which has the right order."
        )


def _check_mirrors(masked: dict[jax.tree_util.KeyPath, Array], updates: optax.Updates) -> None:
    """Raises if a masked gradient matches no update, which would silently switch ARCL off."""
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
