"""Enlarges small crops on the devices, as Pillow's bicubic filter would on the host."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8

from clvit.data.streams import Batch
from clvit.training import devices


def at_full_size(batch: Batch, size: int) -> Batch:
    """Takes a sharded batch. One from `streams.load_crops` gets its images at `size`."""
    if "crop_shape" not in batch:
        return batch
    rest = {name: leaf for name, leaf in batch.items() if name != "crop_shape"}
    # It is a program of its own, so the step is compiled once, whichever way its images come.
    return rest | {"image": _compiled(size)(batch["image"], batch["crop_shape"])}


@functools.cache
def _compiled(size: int) -> Callable[..., Array]:
    return devices.parallel(jax.vmap(functools.partial(_enlarged, size)))


def _enlarged(
    size: int, canvas: UInt8[Array, "side side 3"], crop_shape: Int[Array, " 2"]
) -> UInt8[Array, "size size 3"]:
    """Resizes the crop in the canvas's top left corner."""
    pixels = canvas.astype(jnp.float32)
    for axis, product in ((1, "xw,hwc->hxc"), (0, "yh,hxc->yxc")):  # Pillow rounds after each.
        weights = _weights(size, len(canvas), crop_shape[axis])
        pixels = jnp.einsum(product, weights, pixels, precision="highest")
        pixels = jnp.floor(pixels + 0.5).clip(0, 255)
    return pixels.astype(jnp.uint8)


def _weights(size: int, side: int, length: Int[Array, ""]) -> Float[Array, "size side"]:
    """Returns the matrix that stretches the first `length` of `side` pixels to `size`."""
    crop = jnp.diag((jnp.arange(side) < length).astype(jnp.float32))
    scale = (size / length)[None]
    weights = jax.image.scale_and_translate(crop, (size, side), (0,), scale, 0 * scale, "cubic")
    return weights / weights.sum(axis=1, keepdims=True)  # The filter ends at the crop's edge.
