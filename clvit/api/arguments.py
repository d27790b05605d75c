"""Turns the arguments of `Model`'s methods into paths, sources and pictures."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from clvit.data.images.decoder import InMemory, Picture
from clvit.data.labelled import ImageRef, Source
from clvit.data.sources import archives, reader
from clvit.data.sources.hints import Hints
from clvit.errors import UserError
from clvit.storage import files

AnyPath = str | os.PathLike[str]
AnyImage = AnyPath | InMemory
AnySource = AnyPath | Iterable[Any]
PixelRange = str | tuple[float, float] | None


def as_path(given: AnyPath) -> Path:
    """Refuses an empty path, as from an unset variable. It would mean the current folder."""
    if not os.fspath(given).strip():
        raise UserError('A path cannot be empty. For the current folder, give ".".')
    return files.as_path(given)


def as_hints(layout: str, *others: AnyPath | int | None) -> Hints:
    """Takes them in the order of their fields. None is no hint."""
    return Hints(layout, *("" if value is None else str(value) for value in others))


def as_sources(
    given: AnySource, labels: Iterable[Any] | None, hints: Hints, known: Collection[str]
) -> list[Source]:
    """Opens one source, or each in a list of paths that has no `labels`."""
    several = given if labels is None and isinstance(given, list | tuple) else ()
    if several and all(isinstance(one, str | os.PathLike) for one in several):
        return [as_source(one, None, hints, known) for one in several]
    return [as_source(given, labels, hints, known)]


def as_source(
    given: AnySource, labels: Iterable[Any] | None, hints: Hints, known: Collection[str]
) -> Source:
    """Opens labelled images, on the disk or in memory. `known` has the model's class names."""
    if labels is not None:
        return reader.source_in_memory(each_image(given), labels, hints)
    if isinstance(given, str | os.PathLike):
        return reader.source_at(as_path(given), hints, known)
    return reader.source_in_memory(given, None, hints)


def each_image(images: AnyImage | Iterable[AnyImage]) -> Iterable[Any]:
    """Tells one image from several."""
    if isinstance(images, str | os.PathLike | bytes | bytearray | memoryview | Image.Image):
        return [images]
    if hasattr(images, "read"):  # A file object would iterate over its lines.
        return [images]
    if hasattr(images, "shape") and len(images.shape) > 1:  # A column of paths has a shape too.
        is_one = len(images.shape) == 2 or (len(images.shape) == 3 and images.shape[-1] <= 4)
        return [np.asarray(images)] if is_one else np.asarray(images)
    if isinstance(images, Iterator):  # It is read ahead, and a camera fills one frame again.
        return (one.copy() if isinstance(one, np.ndarray) else one for one in images)
    return images


def as_paths(images: AnyImage | Iterable[AnyImage]) -> list[Path]:
    """Refuses images that are not files."""
    given = [*each_image(images)]
    if not all(isinstance(one, str | os.PathLike) for one in given):
        raise UserError("Only files can be put into folders. Give the images' paths.")
    return [*map(as_path, given)]


def as_folder(path: AnyPath | None) -> Path | None:
    """Lets None through, for a folder that was not asked for."""
    return None if path is None else as_path(path)


def as_target(place: int, image: AnyImage) -> Path | ImageRef:
    """Returns what `forget` is to look for. An image in memory is named by its `place`."""
    if isinstance(image, Path) and not image.parts:  # There is no telling Path("") from Path(".").
        raise UserError("The path is empty. To forget the current folder, give its full path.")
    if isinstance(image, str | os.PathLike):
        return as_path(image)
    content = image.read() if hasattr(image, "read") else image
    return ImageRef(f"images[{place}]", lambda: content)


def as_pictures(images: AnyImage | Iterable[AnyImage]) -> Iterator[Picture]:
    """Yields each image in memory as it is, and each path, which may be a folder's."""
    return (
        as_path(one) if isinstance(one, str | os.PathLike) else one for one in each_image(images)
    )


def as_picture(image: AnyImage) -> Picture:
    """Refuses a folder or an archive, which would give several answers for one argument."""
    if not isinstance(image, str | os.PathLike):
        return image
    if (path := as_path(image)).is_dir() or archives.is_named_as_archive(path):
        raise UserError(
            f"{path} is a folder or an archive. Give its files, so that answers line up with them."
        )
    return path
