"""Equations 4 and 5 for any parameters that produce Q, K and V: kernels, LoRA factors or norms.

Between a layer's input and its attention, the masked lane holds the masked gradient. Each parameter
in between receives it by the chain rule, in addition to its gradient from other paths.
"""

import math
from collections.abc import Callable, Sequence

import einops
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, PyTree

from ._attention import (
    AXES,
    Attend,
    Mask,
    check_choice,
    masked_tokens,
    share_gradient,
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
        project: Maps `x` to the query, key and value, each [*batch, tokens, heads, depth]. Every
            parameter that it closes over gets a masked gradient.
        x: The normalised tokens, or any pytree of the activations that `project` needs.
        mask: [tokens] or [heads, tokens]. It is 1 where gradient passes. None protects nothing.
        axis: See `paired_attention`.
        attend: See `paired_attention`.

    Returns:
        The output, [*batch, tokens, heads, depth], and the probabilities, [*batch, heads, tokens,
        tokens]. A loss may use either. Under jit, probabilities that go unused cost nothing.

    >>> from arcl_jax import paired_value_and_grad
    >>> def loss(kernel, mask):
    ...     output, _ = protected_attention(lambda x: [x @ kernel] * 3, jnp.eye(2)[:, None], mask)
    ...     return output.sum()
    >>> _, plain, masked = paired_value_and_grad(loss)(jnp.ones((2, 1)), jnp.array([0.0, 1.0]))
    >>> plain.ravel().tolist(), masked.ravel().tolist()
    ([1.0, 1.0], [0.5, 0.5])
    """
    check_choice("axis", axis, AXES)
    routine = attend or softmax_attention

    def protected(query: Array, key: Array, value: Array) -> Array:
        if mask is None:
            return routine(query, key, value)
        return protect(routine, query, key, value, mask, axis)

    query, key, value = project(x if mask is None else rejoin_all(x))
    return protected(query, key, value), probabilities(protected, query, key, value)


def protect(
    attend: Attend,
    query: Array,
    key: Array,
    value: Array,
    mask: Mask,
    axis: str,
    sow: Sow | None = None,
) -> Array:
    """Returns the attention's output. In the masked lane, Q, K and V get the masked gradients."""
    mask = token_mask(mask, key.shape[-3], (query if axis == "query" else key).shape[-2], "float32")
    # Make the loss NaN too. Otherwise a NaN mask would silently make the optimiser skip every step.
    query = query * jnp.where(jnp.isnan(mask).any(), jnp.nan, 1).astype(query.dtype)
    mask_on_axis = _mask_rows if axis == "query" else _mask_columns
    return mask_on_axis(attend, query, key, value, mask, sow)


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
    pieces = jax.vmap(lambda piece: attend(query, key, jnp.broadcast_to(piece, value.shape)))(
        columns
    )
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
    attend: Attend, query: Array, key: Array, value: Array, mask: Array, sow: Sow | None
) -> Array:
    """Masking the columns scales ∇K and ∇V by token, and takes ∇A·((1 - m) ⊙ K) away from ∇Q.

    That product is the gradient of a block of zeros appended to Q, if (1 - m) ⊙ K is appended to K.
    """
    query = scale_gradient(query, 1, mask.any().astype(mask.dtype))  # Exactly 0 if all is masked.
    halves = (
        [query, share_gradient(jnp.zeros_like(query), scale_gradient(query, 0, -1))],
        [scale_gradient(key, 1, mask), stop_gradient(masked_tokens(key, 1 - mask))],
        [scale_gradient(value, 1, mask), jnp.zeros_like(value)],
    )
    doubled_query, doubled_key, doubled_value = (jnp.concatenate(pair, axis=-1) for pair in halves)
    doubled_query *= math.sqrt(2)  # The routine divides by the root of a depth that has doubled.
    if sow:
        sow(doubled_query, doubled_key, doubled_value, lambda sown: sown)
    return attend(doubled_query, doubled_key, doubled_value)[..., : value.shape[-1]]
