"""Attention rollout: how much each patch matters to the class token (equation 9)."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ._options import check_choice

Attention = Float[ArrayLike, "batch layers heads tokens tokens"]
READINGS = ("released", "paper")


@functools.partial(jax.jit, static_argnames=("order", "kind", "per_head", "prefix_tokens"))
def rollout(
    attention: Attention,
    *,
    order: str = "released",
    kind: str = "layerwise",
    per_head: bool = False,
    prefix_tokens: int = 1,
) -> Float[Array, "batch layers *map_heads patches"]:
    """Returns, for each layer, the class token's rolled-out attention to each patch.

    With S a layer's attention, S̃ is I + S with its rows normalised.

    Args:
        attention: Probabilities, queries before keys.
        order: The map of layer l comes from S̃¹·S̃²·…·S̃ˡ in the "paper", and from S̃ˡ·…·S̃²·S̃¹ in the
            authors' "released" code.
        kind: "layerwise" gives each layer that product. The others are the paper's ablations:
            "naive" gives every layer the last layer's map, and "raw" uses each layer's own S.
        per_head: Keeps the heads apart instead of averaging them first.
        prefix_tokens: How many tokens stand before the patches, the class token first. With 0 the
            mean over all queries takes the class token's place, as it does in a model that pools.
    """
    check_choice("order", order, READINGS)
    check_choice("kind", kind, ("layerwise", "naive", "raw"))
    attention = jnp.asarray(attention, jnp.float32)
    if attention.ndim != 5 or attention.shape[-1] != attention.shape[-2]:
        raise ValueError(
            f"attention must be [batch, layers, heads, tokens, tokens]; got {attention.shape}."
        )
    if not per_head:
        attention = attention.mean(axis=2, keepdims=True)
    layers, tokens = attention.shape[1], attention.shape[-1]
    start = jax.nn.one_hot(0, tokens) if prefix_tokens else jnp.full(tokens, 1 / tokens)
    rows = jnp.broadcast_to(start, attention.shape[:-1])

    # Only one row of each product is wanted, so each layer's row is pushed through the matrices.
    if kind == "raw":
        rows = jnp.einsum("blhq,blhqk->blhk", rows, attention, precision="highest")
    else:
        mixing = attention + jnp.eye(tokens)[None, None, None]
        mixing /= mixing.sum(axis=-1, keepdims=True)
        for layer in range(layers) if order == "paper" else reversed(range(layers)):
            pushed = jnp.einsum(
                "blhq,bhqk->blhk", rows[:, layer:], mixing[:, layer], precision="highest"
            )
            rows = jnp.concatenate([rows[:, :layer], pushed], axis=1)
    if kind == "naive":
        rows = jnp.broadcast_to(rows[:, -1:], rows.shape)
    maps = rows[..., prefix_tokens:]
    return maps if per_head else maps[:, :, 0]


def attention_drift(
    maps: Float[ArrayLike, "images patches"], first_maps: Float[ArrayLike, "images patches"]
) -> Float[Array, ""]:
    """Returns the mean of ‖map - first map‖ / ‖first map‖ over images, in percent."""
    maps, first_maps = jnp.asarray(maps), jnp.asarray(first_maps)
    change = jnp.linalg.norm(maps - first_maps, axis=-1) / jnp.linalg.norm(first_maps, axis=-1)
    return 100 * change.mean()
