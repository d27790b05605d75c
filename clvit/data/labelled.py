"""Labelled images as plain data, whether they are files, members of an archive or in memory."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from clvit.data.examples import Examples, Pixels, digest
from clvit.data.images import decoder


class Changed(decoder.Unreadable):
    """A file that no longer has the bytes by which it is known."""

    def __str__(self) -> str:
        return f"Cannot use {self.name}: {self.problem}. Repeat the command."


@dataclasses.dataclass(frozen=True, eq=False)
class ImageRef:
    """One image, not decoded.

    Attributes:
        name: Its path, or its place among images in memory.
        origin: A file or an archive's member, or else a function that gives the image in memory.
        digest: The 16 bytes by which it is known. Empty until a scan has read it.
        file_digest: That of the bytes that the scan read. No other bytes are ever decoded for it.
            A copy that differs only in metadata has its own, and its original's `digest`.
        stamp: Changes whenever its file does. See `scans`.
        decoded: Returns its pixels under a decoding, if they were kept from an earlier reading.
        group: A digest of the scene or patient that it belongs to, if a table says so.
        pages: More than 1 if a scan found a TIFF of several pages. Only the first is decoded.
    """

    name: str
    origin: Path | Callable[[], decoder.InMemory]
    digest: bytes = b""
    file_digest: bytes = b""
    stamp: bytes = b""
    decoded: Callable[[decoder.Decoding], Pixels | None] | None = None
    group: bytes = b""
    pages: int = 1

    def picture(self) -> decoder.Picture:
        """Returns what `images.read` takes."""
        return self.origin if isinstance(self.origin, os.PathLike) else self.origin()

    def read(self, decoding: decoder.Decoding) -> Pixels:
        """Decodes it, or raises `images.Unreadable`."""
        if self.decoded and (pixels := self.decoded(decoding)) is not None:
            return pixels
        if isinstance(self.origin, os.PathLike) and not self.file_digest:
            return decoder.decode(self.origin, decoding, self.name)
        content = self.content()
        if self.file_digest and isinstance(content, bytes) and digest(content) != self.file_digest:
            raise Changed(self.name, "it has changed since this command first read it")
        return decoder.from_memory(content, decoding, self.name)

    def content(self) -> decoder.InMemory:
        """Returns its file's bytes or its image in memory, or raises `images.Unreadable`."""
        try:  # A data set may open its files only now.
            origin = self.origin
            return origin.read_bytes() if isinstance(origin, os.PathLike) else origin()
        except OSError as error:
            raise decoder.Unreadable(self.name, error.strerror or str(error)) from error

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
    shown = decoder.orientation_of(image), image.info.get("icc_profile")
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
        warnings: What this reading leaves out.
        layout: The `--layout` that reads its folders in this way, or "" under `--label`.
    """

    name: str
    reading: str
    train: Split
    test: Split | None = None
    warnings: tuple[str, ...] = ()
    layout: str = "classes"


def as_examples(
    classes: Classes, class_names: Sequence[str | None], decoding: decoder.Decoding
) -> Examples:
    """Makes examples of each class's images, which are decoded when they are read."""
    by_label = [classes.get(name or "", []) for name in class_names]
    found = [image for own in by_label for image in own]
    return Examples(
        lambda i: found[i].read(decoding),
        np.repeat(np.arange(len(class_names), dtype=np.int32), [len(own) for own in by_label]),
        lambda i: found[i].identify(),
    )
