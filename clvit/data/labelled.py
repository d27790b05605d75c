"""Labelled images as plain data, whether they are files, members of an archive or in memory."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from clvit.data import images
from clvit.data.examples import Examples, Pixels, digest


@dataclasses.dataclass(frozen=True, eq=False)
class ImageRef:
    """One image, not decoded.

    Attributes:
        name: Its path, or its place among images in memory.
        origin: A file or an archive's member, or else a function that gives the image in memory.
        digest: The 16 bytes by which it is known. Empty until a scan has read it.
    """

    name: str
    origin: Path | Callable[[], images.InMemory]
    digest: bytes = b""

    def picture(self) -> images.Picture:
        """Returns what `images.read` takes."""
        return self.origin if isinstance(self.origin, os.PathLike) else self.origin()

    def read(self, decoding: images.Decoding) -> Pixels:
        """Decodes it, or raises `images.Unreadable`."""
        if isinstance(self.origin, os.PathLike):
            return images.decode(self.origin, decoding, self.name)
        try:
            picture = self.origin()
        except OSError as error:  # A data set may open its files only now.
            raise images.Unreadable(self.name, error.strerror or str(error)) from error
        return images.from_memory(picture, decoding, self.name)

    def identify(self) -> bytes:
        """Returns its digest: that of its file's bytes, or of its pixels if it has no file."""
        if self.digest:
            return self.digest
        picture = self.picture()
        if isinstance(self.origin, os.PathLike):
            return digest(self.origin.read_bytes())
        if isinstance(picture, bytes):
            return digest(picture)
        meaning = _meaning(picture) if isinstance(picture, Image.Image) else ""
        if isinstance(picture, Image.Image) and picture.palette:  # Its array holds only indices.
            picture = picture.convert("RGBA")
        pixels = np.asarray(picture)
        return digest(f"{pixels.shape} {pixels.dtype}{meaning}".encode() + pixels.tobytes())


def _meaning(image: Image.Image) -> str:
    """Returns what makes it decode otherwise than its array would, which is mostly nothing."""
    shown = images.orientation_of(image), image.info.get("icc_profile")
    is_as_array = shown == (1, None) and image.mode not in ("CMYK", "HSV", "LAB", "YCbCr")
    return "" if is_as_array else repr((image.mode, *shown))


# Each class's images, by the class's name.
Classes = dict[str, list[ImageRef]]


@dataclasses.dataclass(frozen=True)
class Split:
    """Where the images to learn, or those to score on, are said to be. None has been opened.

    Attributes:
        name: Its folder or its table, for messages.
        classes: By class, folders whose images all belong to it, or single images.
        warnings: What to tell the user if this split is used.
        skipped: How many images those leave out.
    """

    name: str
    classes: Mapping[str, Sequence[Path | ImageRef]]
    warnings: tuple[str, ...] = ()
    skipped: int = 0


@dataclasses.dataclass(frozen=True)
class Source:
    """How a folder, an archive, a table or data in memory was understood.

    Attributes:
        name: What the user gave.
        reading: Where the labels come from, as words that follow "Reading".
        train: The images to learn.
        test: Those to score on, if it sets any apart.
        warnings: Other possible readings, and what this one leaves out.
    """

    name: str
    reading: str
    train: Split
    test: Split | None = None
    warnings: tuple[str, ...] = ()


def as_examples(
    classes: Classes, class_names: Sequence[str | None], decoding: images.Decoding
) -> Examples:
    """Makes examples of each class's images, which are decoded when they are read."""
    by_label = [classes.get(name or "", []) for name in class_names]
    found = [image for own in by_label for image in own]
    return Examples(
        lambda i: found[i].read(decoding),
        np.repeat(np.arange(len(class_names), dtype=np.int32), [len(own) for own in by_label]),
        lambda i: found[i].identify(),
    )
