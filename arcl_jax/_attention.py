"""Plain attention, and the small operations from which its masked gradients are built.

Queries, keys and values are [*batch, tokens, heads, depth] throughout.
"""

import math
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, Float, Shaped

AXES = ("key", "query")
Attend = Callable[..., Array]
Mask = Shaped[ArrayLike, "*mask_heads positions"]


def softmax_attention(query: Array, key: Array, value: Array) -> Array:
    """Plain attention, with the softmax in float32."""
    key, value = (repeat_heads(x, query.shape[-2]) for x in (key, value))
    return mix(softmax(scores(query, key)), value)


def scores(query: Array, key: Array) -> Float[Array, "*batch heads queries keys"]:
    """Returns the scaled dot products, in float32."""
    query, key = query.swapaxes(-2, -3) / math.sqrt(query.shape[-1]), key.swapaxes(-2, -3)
    return jnp.einsum("...qd,...kd->...qk", query, key, preferred_element_type=jnp.float32)


def mix(weights: Array, value: Array) -> Array:
    """Returns each query's weighted sum of the values."""
    return (weights.astype(value.dtype) @ value.swapaxes(-2, -3)).swapaxes(-2, -3)


@jax.custom_jvp
def softmax(scores: Array) -> Array:
    """A softmax that saves only its output for the backward pass, and not the exponentials."""
    return jax.nn.softmax(scores)


@softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    weights, (tangent,) = softmax(*primals), tangents
    return weights, weights * (tangent - (weights * tangent).sum(-1, keepdims=True))


def repeat_heads(x: Array, heads: int) -> Array:
    """Repeats each head of grouped-query keys or values for its group, up to `heads` in all."""
    *leading, own, depth = x.shape
    if heads in (1, own):
        return x
    if heads % own:
        raise ValueError(f"{heads} query heads cannot share {own} key heads equally.")
    # Unlike `jnp.repeat`, this keeps an explicit sharding of the heads.
    return jnp.stack([x] * (heads // own), axis=-2).reshape(*leading, heads, depth)


def token_mask(mask: Mask, tokens: int, heads: int) -> Float[Array, "tokens #heads 1"]:
    """Checks a layer's mask, fits it to `tokens`, and lays it out as the queries and keys are."""
    mask = stop_gradient(jnp.asarray(mask, jnp.float32))
    if mask.ndim == 0 or mask.shape[:-1] not in ((), (heads,)):
        raise ValueError(f"mask must be [tokens] or [{heads}, tokens]; got {list(mask.shape)}.")
    return jnp.atleast_2d(with_length(mask, tokens, 1.0)).T[..., None]


def with_length(x: Array, length: int, fill: ArrayLike) -> Array:
    """Cuts the last axis to `length`, or extends it with `fill`."""
    padding = [(0, 0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1], 0)]
    return x if length == x.shape[-1] else jax.lax.pad(x, jnp.asarray(fill, x.dtype), padding)


def masked_tokens(x: Array, mask: Float[Array, "tokens #heads 1"]) -> Array:
    """Multiplies `x` by the mask of its leading tokens."""
    return x * jnp.broadcast_to(mask[: x.shape[-3]], x.shape).astype(x.dtype)


def call_frozen(attend: Attend, *qkv: Array) -> Array:
    """Calls `attend`, but sends no gradient to what it closes over, such as a trained bias."""
    explicit, closed_over = jax.closure_convert(lambda *qkv: attend(*qkv), *qkv)
    return explicit(*qkv, *stop_gradient(closed_over))


@jax.custom_jvp
def share_gradient(value: Array, source: Array) -> Array:
    """Returns `value`, but passes its gradient to `source` as well."""
    return value


@share_gradient.defjvp
def _share_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return share_gradient(*primals), tangents[0] + tangents[1].astype(tangents[0].dtype)


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    """Raises unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
