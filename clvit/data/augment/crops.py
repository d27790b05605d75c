"""Crops and bicubic resizing in JAX, matching the Pillow versions in `transforms.py`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt8

from clvit.data.augment.operations import Canvas, Shape, cubic

Square = UInt8[Array, "size size 3"]
_Pair = Float[Array, " 2"]  # Vertical, then horizontal.

ATTEMPTS = 10


class Box(NamedTuple):
    """A crop box, and the range of pixels from `low` to `high` that the resize filter may read."""

    start: _Pair
    length: _Pair
    low: _Pair
    high: _Pair


def central_box(shape: Shape) -> Box:
    """Returns the largest square in the middle of the image."""
    whole = shape.astype(jnp.float32)
    side = jnp.full(2, whole.min())
    return Box((whole - side) / 2, side, jnp.zeros(2), whole)


def random_box(
    shape: Shape, least_area: float, sizes: Float[Array, "attempts 2"], place: _Pair
) -> Box:
    """Samples a crop of at least `least_area` of the image, with an aspect ratio of 3/4 to 4/3.

    The first attempt that fits is taken. If none does, the result is the `central_box`.
    """
    area = shape.prod() * (least_area + (1 - least_area) * sizes[:, 0])
    aspect = (4 / 3) ** (2 * sizes[:, 1] - 1)
    lengths = jnp.round(jnp.sqrt(jnp.stack([area / aspect, area * aspect], axis=1)))
    fits = ((lengths > 0) & (lengths <= shape[None])).all(axis=1)
    length = lengths[fits.argmax()]
    start = jnp.floor(place * (shape - length + 1))
    return jax.tree.map(
        lambda drawn, central: jnp.where(fits.any(), drawn, central),
        Box(start, length, start, start + length),
        central_box(shape),
    )


def resized(canvas: Canvas, box: Box, size: int) -> Square:
    """Brings the box to `size` by `size` pixels, with antialiasing."""
    pixels = canvas.astype(jnp.float32)
    for axis, product in ((1, "xw,hwc->hxc"), (0, "yh,hxc->yxc")):  # Pillow rounds after each.
        weights = _weights(size, len(canvas), *(pair[axis] for pair in box))
        pixels = jnp.einsum(product, weights, pixels, precision="highest")
        pixels = jnp.floor(pixels + 0.5).clip(0, 255)
    return pixels.astype(jnp.uint8)


def _weights(
    size: int, side: int, start: Array, length: Array, low: Array, high: Array
) -> Float[Array, "size side"]:
    scale = length / size
    centres = start + (np.arange(size, dtype=np.float32)[:, None] + 0.5) * scale
    pixels = np.arange(side, dtype=np.float32)[None] + 0.5
    weights = cubic((pixels - centres) / jnp.maximum(scale, 1), a=-0.5)
    weights = jnp.where((pixels > low) & (pixels < high), weights, 0)
    return weights / weights.sum(axis=1, keepdims=True)


def padded_crop(image: Square, padding: int, place: _Pair) -> Square:
    """Pads with black, and crops the original size at a place given by two uniform draws."""
    padded = jnp.pad(image, ((padding, padding), (padding, padding), (0, 0)))
    top, left = (place * (2 * padding + 1)).astype(jnp.int32)
    return jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)


def flipped(image: Square, is_flipped: Bool[Array, ""]) -> Square:
    """Mirrors the image from left to right, or leaves it."""
    return jnp.where(is_flipped, image[:, ::-1], image)
