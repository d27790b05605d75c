"""Turns an image file into the picture that a viewer shows."""

from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from clvit.data.examples import Pixels
from clvit.errors import UserError

UNREADABLE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


def decode(file: Path | IO[bytes], short_side: int, name: str) -> Pixels:
    """Decodes to upright RGB on white, reduced until its short side is at most `short_side`."""
    try:
        with Image.open(file) as opened:
            opened.draft(None, (short_side, short_side))
            image = _as_rgb(ImageOps.exif_transpose(opened))
    except UNREADABLE as error:
        raise UserError(f"Cannot decode {name}: {error}. Repair or remove it.") from error
    if min(image.size) > short_side:
        image = ImageOps.cover(image, (short_side, short_side), Image.Resampling.BICUBIC)
    return np.asarray(image)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # `convert` would clip these to 255 instead of scaling.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
