"""Turns an image file into the picture that a viewer shows."""

from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from clvit.data.examples import Pixels
from clvit.errors import UserError

MAX_PIXELS = 300_000_000


class Unreadable(UserError):
    """A file that gives no picture. `problem` says why, without naming it."""

    def __init__(self, name: str, problem: str):
        super().__init__(name, problem)
        self.name, self.problem = name, problem

    def __str__(self) -> str:
        return f"Cannot decode {self.name}: {self.problem}. Repair or remove it."


def short_side_for(image_size: int) -> int:
    """Twice the model's size leaves a random crop enough detail, and bounds what a photo costs."""
    return 2 * image_size


def decode(file: Path | IO[bytes], short_side: int, name: str) -> Pixels:
    """Decodes to upright RGB on white, reduced until its short side is at most `short_side`."""
    # Pillow's own limit, which only a global sets, would refuse a 200-megapixel photograph.
    Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    try:
        with (
            file.open("rb") if hasattr(file, "open") else file as stream,
            Image.open(stream) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (short_side, short_side))
            return from_pillow(image, short_side)
    except Image.DecompressionBombError as error:
        raise Unreadable(name, f"it has more than {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise Unreadable(name, "it is broken, or in a format that needs a plug-in") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise Unreadable(name, getattr(error, "strerror", None) or str(error)) from error


def from_pillow(image: Image.Image, short_side: int) -> Pixels:
    """Does the same for an image that is open already."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip these to 255 instead of scaling.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    if min(image.size) > short_side:
        image = ImageOps.cover(image, (short_side, short_side), Image.Resampling.BICUBIC)
    return np.asarray(image)
