"""Turns an image file into the picture that a viewer shows."""

import contextlib
import dataclasses
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from ml_collections import ConfigDict
from PIL import Image, ImageOps

from clvit.data.examples import Pixels
from clvit.errors import UserError

MAX_PIXELS = 300_000_000

InMemory = Image.Image | np.ndarray | bytes | IO[bytes]
Picture = Path | InMemory


class Unreadable(UserError):
    """A file that gives no picture. `problem` says why, without naming it."""

    def __init__(self, name: str, problem: str):
        super().__init__(name, problem)
        self.name, self.problem = name, problem

    def __str__(self) -> str:
        return f"Cannot decode {self.name}: {self.problem}. Repair or remove it."


@dataclasses.dataclass(frozen=True)
class Decoding:
    """All that decides which pixels an image becomes.

    Attributes:
        short_side: A larger picture is reduced until its short side is this long.
    """

    short_side: int

    @classmethod
    def of(cls, config: ConfigDict) -> "Decoding":
        """Returns what `config` asks for."""
        # Twice the model's size leaves a random crop enough detail, and bounds what a photo costs.
        return cls(2 * config.model.image_size)


def read(image: Picture, decoding: Decoding) -> Pixels:
    """Decodes a file, or an image in memory."""
    if isinstance(image, os.PathLike):
        return decode(image, decoding, str(image))
    return from_memory(image, decoding)


def decode(file: Path | IO[bytes], decoding: Decoding, name: str) -> Pixels:
    """Decodes to upright RGB. It closes `file`, and raises `Unreadable` under `name`."""
    # Pillow's own limit, which only a global sets, would refuse a 200-megapixel photograph.
    Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    with (
        _failing_as(name),
        file.open("rb") if hasattr(file, "open") else file as stream,
        Image.open(stream) as image,
    ):
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.draft(None, (decoding.short_side, decoding.short_side))
        return _as_shown(image, decoding)


def from_memory(image: InMemory, decoding: Decoding, name: str = "an image in memory") -> Pixels:
    """Does the same for an array, a Pillow image, or a file's bytes or open file object."""
    with _failing_as(name):
        if hasattr(image, "read"):
            image = image.read()
        if isinstance(image, bytes | bytearray | memoryview):
            return decode(io.BytesIO(image), decoding, name)
        return _as_shown(image if isinstance(image, Image.Image) else _from_array(image), decoding)


@contextlib.contextmanager
def _failing_as(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Image.DecompressionBombError as error:
        raise Unreadable(name, f"it has more than {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise Unreadable(name, "it is broken, or in a format that needs a plug-in") from error
    except Exception as error:  # Each format's decoder fails in its own way on a damaged file.
        raise Unreadable(name, getattr(error, "strerror", None) or str(error)) from error


def _from_array(array: np.ndarray) -> Image.Image:
    pixels = np.asarray(array)
    if (
        pixels.dtype != np.uint8
        or not pixels.size
        or pixels.shape[2:] not in ((), (1,), (3,), (4,))
        or pixels.ndim < 2
    ):
        raise UserError(
            "An image array must be uint8, of shape [height, width] or [height, width, 1, 3 or 4]; "
            f"got {pixels.dtype} of shape {list(pixels.shape)}."
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _as_shown(image: Image.Image, decoding: Decoding) -> Pixels:
    short_side = decoding.short_side
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip these to 255 instead of scaling.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    if min(image.size) > short_side:
        image = ImageOps.cover(image, (short_side, short_side), Image.Resampling.BICUBIC)
    return np.asarray(image)
