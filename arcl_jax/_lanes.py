"""One backward pass that gives two gradients of any loss, for any parameters.

The loss is differentiated under a `vmap` with two *lanes*: lane 0 gives the plain gradient and lane
1 the masked one. They diverge at `scale_gradient` and become equal again at `rejoin`. `vmap`
computes shared values once, so the forward pass and most of the backward pass are not repeated.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, PyTree

from ._attention import share_gradient
from ._pairs import PairedGradient

_LANE = "arcl_lane"


def paired_value_and_grad(
    loss_fn: Callable[..., Any], *, has_aux: bool = False
) -> Callable[..., tuple[Any, PyTree]]:
    """Like `jax.value_and_grad`, for a model of any framework that calls `protected_attention`.

    Args:
        loss_fn: Maps (params, *args, **kwargs) to a scalar, or to (scalar, aux) if `has_aux`.
        has_aux: As in `jax.value_and_grad`.

    Returns:
        A function from the same arguments to (value, grads), for `paired_optimizer`. `grads`
        mirrors `params`. It has a `PairedGradient` for each parameter that a protected query, key
        or value is made from, and an ordinary gradient for each other.
    """

    def paired(params: PyTree, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        differs: list[bool] = []

        def both(lane: Array) -> tuple[Any, PyTree]:
            value, grads = jax.value_and_grad(loss_fn, has_aux=has_aux)(params, *args, **kwargs)
            differs.extend(_differ_by_lane(jax.tree.leaves(grads), lane))
            return value, grads

        values, grads = jax.vmap(both, axis_name=_LANE)(jnp.arange(2))
        lanes, structure = jax.tree.flatten(grads)
        leaves = [
            PairedGradient(leaf[0], leaf[1]) if is_protected else leaf[0]
            for leaf, is_protected in zip(lanes, differs, strict=True)
        ]
        return jax.tree.map(lambda leaf: leaf[0], values), jax.tree.unflatten(structure, leaves)

    return paired


def by_lane(plain: ArrayLike, masked: ArrayLike) -> Array:
    """Returns `plain` in lane 0 and `masked` in lane 1."""
    return jnp.where(jax.lax.axis_index(_LANE) == 0, plain, masked)


def of_lane(lane: int, x: Array) -> Array:
    """Broadcasts one lane's value to both as a constant. `all_gather` fails under `shard_map`."""

    @custom_vmap
    def pick(index: Array, x: Array) -> Array:
        return x

    @pick.def_vmap
    def _(size: int, is_mapped: list[bool], index: Array, x: Array) -> tuple[Array, bool]:
        if not is_mapped[0]:  # This is some other vmap, such as one over examples.
            return pick(index, x), is_mapped[1]
        return x[lane] if is_mapped[1] else x, False

    return pick(jax.lax.axis_index(_LANE), stop_gradient(x))


@jax.custom_vjp
def scale_gradient(x: Array, plain: ArrayLike, masked: ArrayLike) -> Array:
    """Returns `x`, and multiplies its gradient by each lane's own factor."""
    return x


def _scale_backward(factors: tuple[ArrayLike, ...], gradient: Array) -> tuple[Array, None, None]:
    def times(factor: ArrayLike) -> Array:
        factor = jnp.broadcast_to(jnp.asarray(factor, gradient.dtype), gradient.shape)
        return jnp.where(factor == 0, 0, gradient * factor)  # A zero stops even a NaN.

    if not _has_lanes():
        raise TypeError(
            "An ordinary gradient through protected_attention would ignore its mask. Take it with "
            "arcl_jax.paired_value_and_grad, or pass mask=None."
        )
    plain, masked = map(times, factors)
    return by_lane(plain, masked), None, None


@jax.custom_vjp
def rejoin(x: Array) -> Array:
    """Returns `x`, and gives both lanes its plain gradient. Earlier layers then see no mask."""
    return x


def _rejoin_backward(_: None, gradient: Array) -> tuple[Array]:
    return (share_gradient(of_lane(0, gradient), gradient) if _has_lanes() else gradient,)


# Each forward rule calls its own function, so it still applies if the loss itself uses `jax.grad`.
scale_gradient.defvjp(lambda x, *factors: (scale_gradient(x, *factors), factors), _scale_backward)
rejoin.defvjp(lambda x: (rejoin(x), None), _rejoin_backward)


def _has_lanes() -> bool:
    try:
        jax.lax.axis_size(_LANE)
    except NameError:
        return False
    return True


def _differ_by_lane(leaves: list[Array], lane: Array) -> list[bool]:
    """Returns which leaves `vmap` batched. `lane` is always batched, so the rule always runs."""
    answers = []

    @custom_vmap
    def ask(lane: Array, leaves: list[Array]) -> tuple[()]:
        return ()

    @ask.def_vmap
    def _(size: int, is_mapped: list[Any], *arguments: Any) -> tuple[tuple[()], tuple[()]]:
        answers.append(is_mapped[1])
        return (), ()

    ask(lane, stop_gradient(leaves))
    return answers[0]
