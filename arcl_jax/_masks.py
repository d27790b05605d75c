"""Each image's binary mask, and their mean over all earlier tasks (equation 11)."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Real, Shaped

from ._options import check_choice
from ._rollout import READINGS, Attention, rollout
from ._thresholds import threshold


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
