"""Looks at images before they are learned: for the range of deep ones, and for what they show."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import Float

from clvit.data import copies, ranges
from clvit.data.examples import Pixels, digest
from clvit.data.images import Decoding, Unreadable
from clvit.data.labelled import Classes, ImageRef
from clvit.errors import UserError

log = logging.getLogger(__name__)

_BLANK_LEVELS = 8  # A picture whose channels each span fewer shows nothing.
_SAMPLED_IN_A_RUN = 128


@dataclasses.dataclass(frozen=True, eq=False)
class Look:
    """What one image is like, as the model is given it.

    Attributes:
        pixel_digest: The same for files that differ only in metadata or in a lossless format.
        fingerprint: What `copies` compares.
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


def look_at(images: Sequence[ImageRef], decoding: Decoding) -> tuple[list[Look], str]:
    """Returns each image's look, and the pixel range, which deep images settle if it is `AUTO`."""
    is_open = decoding.pixel_range == ranges.AUTO
    found = _each(images, _with_range(decoding, ranges.MEASURE) if is_open else decoding)
    if deep := [own for own in found if isinstance(own, ranges.Unknown)]:
        extent = ranges.joined([own.extent for own in deep])
        if not (settled := ranges.evident(extent, is_whole_set=True)):
            raise ranges.Unknown(_such_as(deep), extent)
        log.info(
            "%s holds %s, so the model reads deep images in the range %s. --pixel-range sets "
            "another.",
            _such_as(deep),
            extent,
            settled,
        )
        decoding = _with_range(decoding, settled)
        places = [place for place, own in enumerate(found) if isinstance(own, ranges.Unknown)]
        for place, look in zip(places, _each([images[k] for k in places], decoding), strict=True):
            found[place] = look
    return [own for own in found if isinstance(own, Look)], decoding.pixel_range


def checked_for_run(classes: Classes, decoding: Decoding) -> Decoding:
    """Refuses deep images whose type is not their range, unless the config states one.

    A run is all in its config, so nothing is settled for it.
    """
    if ranges.parse(decoding.pixel_range):
        return decoding
    images = [image for own in classes.values() for image in own]
    sample = images[:: len(images) // _SAMPLED_IN_A_RUN + 1]
    deep: list[ranges.Unknown] = []
    for image in sample:
        try:
            image.read(Decoding(8, ranges.MEASURE))
        except ranges.Unknown as unknown:
            deep.append(ranges.Unknown(unknown.name, unknown.extent))
        except Unreadable:  # A listed file is named when the run comes to read it.
            continue
    if deep:
        extent = ranges.joined([own.extent for own in deep])
        evident = ranges.evident(extent, is_whole_set=True)
        if evident != ranges.as_text(ranges.of_type(extent)):
            raise UserError(
                f"{_such_as(deep)} holds {extent}. Say which are black and white, such as with "
                f"--config.pixels.range={evident or ranges.suggested(extent)}, which is a run's "
                "--pixel-range."
            )
    return _with_range(decoding, ranges.BY_TYPE)


def _with_range(decoding: Decoding, setting: str) -> Decoding:
    return dataclasses.replace(decoding, pixel_range=setting)


def _such_as(deep: Sequence[ranges.Unknown]) -> str:
    return f"The set of deep images, such as {deep[0].name}," if deep[1:] else deep[0].name


def _each(images: Sequence[ImageRef], decoding: Decoding) -> list[Look | ranges.Unknown]:
    def look(image: ImageRef) -> Look | ranges.Unknown:
        try:
            pixels = image.read(decoding)
        except ranges.Unknown as unknown:
            if decoding.pixel_range != ranges.MEASURE:
                raise
            return ranges.Unknown(unknown.name, unknown.extent)  # Its traceback holds the image.
        sides = pixels.shape[:2]
        return Look(
            pixel_digest(pixels),
            copies.fingerprint(pixels),
            max(sides) / min(sides),
            all(np.ptp(pixels[..., channel]) < _BLANK_LEVELS for channel in range(3)),
        )

    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as threads:
        return [*threads.map(look, images)]
