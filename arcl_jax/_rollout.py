"""Attention rollout (equation 9), and the drift between two rollouts."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Shaped

from ._attention import check_choice

Attention = Float[ArrayLike, "batch layers heads tokens tokens"]
Valid = Shaped[ArrayLike, "batch tokens"]
READINGS = ("released", "paper")
EMPTY = (
    "The rollout is empty: the query token attends to no token after the prefix. Under causal "
    "attention the first token sees only itself, so pass query='last' or query='all'."
)


class Rollout(NamedTuple):
    """Maps over all tokens, with zeros for the prefix and for padding."""

    maps: Float[Array, "batch layers heads tokens"]
    is_token: Bool[Array, "batch tokens"]  # Not padding.
    is_patch: Bool[Array, "batch tokens"]  # Neither padding nor prefix.
    is_empty: Bool[Array, " batch"]  # It has patches, and no layer's map reaches any of them.


def rollout(
    attention: Attention,
    *,
    order: str = "released",
    kind: str = "layerwise",
    per_head: bool = False,
    prefix_tokens: int = 1,
    query: str | None = None,
    valid: Valid | None = None,
) -> Float[Array, "batch layers *map_heads patches"]:
    """Returns, for each layer, the query token's rolled-out attention to each patch.

    The patches are the tokens after the prefix. With S a layer's attention, S̃ is I + S with its
    rows normalised.

    Args:
        attention: Probabilities, queries before keys.
        order: The map of layer l comes from S̃¹·S̃²·…·S̃ˡ in the "paper", and from S̃ˡ·…·S̃²·S̃¹ in the
            authors' "released" code.
        kind: "layerwise" gives each layer that product. The others are the paper's ablations:
            "naive" gives every layer the last layer's map, and "raw" uses each layer's own S.
        per_head: Keeps the heads apart instead of averaging them first.
        prefix_tokens: How many tokens stand before the patches, such as a class or start token.
        query: The token that the model's answer is read from: the "first", the "last", or the mean
            of "all". The default is "first", or "all" if there is no prefix.
        valid: Is false for padding, which may be on either side. Padding's maps are 0.

    Raises:
        ValueError: If an example's maps are all 0. Under jit they are returned, and
            `attention_drift` refuses them.
    """
    result = roll_out(attention, valid, order, kind, per_head, prefix_tokens, query)
    refuse_if(result.is_empty, EMPTY)
    maps = result.maps[..., prefix_tokens:]
    return maps if per_head else maps[:, :, 0]


@functools.partial(jax.jit, static_argnums=range(2, 7))
def roll_out(
    attention: Attention,
    valid: Valid | None,
    order: str,
    kind: str,
    per_head: bool,
    prefix_tokens: int,
    query: str | None,
) -> Rollout:
    """Does the work of `rollout`."""
    query = query or ("first" if prefix_tokens else "all")
    check_choice("query", query, ("first", "last", "all"))
    check_choice("order", order, READINGS)
    check_choice("kind", kind, ("layerwise", "naive", "raw"))
    attention = jnp.asarray(attention, jnp.float32)
    if attention.ndim != 5 or attention.shape[-1] != attention.shape[-2]:
        raise ValueError(
            f"attention must be [batch, layers, heads, tokens, tokens]; got {attention.shape}."
        )
    if not per_head:
        attention = attention.mean(axis=2, keepdims=True)
    is_token = _tokens(attention, valid)
    if valid is not None:
        is_kept = is_token[:, :, None] & is_token[:, None, :]
        attention = jnp.where(is_kept[:, None, None], attention, 0)

    number = jnp.cumsum(is_token, axis=-1)  # Counts from 1, past any padding on the left.
    place = {"first": 1, "last": number[:, -1:], "all": number}[query]
    start = (is_token & (number == place)).astype(jnp.float32)
    start /= jnp.maximum(start.sum(axis=-1, keepdims=True), 1)
    rows = _pushed(jnp.zeros_like(attention[..., 0]) + start[:, None, None], attention, order, kind)

    is_patch = is_token & (number > prefix_tokens)
    maps = jnp.where(is_patch[:, None, None], rows, 0)
    return Rollout(maps, is_token, is_patch, is_patch.any(-1) & (maps == 0).all(axis=(1, 2, 3)))


def _tokens(attention: Array, valid: ArrayLike | None) -> Array:
    every = jnp.ones_like(attention.sum(axis=(1, 2, 3)), bool)  # It is sharded as the batch is.
    if valid is not None and jnp.shape(valid) != every.shape:
        raise ValueError(f"valid must be [batch, tokens], {every.shape}; got {jnp.shape(valid)}.")
    return every if valid is None else every & jnp.asarray(valid, bool)


def _pushed(rows: Array, attention: Array, order: str, kind: str) -> Array:
    """Pushes each layer's row through the matrices, since no other row of a product is wanted."""
    if kind == "raw":
        return jnp.einsum("blhq,blhqk->blhk", rows, attention, precision="highest")
    layers, tokens = attention.shape[1], attention.shape[-1]
    mixing = attention + jnp.eye(tokens)[None, None, None]
    mixing /= mixing.sum(axis=-1, keepdims=True)
    for layer in range(layers) if order == "paper" else reversed(range(layers)):
        later = jnp.einsum(
            "blhq,bhqk->blhk", rows[:, layer:], mixing[:, layer], precision="highest"
        )
        rows = jnp.concatenate([rows[:, :layer], later], axis=1) if layer else later
    return jnp.zeros_like(rows) + rows[:, -1:] if kind == "naive" else rows


def attention_drift(
    maps: Float[ArrayLike, "images patches"], first_maps: Float[ArrayLike, "images patches"]
) -> Float[Array, ""]:
    """Returns the mean of ‖map - first map‖ / ‖first map‖ over images, in percent.

    An example whose first map is 0, as one of padding alone is, does not count.

    Raises:
        ValueError: If no example counts. Under jit the result is then NaN.
    """
    maps, first_maps = jnp.asarray(maps, jnp.float32), jnp.asarray(first_maps, jnp.float32)
    sizes = jnp.linalg.norm(first_maps, axis=-1)
    counts = sizes != 0
    refuse_if(~counts.any(), EMPTY)
    changes = jnp.linalg.norm(maps - first_maps, axis=-1) / jnp.where(counts, sizes, 1)
    return 100 * jnp.where(counts, changes, 0).sum() / counts.sum()


def refuse_if(condition: Array, message: str) -> None:
    """Raises if any of `condition` holds, unless it is traced and so not known yet."""
    if not isinstance(holds := condition.any(), jax.core.Tracer) and holds:
        raise ValueError(message)
