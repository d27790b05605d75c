"""The ViT's attention routines. ARCL replaces `plain` with its own routine."""

import math
from collections.abc import Callable
from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from clvit.models.layers import Tokens, softmax
from clvit.models.products import in_float32, product, unfused

Kernel = Float[Array, "width three_width"]
Bias = Float[Array, " three_width"]
Queries = Float[Array, "batch queries heads depth"]
Keys = Float[Array, "batch keys heads depth"]
Attend = Callable[[Array, Array, Array], Array]


class QKV(NamedTuple):
    """Queries, keys and values. There may be queries for only the first tokens."""

    query: Queries
    key: Keys
    value: Keys


# Projects a block's tokens with another kernel and no bias. No gradient reaches the tokens by it.
Reproject = Callable[[Array], QKV]


def plain(layer: int, qkv: QKV, reproject: Reproject, attend: Attend | None) -> Queries:
    """Softmax attention, or `attend` if given. `layer` and `reproject` are for other routines."""
    if attend:
        return attend(*qkv)
    weights = softmax(scores(qkv.query, qkv.key)).astype(qkv.value.dtype)
    return (weights @ qkv.value.swapaxes(1, 2)).swapaxes(1, 2)


def project(x: Tokens, kernel: Kernel, bias: Bias, heads: int, queries: int | None) -> QKV:
    """Returns the queries of the first `queries` tokens, or of all, and all keys and values."""

    def dense(x: Array, columns: slice) -> Array:
        rows = product(x.reshape(-1, x.shape[-1]), kernel[:, columns]) + bias[None, columns]
        return unfused(rows).reshape(*x.shape[:-1], -1)

    width = x.shape[-1]
    if queries is None:
        qkv = jnp.split(dense(x, slice(None)), 3, axis=-1)
    else:
        qkv = [dense(x[:, :queries], slice(width)), *jnp.split(dense(x, slice(width, None)), 2, -1)]
    return QKV(*(einops.rearrange(part, "b n (h d) -> b n h d", h=heads) for part in qkv))


def extended(
    qkv: QKV, keys: Float[Array, "batch length width"], values: Float[Array, "batch length width"]
) -> QKV:
    """Appends keys and values that belong to no token."""

    def longer(part: Array, rows: Array) -> Array:
        by_head = einops.rearrange(rows, "b n (h d) -> b n h d", h=part.shape[2])
        return jnp.concatenate([part, by_head.astype(part.dtype)], axis=1)

    return QKV(qkv.query, longer(qkv.key, keys), longer(qkv.value, values))


def scores(query: Queries, key: Keys) -> Float[Array, "batch heads queries keys"]:
    """Returns the scaled dot products, in float32."""
    query, key = query.swapaxes(1, 2) / math.sqrt(query.shape[-1]), key.swapaxes(1, 2)
    return in_float32("bhqd,bhkd->bhqk", query, key)


def fused(query: Queries, key: Keys, value: Keys) -> Queries:
    """Attends by cuDNN's kernel on a GPU, which keeps no matrix of tokens by tokens."""
    # Its backward pass takes even lengths only, and a ViT's class token makes them odd.
    even = (lengthened(x, x.shape[1] + x.shape[1] % 2) for x in (query, key, value))
    return jax.nn.dot_product_attention(
        *even,
        query_seq_lengths=jnp.full(len(query), query.shape[1], jnp.int32),
        key_value_seq_lengths=jnp.full(len(key), key.shape[1], jnp.int32),
        implementation="cudnn" if jax.default_backend() == "gpu" else "xla",
    )[:, : query.shape[1]]


def lengthened(x: Keys, tokens: int) -> Float[Array, "batch tokens heads depth"]:
    """Appends zeros, up to that many tokens."""
    return jnp.pad(x, ((0, 0), (0, tokens - x.shape[1]), (0, 0), (0, 0)))


def _rotary_angles(side: int, depth: int, theta: float) -> Float[np.ndarray, "patches half_depth"]:
    """Returns each patch's angles: half from its row and half from its column, scaled to ±1."""
    centres = (2 * np.arange(side) + 1) / side - 1
    by_axis = 2 * np.pi * centres[:, None] * theta ** -np.arange(0, 1, 4 / depth)
    return np.hstack([np.repeat(by_axis, side, axis=0), np.tile(by_axis, (side, 1))])


def rotated(x: Keys, prefix_tokens: int, theta: float) -> Keys:
    """Applies DINOv3's 2D rotary positions, which rotate each patch's pairs (i, i + depth / 2)."""
    if x.shape[1] <= prefix_tokens:
        return x
    of_patches = _rotary_angles(math.isqrt(x.shape[1] - prefix_tokens), x.shape[-1], theta)
    turns = np.pad(of_patches, ((prefix_tokens, 0), (0, 0)))[None, :, None]
    cos, sin = np.cos(turns).astype(np.float32), np.sin(turns).astype(np.float32)
    first, second = jnp.split(x, 2, axis=-1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)
