"""From attention to masks, and their mean over all earlier examples (equation 11)."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Real, Shaped

from ._attention import check_choice, with_length
from ._rollout import EMPTY, READINGS, Attention, Rollout, Valid, refuse_if, roll_out
from ._thresholds import threshold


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
    query: str | None = None,
    valid: Valid | None = None,
    key: Array | None = None,
) -> Float[Array, "batch layers *mask_heads tokens"]:
    """Returns each image's or sequence's mask for each layer: 1 where gradient may pass, or else 0.

    Args:
        attention: Every layer's probabilities, queries before keys.
        reading: Follows the authors' "released" code or their "paper". Train with `axis="query"`
            for the first and `axis="key"` for the second.
        order: Overrides the rollout order that `reading` implies; see `rollout`.
        kind: See `rollout`.
        rule: Overrides the threshold rule that `reading` implies; see `threshold`. If `query` is
            given as "last" or "all", "released" implies "knee": causal maps are so skewed that the
            released rule's offset would mask every token of a deep layer.
        regions: What is protected: the "attention" regions or, as in the paper's ablation, the
            "non_attention" ones or as many "random" patches.
        per_head: Gives each query head its own mask.
        prefix_tokens: See `rollout`. These tokens never pass gradient.
        query: See `rollout`.
        valid: See `rollout`. Padding gets 1, because the example has nothing there to protect.
        key: The random key for `regions="random"`.

    Raises:
        ValueError: If an example's rollout is empty. Under jit its mask is NaN, as it is for NaN
            attention, and `MaskMean.mask` refuses that.
    """
    check_choice("reading", reading, READINGS)
    check_choice("regions", regions, ("attention", "non_attention", "random"))
    if regions == "random" and key is None:
        raise ValueError('regions="random" needs a key, such as key=jax.random.key(0).')
    if regions == "random" and valid is not None:
        raise ValueError('regions="random" would shuffle the padding too, so it takes no valid=.')
    rolled = roll_out(attention, valid, order or reading, kind, per_head, prefix_tokens, query)
    refuse_if(rolled.is_empty, EMPTY)
    implied = "knee" if reading == "released" and query in ("last", "all") else reading
    masks = _masks(rolled, key, rule or implied, regions, prefix_tokens)
    return masks if per_head else masks[:, :, 0]


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _masks(rolled: Rollout, key: Array | None, rule: str, regions: str, prefix: int) -> Array:
    is_patch, is_token = rolled.is_patch[:, None, None], rolled.is_token[:, None, None]
    maps = rolled.maps[..., prefix:]
    limit = threshold(maps, rule=rule, valid=is_patch[..., prefix:])[..., None]
    passes = maps <= limit if rule in ("released", "knee") else maps < limit
    if regions == "non_attention":
        passes = ~passes
    elif regions == "random" and key is not None:
        passes = jax.random.permutation(key, passes, axis=-1, independent=True)
    is_unknown = jnp.isnan(maps) | rolled.is_empty[:, None, None, None]
    masks = jnp.where(is_unknown, jnp.nan, passes.astype(jnp.float32))
    masks = jnp.pad(masks, [(0, 0)] * 3 + [(prefix, 0)])
    return jnp.where(is_patch, masks, (~is_token).astype(jnp.float32))


class MaskMean(NamedTuple):
    """The running mean of the examples' masks. Training uses its `mask`."""

    total: Float[ArrayLike, "layers *mask_heads tokens"]
    images: Float[ArrayLike, ""]

    @property
    def mask(self) -> Float[Array, "layers *mask_heads tokens"]:
        """The mean. A NaN in it raises an error here or, under jit, makes the loss NaN."""
        mask = jnp.divide(self.total, self.images)
        causes = "Either the attention had a NaN, or no example had a weight, or else:"
        refuse_if(jnp.isnan(mask), f"The mean mask has a NaN. {causes} {EMPTY}")
        return mask


def update_mask_mean(
    mean: MaskMean | None,
    masks: Shaped[ArrayLike, "batch *mask_shape"],
    weight: Real[ArrayLike, " batch"] | None = None,
) -> MaskMean:
    """Adds a batch of masks to `mean`, which is None at first and goes on from task to task.

    Batches may differ in length. They are aligned at their first position, and an example counts
    as 1 past its end. Under `pmap` or `shard_map`, `psum` the devices' means once, at the end.

    >>> first = update_mask_mean(None, jnp.array([[[False, True]], [[False, True]]]))
    >>> update_mask_mean(first, jnp.array([[[False, False, False]]] * 2)).mask.tolist()
    [[0.0, 0.5, 0.5]]
    """
    counted = jnp.asarray(masks, jnp.float32)
    weight = jnp.ones(len(counted)) if weight is None else jnp.asarray(weight, jnp.float32)
    weights = jnp.expand_dims(weight, range(1, counted.ndim))
    added = MaskMean(jnp.where(weights == 0, 0, weights * counted).sum(axis=0), weight.sum())
    if mean is None:
        return added
    length = max(jnp.shape(part.total)[-1] for part in (mean, added))
    old, new = (with_length(jnp.asarray(total), length, images) for total, images in (mean, added))
    return MaskMean(old + new, jnp.add(mean.images, added.images))
