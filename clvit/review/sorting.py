"""Copies or links images into a folder for each label. It replaces nothing and moves nothing."""

import hashlib
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from clvit.data.sources import archives
from clvit.data.sources.placeholders import folder_names, numbered
from clvit.errors import UserError
from clvit.storage import files

log = logging.getLogger(__name__)


class Sorter:
    """Notes predictions, and sorts their images once all are made: `out` may lie among them.

    With no `out` it does nothing.
    """

    def __init__(self, out: Path | None, paths: Iterable[Path], link: bool):
        self._out, self._link, self._noted = out, link, list[tuple[Path, str]]()
        if out:
            prepare(out, paths, link)
        elif link:
            raise UserError("Links need a folder to go into. Add --sort-into=DIR.")

    def note(self, image: Path, label: str) -> None:
        """Takes an image's label, which is empty if it is unknown."""
        if self._out:
            self._noted.append((image, label))

    def finish(self, classes: Iterable[str]) -> None:
        """Copies or links them."""
        if self._out:
            folders = folder_names(classes)
            place(((image, folders[label]) for image, label in self._noted), self._out, self._link)
            log.info("Sorted %s image(s) into %s.", f"{len(self._noted):,}", self._out)


def prepare(out: Path, paths: Iterable[Path], link: bool) -> None:
    """Raises, before any image is read, if those at `paths` could not be sorted into `out`."""
    for path in (out, *paths) if link else ():
        if files.is_remote(path) or (path != out and archives.around(path)):
            raise UserError(f"Links need files on a disk, unlike {path}. Leave out --link to copy.")
    with files.writing_to(out):
        if not files.is_remote(out) and not os.access(out, os.W_OK):
            raise PermissionError("Permission denied")


def place(images: Iterable[tuple[Path, str]], out: Path, link: bool) -> None:
    """Puts each image into its folder in `out`.

    Beside another file of its name it gets a number. If that file has its content, it is there
    already, so the same command again adds nothing.
    """
    known: dict[tuple[str, str], _Namesakes] = {}
    with files.writing_to(out), files.lock(out, wait=True):
        for image, folder in images:
            if (key := (folder, image.name)) not in known:
                known[key] = _Namesakes(out / folder, image)
            known[key].add(image, link)


class _Namesakes:
    """The files of one name in one folder. Each is read once, however many images share it."""

    def __init__(self, folder: Path, image: Path):
        self._folder, self._names = folder, numbered(image.stem, image.suffix)
        self._digests: set[bytes] = set()

    def add(self, image: Path, link: bool) -> None:
        with files.reading(image):
            content = image.read_bytes()
        digest = hashlib.sha256(content).digest()
        while digest not in self._digests:
            path = self._folder / next(self._names)
            if (other := files.read_if_there(path)) is not None:
                self._digests.add(hashlib.sha256(other).digest())
            elif files.is_remote(path) or not os.path.lexists(path):  # A dead link is the user's.
                with files.writing_to(self._folder):
                    _put(image, content, path, link)
                self._digests.add(digest)


def _put(image: Path, content: bytes, path: Path, link: bool) -> None:
    if link:
        path.symlink_to(image.resolve())
        return
    files.write_bytes(path, content)
    if isinstance(image, Path) and isinstance(path, Path):  # Photographs are sorted by their dates.
        status = image.stat()
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
