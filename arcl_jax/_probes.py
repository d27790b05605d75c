"""Attention whose one backward pass gives the plain and the masked gradient (equations 4 and 5).

Each of Q, K and V has a *probe*: an extra input that does not affect the output, and whose gradient
is the masked gradient. This does less arithmetic than `protected_attention`, and needs a model that
is written for it.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array

from . import _key_axis
from ._attention import (
    AXES,
    Attend,
    Mask,
    call_frozen,
    check_choice,
    masked_tokens,
    mix,
    repeat_heads,
    scores,
    share_gradient,
    softmax,
    token_mask,
)


def paired_attention(
    query: Array,
    key: Array,
    value: Array,
    probes: Sequence[Array],
    mask: Mask | None,
    *,
    axis: str,
    attend: Attend | None = None,
    default_scale: bool = False,
) -> Array:
    """Returns the attention's output, and sends the masked gradients to `probes`.

    Query, key and value get their plain gradients, and so does anything that `attend` closes over.
    A probe gets only what comes through the output, so this suits no loss with terms on the kernels
    or on the probabilities. Give the optimiser a `PairedGradient` of each kernel's two gradients.

    Args:
        query: [*batch, tokens, heads, depth].
        key: The same layout. It may have fewer heads, as in grouped-query attention. If it has more
            tokens, the queries belong to its first tokens.
        value: The same shape as `key`.
        probes: Three arrays shaped like those. Their values are ignored, so under jit whatever
            computes them is not run. Make each as `stop_gradient(x) @ kernel_probe`, and the
            gradient of `kernel_probe` is that kernel's masked gradient.
        mask: See `protected_attention`. None lets all pass.
        axis: See `protected_attention`.
        attend: See `protected_attention`.
        default_scale: Promises that `attend` scales its dot products by 1/√depth at any depth.
            With `axis="key"`, one call of it then does the work of six.

    >>> import jax
    >>> x = jnp.ones((2, 1, 1))
    >>> def loss(probe):
    ...     return paired_attention(x, x, x, [x, x, probe], jnp.array([0, 1]), axis="key").sum()
    >>> jax.grad(loss)(x).ravel().tolist()
    [0.0, 1.0]
    """
    check_choice("axis", axis, AXES)
    tokens, heads = key.shape[-3], query.shape[-2]
    mask = token_mask(jnp.ones(tokens) if mask is None else mask, tokens, heads)
    if attend is None or (axis == "key" and mask.shape[1] > 1):
        key, value, *rest = (repeat_heads(x, heads) for x in (key, value, *probes[1:]))
        probes = [probes[0], *rest]
    if attend is None:
        return _paired_softmax(query, key, value, probes, mask, axis)
    if axis == "query":
        # Masking rows equals an ordinary backward pass of the masked cotangent, which a second call
        # provides. Both calls have the same inputs, so XLA runs their forward pass once.
        inputs = map(share_gradient, stop_gradient((query, key, value)), probes)
        output = attend(query, key, value)
        return share_gradient(output, masked_tokens(call_frozen(attend, *inputs), mask))

    # Masking columns scales the gradients of K and V by token.
    key = share_gradient(key, masked_tokens(probes[1], mask))
    value = share_gradient(value, masked_tokens(probes[2], mask))
    if not default_scale:
        return _key_axis.attend_with_probe(attend, query, key, value, probes[0], mask, False)
    wide = _key_axis.widened(query, key, value, probes[0], mask, _key_axis.DEFAULT_FACTOR)
    return attend(*wide)[..., : value.shape[-1]]


def _paired_softmax(
    query: Array, key: Array, value: Array, probes: Sequence[Array], mask: Array, axis: str
) -> Array:
    """Both gradients share ∇A, so the masked gradient adds only one or two products."""
    query_probe, key_probe, value_probe = probes
    if axis == "query":  # ∇Q' = m ⊙ ∇Q, ∇K' = ∇Aᵀ·(m ⊙ Q) and ∇V' = Sᵀ·(m ⊙ ∇F).
        probe_scores = scores(masked_tokens(stop_gradient(query), mask), key_probe)
        query = share_gradient(query, masked_tokens(query_probe, mask))
    else:  # ∇Q' = ∇A·(m ⊙ K), ∇K' = m ⊙ ∇K and ∇V' = m ⊙ ∇V.
        probe_scores = scores(query_probe, masked_tokens(stop_gradient(key), mask))
        key = share_gradient(key, masked_tokens(key_probe, mask))
        value = share_gradient(value, masked_tokens(value_probe, mask))
    weights = softmax(share_gradient(scores(query, key), probe_scores))
    if axis == "key":
        return mix(weights, value)
    return share_gradient(
        mix(weights, value), masked_tokens(mix(stop_gradient(weights), value_probe), mask)
    )
