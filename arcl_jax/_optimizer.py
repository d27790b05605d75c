"""The optax side of ARCL (equations 6-8)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from ._pairs import MaskedUpdate, at_least_float32, is_pair

Clip = int | float | Array | None


def paired_optimizer(
    optimizer: optax.GradientTransformation,
    *,
    clip: Clip = 10.0,
    every: int | Array | Callable[[Array], Any] = 1,
    max_consecutive_errors: int | Array = 10,
) -> optax.GradientTransformationExtraArgs:
    r"""Makes any optimiser ARCL's. Its update takes the gradients of `paired_value_and_grad`.

    An adaptive optimiser would normalise a masked gradient back to full size. So `optimizer` is
    given the plain gradient, and its whole update, weight decay included, is then scaled:

    .. math:: \Delta W' = \mathrm{clip}(\nabla W' / \nabla W, -c, c) \odot \Delta W

    The ratio is elementwise, is computed in at least float32, and is 1 where it is 0/0. A gradient
    that is an ordinary array, as all are in the first task, gets the optimiser's own update.

    Apply the updates with `optax.apply_updates`, as `TrainState` and `nnx.Optimizer` do. Each
    masked update is a pytree node that holds its array as `.value`.

    Clipping and scaling may also stand around it in a chain. A transform that keeps a state for
    each parameter, such as Adam or `optax.MultiSteps`, fails there with a pytree mismatch. One that
    keeps none and discards magnitudes, such as `optax.scale_by_sign`, cannot be detected, and must
    be inside `optimizer`, as must `optax.add_noise`.

    Args:
        optimizer: Everything else, such as clipping, freezing, schedules and weight decay.
        clip: The bound c on the ratio. With None there is none, and the ratio is 0 where it is x/0.
        every: The number of equally large micro-batches whose mean makes one update, or a schedule
            that gives it from the number of updates so far. The other calls return zeros.
        max_consecutive_errors: A batch with a NaN or an infinity in either gradient changes
            nothing, and is counted in the state, which is `optax.apply_if_finite`'s. After this
            many in a row the NaN goes through, so that the run fails visibly. 0 skips none.

    Examples:
        >>> from arcl_jax import PairedGradient
        >>> tx, params = paired_optimizer(optax.sgd(1.0)), jnp.zeros(2)
        >>> grads = PairedGradient(plain=jnp.array([2.0, 4.0]), masked=jnp.array([0.0, 1.0]))
        >>> updates, _ = tx.update(grads, tx.init(params), params)
        >>> optax.apply_updates(params, updates).tolist()
        [0.0, -1.0]

    References:
        Lu et al., Attention Retention for Continual Learning with Vision Transformers, AAAI 2026.
    """
    if isinstance(clip, int | float) and not clip > 0:
        raise ValueError(f"clip must be above 0; got {clip}.")
    if isinstance(every, int) and every < 1:
        raise ValueError(f"every must be 1 or more; got {every}.")

    # optax's wrappers get (plain gradients, the ratios' terms), and so average and check both.
    inner = _on_first(optimizer)
    if accumulates := not (isinstance(every, int) and every == 1):
        steps = optax.MultiSteps(inner, every if callable(every) else lambda _: every)
        inner = optax.GradientTransformationExtraArgs(steps.init, steps.update)
    if not (isinstance(max_consecutive_errors, int) and max_consecutive_errors == 0):
        inner = optax.apply_if_finite(inner, max_consecutive_errors)

    def terms_of(grad: Any) -> tuple[Array, ...]:
        if not is_pair(grad):  # The accumulator is made before it is known which leaves are pairs.
            return (jnp.zeros_like(grad, at_least_float32(grad)),) * 2 if accumulates else ()
        if grad.numerator.dtype == jnp.float16:
            raise ValueError("ARCL's ratio underflows in float16. Cast gradients to bfloat16.")
        return grad.numerator, grad.denominator

    def split(grads: PyTree) -> tuple[PyTree, PyTree]:
        plain = jax.tree.map(lambda one: one.plain if is_pair(one) else one, grads, is_leaf=is_pair)
        return plain, jax.tree.map(terms_of, grads, is_leaf=is_pair)

    def scaled(grad: Any, update: Array, terms: tuple[Array, ...]) -> Array | MaskedUpdate:
        if not is_pair(grad):
            return update
        ratio = _ratio(terms[0], terms[1], clip)
        return MaskedUpdate((update.astype(ratio.dtype) * ratio).astype(update.dtype))

    def update_fn(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        if "masked_grads" in extra_args:  # optax would ignore it.
            raise TypeError(
                "The update takes no masked_grads. Pass the gradients of paired_value_and_grad, "
                "or a tree with a PairedGradient(plain, masked) for each protected parameter."
            )
        (unmasked, terms), state = inner.update(split(updates), state, params, **extra_args)
        return jax.tree.map(scaled, updates, unmasked, terms, is_leaf=is_pair), state

    return optax.GradientTransformationExtraArgs(
        lambda params: inner.init(split(params)), update_fn
    )


def _on_first(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs `optimizer` on the first of two trees, and passes the second through."""
    base = optax.with_extra_args_support(optimizer)

    def accumulates(node: object) -> bool:
        return isinstance(node, optax.MultiStepsState | optax.ApplyEvery)

    def init_fn(trees: Any) -> optax.OptState:
        state = base.init(trees[0])
        if any(map(accumulates, jax.tree.leaves(state, accumulates))):
            raise ValueError(
                "optax.MultiSteps and apply_every would accumulate only the plain gradient. "
                "Use arcl_jax.paired_optimizer(optimizer, every=...) instead."
            )
        return state

    def update_fn(trees: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        updates, state = base.update(trees[0], state, params, **extra_args)
        # The wrappers' branches must agree in type, and a float32 moment would promote the update.
        return (optax.tree.cast_like(updates, trees[0]), trees[1]), state

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _ratio(masked: Array, plain: Array, clip: Clip) -> Array:
    masked, plain = (term.astype(at_least_float32(plain)) for term in (masked, plain))
    # x/0 is infinite, which the clip bounds. 0/0 is kept from ever becoming a NaN.
    both_zero = (masked == 0) & (plain == 0)
    ratio = jnp.where(both_zero, 1, masked) / jnp.where(both_zero, 1, plain)
    return jnp.where(jnp.isinf(ratio), 0, ratio) if clip is None else jnp.clip(ratio, -clip, clip)
