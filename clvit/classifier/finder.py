"""Reads a model's images again, from where it learned them."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path

from clvit.classifier.image_table import ImageTable
from clvit.data.examples import digest
from clvit.data.labelled import ImageRef
from clvit.data.sources import archives
from clvit.errors import UserError
from clvit.storage import files


class Finder:
    """Finds the images of one table. It opens each archive once."""

    def __init__(self, images: ImageTable):
        self._images, self._enter = images, functools.cache(archives.enter)

    def image(self, row: int) -> ImageRef:
        """Returns the image. Reading it fails if its file is gone, or has other content now."""
        name, key = self._images.paths[row] or "a learned image", self._images.keys[row]
        return ImageRef(name, functools.partial(self._content, row), key)

    def readable(self, row: int, given: Mapping[bytes, ImageRef]) -> ImageRef | None:
        """Returns the image if it is among those `given`, by digest, or is still in its place."""
        if (key := self._images.keys[row]) in given:
            return given[key]
        return image if is_there(image := self.image(row)) else None

    def _content(self, row: int) -> bytes:
        if text := self._images.paths[row]:
            if archive := archives.around(path := files.as_path(text)):
                path = self._enter(archive) / str(Path(path).relative_to(archive))
            if digest(content := path.read_bytes()) == self._images.keys[row]:
                return content
        raise FileNotFoundError("it is not where it was learned")


def is_there(image: ImageRef) -> bool:
    """Whether an image from a `Finder` can still be read."""
    with contextlib.suppress(OSError, UserError):
        return bool(image.picture())
    return False
