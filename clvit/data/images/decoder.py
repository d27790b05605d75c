"""Turns an image, in a file or in memory, into the picture that a viewer shows."""

import contextlib
import dataclasses
import io
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pi_heif
from ml_collections import ConfigDict
from PIL import ExifTags, Image

from clvit.data.examples import Pixels
from clvit.data.images import bit_depth, colours, pixel_ranges
from clvit.data.images.flattening import flattened
from clvit.errors import UserError

MAX_PIXELS = 300_000_000
BACKGROUNDS = ("white", "black", "contrast")

InMemory = Image.Image | np.ndarray | bytes | IO[bytes]
Picture = Path | InMemory

# Threads take turns with images above this size, so that memory does not grow with the cores.
_LARGE_PIXELS, _one_large_image = 30_000_000, threading.Lock()

Image.init()  # Pillow's own formats go first: HEIF's plug-in would claim some AVIF files.
pi_heif.register_heif_opener()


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
        pixel_range: Which values of a deep image are black and white. See `ranges`.
        colour_profiles: Whether an ICC profile is followed.
        background: One of `BACKGROUNDS`, for what is transparent.
    """

    short_side: int
    pixel_range: str = pixel_ranges.AUTO
    colour_profiles: bool = False
    background: str = "white"

    @classmethod
    def of(cls, config: ConfigDict) -> "Decoding":
        """Returns what `config` asks for."""
        # Twice the model's size leaves a random crop enough detail, and bounds what a photo costs.
        pixels = config.pixels
        return cls(
            2 * config.model.image_size, pixels.range, pixels.colour_profiles, pixels.background
        )


def read(image: Picture, decoding: Decoding) -> Pixels:
    """Decodes a file, or an image in memory."""
    if isinstance(image, os.PathLike):
        return decode(image, decoding, str(image))
    return from_memory(image, decoding)


def decode(file: Path | IO[bytes], decoding: Decoding, name: str) -> Pixels:
    """Decodes to upright RGB, and closes `file`. Errors call it `name`.

    Raises:
        Unreadable: If it gives no picture.
        ranges.Unknown: If it is deep, and `decoding` does not settle its range.
    """
    # Pillow's own limit, which only a global sets, would refuse a 200-megapixel photograph.
    Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    with _failing_as(name), file.open("rb") if hasattr(file, "open") else file as stream:
        if deep := bit_depth.of_tiff(stream):
            return _from_deep(deep, decoding, name)
        with Image.open(stream) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (decoding.short_side, decoding.short_side))
            is_large = image.width * image.height > _LARGE_PIXELS
            turn = _one_large_image if is_large else contextlib.nullcontext()
            with turn, contextlib.closing(image):  # Closing frees its memory within the turn.
                return _from_pillow(image, decoding, name, stream)


def from_memory(image: InMemory, decoding: Decoding, name: str = "an image in memory") -> Pixels:
    """Does the same for an array, a Pillow image, or a file's bytes or open file object."""
    with _failing_as(name):
        if hasattr(image, "read"):
            image = image.read()
        if isinstance(image, bytes | bytearray | memoryview):
            return decode(io.BytesIO(image), decoding, name)
        if isinstance(image, Image.Image):
            return _from_pillow(image, decoding, name)
        values = bit_depth.of_array(image)
        if values.dtype == np.uint8:
            return _as_shown(_as_image(values), 1, None, decoding)
        if decoding.pixel_range == pixel_ranges.BY_TYPE:  # An array's type implies no range.
            decoding = dataclasses.replace(decoding, pixel_range=pixel_ranges.AUTO)
        return _from_deep(bit_depth.Deep(values), decoding, name)


@contextlib.contextmanager
def _failing_as(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Image.DecompressionBombError as error:
        raise Unreadable(name, f"it has more than {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise Unreadable(name, "it is broken, or in a format that clvit does not read") from error
    except MemoryError as error:
        raise Unreadable(name, "it is too large for the memory that is left") from error
    except Exception as error:  # Each format's decoder fails in its own way on a damaged file.
        problem = getattr(error, "strerror", None) or str(error).strip(" .\n") or "it is broken"
        raise Unreadable(name, problem) from error


def _from_pillow(
    image: Image.Image, decoding: Decoding, name: str, stream: IO[bytes] | None = None
) -> Pixels:
    profile = image.info.get("icc_profile")
    if deep := bit_depth.of_pillow(image, stream):
        deep = dataclasses.replace(deep, orientation=orientation_of(image), profile=profile)
        return _from_deep(deep, decoding, name)
    image.load()  # This turns a TIFF upright, and takes its orientation away.
    return _as_shown(image, orientation_of(image), profile, decoding)


def _from_deep(deep: bit_depth.Deep, decoding: Decoding, name: str) -> Pixels:
    image = _as_image(pixel_ranges.scaled(deep, decoding.pixel_range, name))
    return _as_shown(image, deep.orientation, deep.profile, decoding)


def _as_image(levels: bit_depth.Values) -> Image.Image:
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)


def orientation_of(image: Image.Image) -> int:
    """Returns its EXIF orientation, of which 1 is upright."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # A viewer shows a picture with damaged metadata as it is stored.
        return 1


def _as_shown(
    image: Image.Image, orientation: int, profile: bytes | None, decoding: Decoding
) -> Pixels:
    is_cmyk = image.mode == "CMYK"
    to_srgb = colours.to_srgb(profile, is_cmyk) if decoding.colour_profiles else None
    mode = "CMYK" if to_srgb and is_cmyk else "RGB"
    image = flattened(image, orientation, decoding.short_side, decoding.background, mode)
    return np.asarray(colours.converted(image, to_srgb) if to_srgb else image)
