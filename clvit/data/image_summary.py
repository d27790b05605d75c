"""Decodes images before they are learned, to summarise each and to settle the pixel range."""

import contextlib
import dataclasses
import functools
import logging
import math
import shutil
import tempfile
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from clvit.data import threads
from clvit.data.examples import Pixels, digest
from clvit.data.images import near_duplicates, pixel_ranges
from clvit.data.images.decoder import Decoding, Unreadable
from clvit.data.labelled import Classes, ImageRef
from clvit.data.spool import Spool
from clvit.errors import UserError

log = logging.getLogger(__name__)

_BLANK_LEVELS = 8  # A picture whose channels each span fewer shows nothing.
_SAMPLED_IN_A_RUN = 128
_MOST_KEPT_BYTES = 16 * 10**9  # About 20,000 photographs, for a model of 224 pixels.


@dataclasses.dataclass(frozen=True, eq=False)
class Summary:
    """What one image is like, as the model is given it.

    Attributes:
        pixel_digest: The same for files that differ only in metadata or in a lossless format.
        fingerprint: What `near_duplicates` compares.
        aspect: The long side over the short one.
        is_blank: Whether it is all of one colour, or nearly.
    """

    pixel_digest: bytes
    fingerprint: Float[np.ndarray, " width"]
    aspect: float
    is_blank: bool


def pixel_digest(pixels: Pixels) -> bytes:
    """Returns the 16 bytes by which a decoded image is known."""
    return digest(repr(pixels.shape[:2]).encode() + pixels.tobytes())


class Inspector:
    """Decodes images for their summaries, and keeps the pixels so that nothing decodes them again.

    The pixels go to a temporary file without a name. Once that is as large as it may be, or its
    disk is full, the remaining images are decoded again when they are needed.
    """

    def __init__(self, decoding: Decoding, keeps_pixels: bool = True):
        self.decoding = decoding
        self._found: dict[bytes, Summary | pixel_ranges.Unknown] = {}
        self._pixels = _KeptPixels() if keeps_pixels else None

    def inspect(self, image: ImageRef) -> Summary | pixel_ranges.Unknown:
        """Decodes an image that has its digest, unless it has done so. Any thread may call it."""
        if image.digest not in self._found:
            self._found[image.digest] = self._summary(image)
        return self._found[image.digest]

    def summaries(self, images: Sequence[ImageRef]) -> list[Summary]:
        """Returns each image's summary. Deep images settle the pixel range if it is `MEASURE`."""
        unseen = (image for image in images if image.digest not in self._found)
        for _ in threads.ahead(self.inspect, unseen, 4 * threads.cores()):
            pass
        found = [self._found[image.digest] for image in images]
        if not (deep := [own for own in found if isinstance(own, pixel_ranges.Unknown)]):
            return [own for own in found if isinstance(own, Summary)]
        self.decoding = _with_range(self.decoding, _settled_range(deep))
        self._found = {key: own for key, own in self._found.items() if isinstance(own, Summary)}
        return self.summaries(images)

    def with_pixels(self, image: ImageRef) -> ImageRef:
        """Returns the image, which from now on reads the pixels that were kept of it."""
        if not self._pixels:
            return image
        # No other part of the decoding differs between the readings of one command.
        kept = functools.partial(self._pixels.read, image.digest, self.decoding.short_side)
        return dataclasses.replace(image, decoded=kept)

    def _summary(self, image: ImageRef) -> Summary | pixel_ranges.Unknown:
        try:
            pixels = image.read(self.decoding)
        except pixel_ranges.Unknown as unknown:
            if self.decoding.pixel_range != pixel_ranges.MEASURE:
                raise
            return pixel_ranges.Unknown(
                unknown.name, unknown.extent
            )  # Its traceback holds the image.
        if self._pixels:
            self._pixels.write(image.digest, pixels)
        sides = pixels.shape[:2]
        return Summary(
            pixel_digest(pixels),
            near_duplicates.fingerprint(pixels),
            max(sides) / min(sides),
            all(np.ptp(pixels[..., channel]) < _BLANK_LEVELS for channel in range(3)),
        )


class _KeptPixels:
    """Decoded images by digest. It takes at most half of the temporary folder's free space."""

    def __init__(self) -> None:
        self._places: dict[bytes, tuple[int, tuple[int, ...]]] = {}
        self._room = 0
        with contextlib.suppress(OSError, UserError):
            self._spool = Spool()
            self._room = min(shutil.disk_usage(tempfile.gettempdir()).free // 2, _MOST_KEPT_BYTES)

    def write(self, key: bytes, pixels: Pixels) -> None:
        try:
            if self._room and self._spool.size + pixels.nbytes <= self._room:
                self._places[key] = self._spool.write(pixels.tobytes()), pixels.shape
        except UserError:
            self._room = 0

    def read(self, key: bytes, short_side: int, decoding: Decoding) -> Pixels | None:
        if key not in self._places or decoding.short_side != short_side:
            return None
        offset, shape = self._places[key]
        return np.frombuffer(self._spool.read(offset, math.prod(shape)), np.uint8).reshape(shape)


def measuring(decoding: Decoding) -> Decoding:
    """Lets an `Inspector` settle a pixel range that is still open."""
    is_open = decoding.pixel_range == pixel_ranges.AUTO
    return _with_range(decoding, pixel_ranges.MEASURE) if is_open else decoding


def summarise(images: Sequence[ImageRef], decoding: Decoding) -> list[Summary]:
    """Returns each image's summary."""
    return Inspector(measuring(decoding), keeps_pixels=False).summaries(images)


def _settled_range(deep: Sequence[pixel_ranges.Unknown]) -> str:
    extent = pixel_ranges.joined([own.extent for own in deep])
    if not (settled := pixel_ranges.evident(extent, is_whole_set=True)):
        raise pixel_ranges.Unknown(_such_as(deep), extent)
    log.info(
        "%s holds %s, so the model reads deep images in the range %s. --pixel-range sets another.",
        *(_such_as(deep), extent, settled),
    )
    return settled


def checked_for_run(classes: Classes, decoding: Decoding) -> Decoding:
    """Refuses deep images whose type is not their range, unless the config states one.

    A run is all in its config, so nothing is settled for it.
    """
    if pixel_ranges.parse(decoding.pixel_range):
        return decoding
    images = [image for own in classes.values() for image in own]
    sample = images[:: len(images) // _SAMPLED_IN_A_RUN + 1]
    deep: list[pixel_ranges.Unknown] = []
    for image in sample:
        try:
            image.read(Decoding(8, pixel_ranges.MEASURE))
        except pixel_ranges.Unknown as unknown:
            deep.append(pixel_ranges.Unknown(unknown.name, unknown.extent))
        except Unreadable:  # A listed file is named when the run comes to read it.
            continue
    if deep:
        extent = pixel_ranges.joined([own.extent for own in deep])
        evident = pixel_ranges.evident(extent, is_whole_set=True)
        if evident != pixel_ranges.as_text(pixel_ranges.of_type(extent)):
            raise UserError(
                f"{_such_as(deep)} holds {extent}. Say which are black and white, such as with "
                f"--config.pixels.range={evident or pixel_ranges.suggested(extent)}."
            )
    return decoding


def _with_range(decoding: Decoding, setting: str) -> Decoding:
    return dataclasses.replace(decoding, pixel_range=setting)


def _such_as(deep: Sequence[pixel_ranges.Unknown]) -> str:
    return f"The set of deep images, such as {deep[0].name}," if deep[1:] else deep[0].name
