"""The operations of RandAugment and AutoAugment in JAX, to within one grey level of Pillow.

An image lies in the top left corner of a canvas, and `shape` is its height and width. Each
operation is a lookup table, a blend or an affine warp, so a batch needs only those three
computations whichever operations its images drew.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from clvit.data.augment import autoaugment, randaugment

Canvas = UInt8[Array, "side side 3"]
Shape = Int[Array, " 2"]
_Number = Float[Array, ""]
_Index = Int[Array, ""]
_Pixels = Int[Array, "side side 3"]
_Table = Int[Array, "256 3"]

NAMES = ("identity", *autoaugment.OPERATIONS)
_LEVELS = np.arange(256, dtype=np.int32)[:, None]
# Pillow truncates. This keeps a whole number from falling a level through rounding in float32.
_MARGIN = 1e-3


def apply(canvas: Canvas, shape: Shape, operation: _Index, strength: _Number) -> Canvas:
    """Applies `NAMES[operation]` at a strength in [-1, 1]."""
    pixels = canvas.astype(jnp.int32)
    table = _table(pixels, shape, operation, strength)
    by_table = table[pixels, np.arange(3)[None, None]]
    is_color = _is(operation, "color")
    degenerate = jnp.where(is_color, _grey(pixels), _smoothed(pixels, shape))
    by_blend = _enhanced(pixels, degenerate, strength)
    by_warp = _warped(canvas, shape, _matrix(shape, operation, strength))
    is_warp = _is(operation, "rotate", "shear_x", "shear_y", "translate_x", "translate_y")
    is_blend = is_color | _is(operation, "sharpness")
    return jnp.where(is_warp, by_warp, jnp.where(is_blend, by_blend, by_table)).astype(jnp.uint8)


def _is(operation: _Index, *names: str) -> Bool[Array, ""]:
    found = operation == NAMES.index(names[0])
    return found | _is(operation, *names[1:]) if names[1:] else found


def _table(pixels: _Pixels, shape: Shape, operation: _Index, strength: _Number) -> _Table:
    """Returns each channel's lookup table, which is the identity for a blend or a warp."""
    size, levels = jnp.abs(strength), jnp.asarray(_LEVELS)
    is_inside = _inside(len(pixels), shape, margin=0)
    channels = np.arange(3)[None, None]
    histogram = jnp.zeros((256, 3), jnp.int32).at[pixels, channels].add(is_inside.astype(jnp.int32))
    mean_grey = ((_grey(pixels) * is_inside).sum() / shape.prod() + 0.5).astype(jnp.int32)

    def without_bits(count: _Number) -> Array:
        return levels >> count.astype(jnp.int32) << count.astype(jnp.int32)

    tables = {
        "autocontrast": _autocontrast(histogram),
        "equalize": _equalize(histogram),
        "invert": 255 - levels,
        "posterize": without_bits(4 + jnp.floor(4 * size)),
        "mild_posterize": without_bits(jnp.round(4 * size)),
        "solarize": jnp.where(levels < 256 - jnp.floor(256 * size), levels, 255 - levels),
        "solarize_add": levels + (levels < 128) * (110 * size).astype(jnp.int32),
        "contrast": _enhanced(levels, mean_grey, strength),
        "brightness": _enhanced(levels, jnp.int32(0), strength),
    }
    table = levels
    for name, own in tables.items():
        table = jnp.where(_is(operation, name), own, table)
    return table


def _autocontrast(histogram: _Table) -> _Table:
    """Stretches each channel from its lowest level to its highest."""
    low = jnp.where(histogram > 0, _LEVELS, 255).min(axis=0, keepdims=True)
    high = jnp.where(histogram > 0, _LEVELS, 0).max(axis=0, keepdims=True)
    stretched = ((_LEVELS - low) * 255 // jnp.maximum(high - low, 1)).clip(0, 255)
    return jnp.where(high > low, stretched, _LEVELS)


def _equalize(histogram: _Table) -> _Table:
    """Equalises the histogram as Pillow does, which leaves the highest level out of the count."""
    below = jnp.cumsum(histogram, axis=0) - histogram
    step = jnp.where(histogram > 0, below, 0).max(axis=0, keepdims=True) // 255
    return jnp.where(step > 0, ((below + step // 2) // jnp.maximum(step, 1)).clip(max=255), _LEVELS)


def _enhanced(pixels: Array, degenerate: Array, strength: _Number) -> Array:
    """Moves the pixels towards or away from a `degenerate` image, as `ImageEnhance` does."""
    blend = degenerate + (1 + 0.9 * strength) * (pixels - degenerate)
    return blend.clip(0, 255).astype(jnp.int32)


def _grey(pixels: _Pixels) -> Int[Array, "side side 1"]:
    """Returns the ITU-R 601 luma, in Pillow's fixed-point arithmetic."""
    red, green, blue = jnp.split(pixels, 3, axis=-1)
    return (19595 * red + 38470 * green + 7471 * blue + 0x8000) >> 16


def _smoothed(pixels: _Pixels, shape: Shape) -> _Pixels:
    """Averages 3 by 3 pixels, with five times the weight in the middle. The border stays."""
    side, padded = len(pixels), jnp.pad(pixels, ((1, 1), (1, 1), (0, 0)))
    total = sum(padded[y : y + side, x : x + side] for y, x in np.ndindex(3, 3)) + 4 * pixels
    return jnp.where(_inside(side, shape, margin=1), (total + 6) // 13, pixels)


def _inside(side: int, shape: Shape, margin: int) -> Bool[Array, "side side 1"]:
    rows, columns = ((np.arange(side) >= margin) & (np.arange(side) < n - margin) for n in shape)
    return rows[:, None, None] & columns[None, :, None]


def _matrix(shape: Shape, operation: _Index, strength: _Number) -> tuple[_Number, ...]:
    """Returns (a, b, c, d, e, f): the pixel at (x, y) comes from (ax + by + c, dx + ey + f)."""
    height, width = shape

    def amount(name: str, most: float) -> _Number:
        return jnp.where(_is(operation, name), most * strength, 0)

    angle = -amount("rotate", np.pi / 6)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    shift_x = (width - cos * width - sin * height) / 2 + amount("translate_x", 0.45) * width
    shift_y = (height + sin * width - cos * height) / 2 + amount("translate_y", 0.45) * height
    return cos, sin + amount("shear_x", 0.3), shift_x, amount("shear_y", 0.3) - sin, cos, shift_y


def _warped(canvas: Canvas, shape: Shape, matrix: tuple[_Number, ...]) -> _Pixels:
    """Resamples bicubically, and fills what comes from outside the image."""
    (a, b, c, d, e, f), (height, width) = matrix, shape
    y, x = jnp.indices(canvas.shape[:2], jnp.float32) + 0.5
    x, y = a * x + b * y + c, d * x + e * y + f
    (rows, row_weights), (columns, column_weights) = _taps(y, height), _taps(x, width)
    neighbours = canvas[rows[..., :, None], columns[..., None, :]]
    weights = row_weights[..., :, None, None] * column_weights[..., None, :, None]
    values = ((weights * neighbours).sum(axis=(2, 3)) + _MARGIN).clip(0, 255).astype(jnp.int32)
    is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    return jnp.where(is_inside[..., None], values, np.array([[randaugment.FILL]], np.int32))


def _taps(
    position: Float[Array, "side side"], length: _Index
) -> tuple[Int[Array, "side side 4"], Float[Array, "side side 4"]]:
    """Returns the four nearest pixels on one axis, and their weights."""
    centre = position[..., None] - 0.5
    taps = jnp.floor(centre) + np.arange(-1, 3, dtype=np.float32)[None, None]
    return taps.astype(jnp.int32).clip(0, length - 1), cubic(taps - centre, a=-1)


def cubic(distance: Float[Array, "*shape"], a: float) -> Float[Array, "*shape"]:
    """Keys's cubic kernel. Pillow warps with a = -1, and resizes with a = -0.5."""
    x = jnp.abs(distance)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    return jnp.where(x < 1, near, jnp.where(x < 2, far, 0))
