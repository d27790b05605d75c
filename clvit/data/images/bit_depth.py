"""Reads the values of an image that has more than 8 bits a channel, before any scaling.

Pillow keeps only the top 8 bits of such colour images, and opens few kinds of TIFF.
"""

import contextlib
import dataclasses
import io
from typing import IO

import einops
import numpy as np
from jaxtyping import Real
from PIL import ExifTags, Image

from clvit.errors import UserError

MAX_BYTES = 600_000_000  # Of one image's values.

Values = Real[np.ndarray, "height width channels"]

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_MAGIC, _PNG_DEPTH_AT = b"\x89PNG", 24


@dataclasses.dataclass(frozen=True)
class Deep:
    """An image's values as stored.

    Attributes:
        values: Grey or RGB, and then alpha if there are 2 or 4 channels.
        top: The value of white, if the file states one below what its type can hold.
        is_negative: Whether the lowest value stands for white.
        orientation: EXIF's.
        profile: The ICC profile.
    """

    values: Values
    top: int | None = None
    is_negative: bool = False
    orientation: int = 1
    profile: bytes | None = None

    @property
    def colours(self) -> Values:
        """The values without alpha."""
        return self.values[..., : 1 if self.values.shape[2] < 3 else 3]


def of_tiff(stream: IO[bytes]) -> Deep | None:
    """Returns the first page of a deep grey or RGB TIFF, and None for any other file."""
    if _head(stream)[:4] not in _TIFF_MAGIC:
        return None
    import tifffile  # Few people have such files, and it is slow to import.

    with tifffile.TiffFile(stream, name="image") as file:
        page, kinds = file.pages.first, tifffile.PHOTOMETRIC
        is_grey_or_rgb = page.photometric in (kinds.MINISWHITE, kinds.MINISBLACK, kinds.RGB)
        if np.max(page.bitspersample) <= 8 or not is_grey_or_rgb:
            return None
        _refuse_too_large(page.nbytes)
        bands, has_alpha = page.samplesperpixel, any(page.extrasamples[-1:])
        if page.photometric == kinds.RGB and not has_alpha:
            bands = 3  # Viewers leave out the others, such as near infrared.
        if bands - has_alpha not in (1, 3):
            raise ValueError(f"it has {bands} bands, and clvit reads grey or RGB")
        # Bands are stored plane by plane or pixel by pixel. The other axis has length 1.
        stored = page.asarray(squeeze=False)[:, 0]
        values = einops.rearrange(stored, "plane height width band -> height width (plane band)")
        is_packed = page.bitspersample < 8 * values.itemsize
        return Deep(
            values[..., :bands],
            top=2**page.bitspersample - 1 if is_packed else None,
            is_negative=page.photometric == kinds.MINISWHITE,
            orientation=page.tags.valueof(ExifTags.Base.Orientation, 1),
            profile=page.iccprofile,
        )


def count_pages(content: bytes) -> int:
    """Returns how many full-size pages a TIFF has, up to 2. Any other file has 1."""
    if content[:4] not in _TIFF_MAGIC:
        return 1
    import tifffile

    # The first page has decoded already, so damage behind it is no reason to fail.
    with contextlib.suppress(Exception), tifffile.TiffFile(io.BytesIO(content)) as file:
        later = file.pages[1:16]
        return 1 + any(not (page.aspage().is_reduced or page.aspage().is_mask) for page in later)
    return 1


def of_pillow(image: Image.Image, stream: IO[bytes] | None = None) -> Deep | None:
    """Returns the values of an open image, or None if it has 8 bits. `stream` is its file."""
    head = _head(stream) if stream else b""
    if stream and head.startswith(_PNG_MAGIC) and head[_PNG_DEPTH_AT] == 16:
        import imagecodecs

        _refuse_too_large(2 * image.width * image.height * len(image.getbands()))
        return Deep(np.atleast_3d(imagecodecs.png_decode(stream.read())))
    if not image.mode.startswith(("I", "F")):
        return None
    _refuse_too_large(4 * image.width * image.height)
    # A PGM states its greatest value. Pillow tells it only to the decoder, which makes it 65535.
    tiles = getattr(image, "tile", ())
    top = next((tile.args[-1] for tile in tiles if tile.codec_name.startswith("ppm")), 65535)
    values = np.atleast_3d(np.asarray(image))
    if top == 65535:
        return Deep(values)
    return Deep(np.rint(values * np.float32(top / 65535)).astype(np.int32), top)


def of_array(array: np.ndarray) -> Values:
    """Returns the array with an axis of channels, or raises if it is no image."""
    values = np.asarray(array)
    has_shape = values.ndim in (2, 3) and values.size and np.atleast_3d(values).shape[2] <= 4
    if values.dtype.kind not in "buif" or not has_shape:
        raise UserError(
            "An image array must hold numbers, in the shape [height, width] or [height, width, "
            f"1 to 4 channels]; got {values.dtype} of shape {list(values.shape)}."
        )
    return np.atleast_3d(values * np.uint8(255) if values.dtype == bool else values)


def _head(stream: IO[bytes]) -> bytes:
    stream.seek(0)
    head = stream.read(32)
    stream.seek(0)
    return head


def _refuse_too_large(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"its values take more than {MAX_BYTES // 10**6} MB")
