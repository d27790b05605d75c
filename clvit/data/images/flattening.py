"""Turns an open 8-bit image upright, opaque and small, without ever copying all of it."""

import numpy as np
from PIL import Image

_STRIP_PIXELS = 4_000_000
_BICUBIC, _TURN = Image.Resampling.BICUBIC, Image.Transpose
_TURNS = {  # By EXIF's orientation.
    2: _TURN.FLIP_LEFT_RIGHT,
    3: _TURN.ROTATE_180,
    4: _TURN.FLIP_TOP_BOTTOM,
    5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_270,
    7: _TURN.TRANSVERSE,
    8: _TURN.ROTATE_90,
}
_SIDEWAYS, _BOTTOM_FIRST = (5, 6, 7, 8), (3, 4, 7, 8)


def flattened(
    image: Image.Image, orientation: int, short_side: int, background: str, mode: str = "RGB"
) -> Image.Image:
    """Returns the image upright, in `mode`, and reduced to at most `short_side`.

    What is transparent shows the `background`: "white", "black", or "contrast", which is white
    unless the picture would all but vanish on it.
    """
    if background != "contrast":
        return _in_strips(image, orientation, short_side, background, mode)
    on_white = _in_strips(image, orientation, short_side, "white", mode)
    if not image.has_transparency_data or _contrast(on_white) > 16:
        return on_white
    on_black = _in_strips(image, orientation, short_side, "black", mode)
    return on_black if _contrast(on_black) > 5 * _contrast(on_white) + 1 else on_white


def _contrast(image: Image.Image) -> float:
    return float(np.asarray(image).std(axis=(0, 1)).max())


def _in_strips(
    image: Image.Image, orientation: int, short_side: int, background: str, mode: str
) -> Image.Image:
    """Pillow resizes rows and then columns, so narrowing strip by strip gives the same pixels."""
    width, height = image.size[::-1] if orientation in _SIDEWAYS else image.size
    size = (width, height)
    if min(size) > short_side:
        long_side = round(max(size) / min(size) * short_side)
        size = (long_side, short_side) if width > height else (short_side, long_side)
    narrowed, rows = Image.new(mode, (size[0], height)), max(1, _STRIP_PIXELS // width)
    for top in range(0, height, rows):
        strip = _upright_rows(image, orientation, top, min(top + rows, height), height)
        if strip.has_transparency_data:
            behind = Image.new("RGBA", strip.size, background)
            strip = Image.alpha_composite(behind, strip.convert("RGBA"))
        narrowed.paste(strip.convert(mode).resize((size[0], strip.height), _BICUBIC), (0, top))
    return narrowed.resize(size, _BICUBIC)


def _upright_rows(
    image: Image.Image, orientation: int, top: int, bottom: int, height: int
) -> Image.Image:
    if orientation in _BOTTOM_FIRST:
        top, bottom = height - bottom, height - top
    is_sideways = orientation in _SIDEWAYS
    strip = image.crop(
        (top, 0, bottom, image.height) if is_sideways else (0, top, image.width, bottom)
    )
    return strip.transpose(_TURNS[orientation]) if orientation in _TURNS else strip
