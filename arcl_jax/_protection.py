"""Equations 4 and 5 for any parameters that produce Q, K and V: kernels, LoRA factors or norms.

Between a layer's input and its attention, the masked lane holds the masked gradient. Each parameter
in between receives it by the chain rule, in addition to its gradient from other paths.
"""

import math
from collections.abc import Callable, Sequence

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from . import _key_axis
from ._attention import (
    AXES,
    Attend,
    Mask,
    check_choice,
    repeat_heads,
    softmax_attention,
    token_mask,
)
from ._lanes import rejoin, scale_gradient

# Makes a Flax layer sow its probabilities. Takes (query, key, value, a function to apply first).
Sow = Callable[[Array, Array, Array, Callable[[Array], Array]], None]


def protected_attention(
    project: Callable[[PyTree], Sequence[Array]],
    x: PyTree,
    mask: Mask | None,
    *,
    axis: str = "query",
    attend: Attend | None = None,
) -> tuple[Array, Array]:
    """Self-attention whose projections `arcl_jax.paired_value_and_grad` protects.

    Args:
        project: Maps `x` to the query, key and value, each [*batch, tokens, heads, depth]. The key
            and value may have fewer heads, as in grouped-query attention. Every parameter that it
            closes over gets a masked gradient.
        x: The normalised tokens, or any pytree of the activations that `project` needs.
        mask: [tokens] or [query heads, tokens]. It is 1 where gradient passes. It is cut to a
            shorter sequence, and extended with ones to a longer one. None protects nothing.
        axis: Whether the mask multiplies the attention matrix's "key" columns, as in the paper, or
            its "query" rows, as in the authors' released code.
        attend: Maps (query, key, value) to the output, in place of plain softmax attention. It may
            be causal or fused, and add a bias, a padding mask or dropout. The output is always its
            own. For "key" it is also called at twice the depth, and must take dot products of Q
            and K as given, at a fixed scale or at 1/√depth. If it does not, say because it rotates
            them, the masked gradient is NaN: do that in `project`.

    Returns:
        The output, [*batch, tokens, heads, depth], and the probabilities, [*batch, heads, tokens,
        tokens]. A loss may use either. Under jit, probabilities that go unused cost nothing.
        Forward-mode derivatives, such as `jax.jvp`, cannot pass through a masked layer.

    >>> from arcl_jax import paired_value_and_grad
    >>> def loss(kernel, mask):
    ...     output, _ = protected_attention(lambda x: [x @ kernel] * 3, jnp.eye(2)[:, None], mask)
    ...     return output.sum()
    >>> _, grad = paired_value_and_grad(loss)(jnp.ones((2, 1)), jnp.array([0.0, 1.0]))
    >>> grad.plain.ravel().tolist(), grad.masked.ravel().tolist()
    ([1.0, 1.0], [0.5, 0.5])
    """
    check_choice("axis", axis, AXES)
    routine = attend or softmax_attention

    def protected(query: Array, key: Array, value: Array) -> Array:
        if mask is None:
            return routine(query, key, value)
        return protect(routine, query, key, value, mask, axis, default_scale=attend is None)

    query, key, value = project(x if mask is None else rejoin_all(x))
    return protected(query, key, value), probabilities(protected, query, key, value)


def protect(
    attend: Attend,
    query: Array,
    key: Array,
    value: Array,
    mask: Mask,
    axis: str,
    default_scale: bool,
    sow: Sow | None = None,
) -> Array:
    """Returns the attention's output. In the masked lane, Q, K and V get the masked gradients."""
    mask = token_mask(mask, key.shape[-3], query.shape[-2])
    # Make the loss NaN too. Otherwise a NaN mask would silently make the optimiser skip every step.
    query = query * jnp.where(jnp.isnan(mask).any(), jnp.nan, 1).astype(query.dtype)
    if axis == "query":
        return _mask_rows(attend, query, key, value, mask, sow)
    return _mask_columns(attend, query, key, value, mask, default_scale, sow)


def rejoin_all(tree: PyTree) -> PyTree:
    """Applies `rejoin` to each leaf that can have a gradient."""

    def is_float(leaf: object) -> bool:
        return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)

    return jax.tree.map(lambda leaf: rejoin(leaf) if is_float(leaf) else leaf, tree)


def probabilities(attend: Attend, query: Array, key: Array, value: Array) -> Array:
    """Recovers any routine's attention probabilities by passing identity columns as the values."""
    tokens, depth = value.shape[-3], value.shape[-1]
    identity = jnp.eye(tokens, depth * math.ceil(tokens / depth), dtype=value.dtype)
    columns = einops.rearrange(identity, "k (c d) -> c k 1 d", d=depth)

    def mixed(piece: Array) -> Array:  # Adding to zeros gives the piece the values' sharding.
        return attend(query, key, jnp.zeros_like(value) + jnp.broadcast_to(piece, value.shape))

    pieces = jax.vmap(mixed)(columns)
    whole = einops.rearrange(pieces, "c ... q h d -> ... h q (c d)")
    return whole[..., :tokens].astype(jnp.float32)


def _mask_rows(
    attend: Attend, query: Array, key: Array, value: Array, mask: Array, sow: Sow | None
) -> Array:
    """Masking the rows of ∇A and S equals masking the output's gradient by token."""
    mask = mask[: query.shape[-3]]

    def mask_sown(sown: Array) -> Array:
        is_attention = jnp.shape(sown)[-3:] == (query.shape[-2], query.shape[-3], key.shape[-3])
        return scale_gradient(sown, 1, mask.swapaxes(0, 1)) if is_attention else sown

    if sow:
        sow(query, key, value, mask_sown)
    # What the routine closes over may come from earlier layers, which must not see the mask.
    attend_explicit, closed_over = jax.closure_convert(lambda *qkv: attend(*qkv), query, key, value)
    output = attend_explicit(query, key, value, *rejoin_all(closed_over))
    return scale_gradient(output, 1, mask)


def _mask_columns(
    attend: Attend,
    query: Array,
    key: Array,
    value: Array,
    mask: Array,
    default_scale: bool,
    sow: Sow | None,
) -> Array:
    """Masking the columns scales ∇K and ∇V by token, and takes ∇A·((1 - m) ⊙ K) away from ∇Q."""
    query = scale_gradient(query, 1, mask.any().astype(mask.dtype))  # Exactly 0 if all is masked.
    key, value = (scale_gradient(repeat_heads(x, mask.shape[1]), 1, mask) for x in (key, value))
    inputs = query, key, value, scale_gradient(query, 0, -1), 1 - mask
    if sow:  # Only Flax's own routine sows, and it has the default scale.
        sow(*_key_axis.widened(*inputs, _key_axis.DEFAULT_FACTOR), lambda sown: sown)
    return _key_axis.attend_with_probe(attend, *inputs, default_scale)
