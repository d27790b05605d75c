"""The ViT's own attention routines. ARCL's has the same arguments."""

import math
from collections.abc import Callable

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from clvit.models.layers import Tokens, softmax
from clvit.models.products import product

Kernel = Float[Array, "width three_width"]
Bias = Float[Array, " three_width"]
Queries = Float[Array, "batch queries heads depth"]
Keys = Float[Array, "batch keys heads depth"]
Attend = Callable[[Array, Array, Array], Array]


def plain(
    layer: int,
    x: Tokens,
    kernel: Kernel,
    bias: Bias,
    *,
    num_heads: int,
    queries: int | None = None,
    attend: Attend | None = None,
) -> Float[Array, "batch queries width"]:
    """Self-attention before the output projection, for the first `queries` tokens or for all."""
    q, k, v = project(x, kernel, bias, num_heads, queries)
    if attend:
        return einops.rearrange(attend(q, k, v), "b n h d -> b n (h d)")
    mixed = softmax(scores(q, k)).astype(v.dtype) @ v.swapaxes(1, 2)
    return einops.rearrange(mixed, "b h n d -> b n (h d)")


def project(
    x: Tokens, kernel: Kernel, bias: Bias, heads: int, queries: int | None
) -> tuple[Queries, Keys, Keys]:
    """Returns the queries of the first `queries` tokens, or of all, and all keys and values."""

    def dense(x: Array, columns: slice) -> Array:
        rows = product(x.reshape(-1, x.shape[-1]), kernel[:, columns]) + bias[None, columns]
        return rows.reshape(*x.shape[:-1], -1)

    width = x.shape[-1]
    if queries is None:
        qkv = jnp.split(dense(x, slice(None)), 3, axis=-1)
    else:
        qkv = [dense(x[:, :queries], slice(width)), *jnp.split(dense(x, slice(width, None)), 2, -1)]
    q, k, v = (einops.rearrange(part, "b n (h d) -> b n h d", h=heads) for part in qkv)
    return q, k, v


def scores(query: Queries, key: Keys) -> Float[Array, "batch heads queries keys"]:
    """Returns the scaled dot products, in float32."""
    query, key = query.swapaxes(1, 2) / math.sqrt(query.shape[-1]), key.swapaxes(1, 2)
    return jnp.einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=jnp.float32)


def fused(query: Keys, key: Keys, value: Keys) -> Keys:
    """Attends by cuDNN's kernel on a GPU, which keeps no matrix of tokens by tokens."""
    batch, tokens = query.shape[:2]
    # Its backward pass takes even lengths only, and a ViT's class token makes them odd.
    padding = (0, 0), (0, tokens % 2), (0, 0), (0, 0)
    lengths = jnp.full(batch, tokens, jnp.int32)
    return jax.nn.dot_product_attention(
        *(jnp.pad(x, padding) for x in (query, key, value)),
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        implementation="cudnn" if jax.default_backend() == "gpu" else "xla",
    )[:, :tokens]
