"""From a layer's whole attention to the rows that the losses compare."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Shaped

_QUERIES = ("first", "last", "all")


def query_attention(
    attention: Float[ArrayLike, "batch heads tokens tokens"],
    *,
    query: str,
    prefix_tokens: int = 1,
    valid: Shaped[ArrayLike, "batch tokens"] | None = None,
) -> Float[Array, "batch heads patches"]:
    """Returns the query token's attention to the tokens after the prefix, scaled to sum to 1.

    Args:
        attention: One layer's probabilities, queries before keys.
        query: The token that the model's answer is read from: the "first", the "last", or the mean
            of "all".
        prefix_tokens: How many tokens stand before the patches, such as a class or start token.
        valid: Is false for padding, which may be on either side. Padding gets 0, and so adds
            nothing to any loss. Give an example of padding alone a `weight` of 0.

    Raises:
        ValueError: If an example's query attends to none of its patches in any head. Under jit its
            rows are NaN, and so is the loss.

    >>> causal = jnp.array([[[[1.0, 0.0, 0.0], [0.5, 0.5, 0.0], [0.5, 0.125, 0.375]]]])
    >>> query_attention(causal, query="last").tolist()
    [[[0.25, 0.75]]]
    """
    if query not in _QUERIES:
        raise ValueError(f"query must be one of {', '.join(map(repr, _QUERIES))}; got {query!r}.")
    attention = jnp.asarray(attention, jnp.float32)
    if attention.ndim != 4 or attention.shape[-1] != attention.shape[-2]:
        raise ValueError(
            f"attention must be [batch, heads, tokens, tokens]; got {attention.shape}."
        )
    shape = len(attention), attention.shape[-1]
    is_token = jnp.ones(shape, bool) if valid is None else jnp.asarray(valid, bool)
    if is_token.shape != shape:
        raise ValueError(f"valid must be [batch, tokens], {shape}; got {is_token.shape}.")

    number = jnp.cumsum(is_token, axis=-1)  # Counts from 1, past any padding on the left.
    is_query = is_token & (number == {"first": 1, "last": number[:, -1:], "all": number}[query])
    is_patch = is_token & (number > prefix_tokens)
    is_kept = is_query[:, :, None] & is_patch[:, None, :]
    rows = jnp.where(is_kept[:, None], attention, 0).sum(axis=-2)[..., prefix_tokens:]

    is_empty = is_patch.any(axis=-1) & (rows == 0).all(axis=(1, 2))
    if not isinstance(any_empty := is_empty.any(), jax.core.Tracer) and any_empty:
        raise ValueError(
            "The query token attends to no token after the prefix. Under causal attention the "
            "first token sees only itself, so pass query='last' or query='all'."
        )
    sums = rows.sum(axis=-1, keepdims=True)
    return rows / jnp.where((sums == 0) & ~is_empty[:, None, None], 1, sums)
