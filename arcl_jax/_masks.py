"""From attention to masks: rollout, threshold, and the mean over images (equations 9-11)."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.signal import fftconvolve
from jaxtyping import Array, ArrayLike, Float, Real, Shaped

from ._attention import check_choice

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


RULES = ("released", "paper", "fixed")
_FIXED_FRACTION = 0.2
# The released rule's constants. The offset is absolute, so it matters more with more patches.
_GRID_POINTS, _SIGMA, _OFFSET = 10_000, 20, 0.001

_Sorted = Float[Array, " patches"]
_Scalar = Float[Array, ""]


@functools.partial(jax.jit, static_argnames="rule")
def threshold(
    maps: Float[ArrayLike, "*maps patches"], *, rule: str = "released"
) -> Float[Array, "*maps"]:
    """Returns each map's threshold τ.

    Args:
        maps: What `rollout` returns.
        rule: "paper" takes the sorted value with the least second difference. "released" takes the
            value where the smoothed rank, as a function of value, bends down most, less 0.001.
            "fixed" takes the least of the top 20%. Gradient passes below τ; under "released", at
            τ too.
    """
    check_choice("rule", rule, RULES)
    values = jnp.sort(jnp.asarray(maps, jnp.float32), axis=-1)
    if values.shape[-1] < 3:
        raise ValueError(f"A threshold needs 3 patches or more; got {values.shape[-1]}.")
    if rule == "fixed":
        return values[..., -max(1, round(_FIXED_FRACTION * values.shape[-1]))]
    return jnp.vectorize(
        _paper_threshold if rule == "paper" else _released_threshold, signature="(n)->()"
    )(values)


def _paper_threshold(values: _Sorted) -> _Scalar:
    return values[1 + jnp.argmin(jnp.diff(values, n=2))]


def _released_threshold(values: _Sorted) -> _Scalar:
    span = values[-1] - values[0]
    knots = (values - values[0]) / jnp.where(span > 0, span, 1)
    grid = jnp.linspace(0, 1, _GRID_POINTS)
    below = jnp.clip(jnp.searchsorted(knots, grid, side="right") - 1, 0, len(knots) - 2)
    gap = knots[below + 1] - knots[below]
    fraction = jnp.where(gap > 0, (grid - knots[below]) / gap, 1)

    # The rank is `below + fraction`. Differencing it before smoothing gives the same curve, and
    # keeps the digits that float32 would lose to a rank in the hundreds.
    rises = jnp.diff(below).astype(jnp.float32) + jnp.diff(fraction)
    radius, zero = 4 * _SIGMA, jnp.zeros(1)
    reflected = jnp.concatenate(
        [-rises[: radius - 1][::-1], zero, rises, zero, -rises[:-radius:-1]]
    )
    gaussian = np.exp(-0.5 * (np.arange(-radius, radius + 1) / _SIGMA) ** 2, dtype=np.float32)
    smooth = fftconvolve(reflected, gaussian, mode="valid")
    slope = jnp.concatenate([smooth[:1], (smooth[:-1] + smooth[1:]) / 2, smooth[-1:]])
    return values[0] + span * grid[jnp.argmin(jnp.asarray(jnp.gradient(slope)))] - _OFFSET


@functools.partial(
    jax.jit,
    static_argnames=("reading", "order", "kind", "rule", "regions", "per_head", "prefix_tokens"),
)
def image_masks(
    attention: Attention,
    *,
    reading: str = "released",
    order: str | None = None,
    kind: str = "layerwise",
    rule: str | None = None,
    regions: str = "attention",
    per_head: bool = False,
    prefix_tokens: int = 1,
    key: Array | None = None,
) -> Float[Array, "batch layers *mask_heads tokens"]:
    """Returns each image's mask for each layer: 1 where gradient may pass, and otherwise 0.

    A map that contains NaN gives a mask with NaN. Otherwise it would silently block the layer.

    Args:
        attention: Every layer's probabilities, queries before keys.
        reading: Follows the authors' "released" code or their "paper". Train with `axis="query"`
            for the first and `axis="key"` for the second.
        order: Overrides the rollout order that `reading` implies; see `rollout`.
        kind: See `rollout`.
        rule: Overrides the threshold rule that `reading` implies; see `threshold`.
        regions: What is protected: the "attention" regions or, as in the paper's ablation, the
            "non_attention" ones or as many "random" patches.
        per_head: Gives each head its own mask.
        prefix_tokens: See `rollout`. These tokens never pass gradient.
        key: The random key for `regions="random"`.
    """
    check_choice("reading", reading, READINGS)
    check_choice("regions", regions, ("attention", "non_attention", "random"))
    rule = rule or reading
    maps = rollout(
        attention, order=order or reading, kind=kind, per_head=per_head, prefix_tokens=prefix_tokens
    )
    limit = threshold(maps, rule=rule)[..., None]
    passes = maps <= limit if rule == "released" else maps < limit
    if regions == "non_attention":
        passes = ~passes
    elif regions == "random":
        if key is None:
            raise ValueError('regions="random" needs a key, such as key=jax.random.key(0).')
        passes = jax.random.permutation(key, passes, axis=-1, independent=True)
    masks = jnp.where(jnp.isnan(maps), jnp.nan, passes.astype(jnp.float32))
    return jnp.concatenate([jnp.zeros((*masks.shape[:-1], prefix_tokens)), masks], axis=-1)


class MaskMean(NamedTuple):
    """The running mean of the images' masks. Training uses its `mask`."""

    total: Float[ArrayLike, "layers *mask_heads tokens"]
    images: Float[ArrayLike, ""]

    @property
    def mask(self) -> Float[Array, "layers *mask_heads tokens"]:
        return jnp.divide(self.total, self.images)


def update_mask_mean(
    mean: MaskMean | None,
    masks: Shaped[ArrayLike, "batch layers *mask_heads tokens"],
    weight: Real[ArrayLike, " batch"] | None = None,
) -> MaskMean:
    """Adds a batch of masks to `mean`, which is None at first and goes on from task to task.

    >>> first = update_mask_mean(None, jnp.array([[[False, True]], [[False, True]]]))
    >>> update_mask_mean(first, jnp.array([[[False, False]], [[False, True]]])).mask.tolist()
    [[0.0, 0.75]]
    """
    counted = jnp.asarray(masks, jnp.float32)
    weight = jnp.ones(len(counted)) if weight is None else jnp.asarray(weight, jnp.float32)
    total, images = mean or (0.0, 0.0)
    return MaskMean(
        total + jnp.tensordot(weight, counted, 1, precision="highest"), images + weight.sum()
    )
