"""Copies or links images into a folder for each label. It replaces nothing and moves nothing."""

import hashlib
import itertools
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from clvit import files
from clvit.data import archives
from clvit.errors import UserError

log = logging.getLogger(__name__)

UNKNOWN = "_unknown"

_LONGEST_NAME = 200  # Bytes. File systems allow 255, and a number and an ending follow.
# What Windows or a path would read otherwise, and a start that would hide the folder.
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$')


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


def folder_names(classes: Iterable[str]) -> dict[str, str]:
    """Returns each class's folder, and that of no class. They differ whatever a disk ignores.

    >>> folder_names(["cat", "Cat", "AC/DC", ".."])
    {'': '_unknown', 'cat': 'cat', 'Cat': 'Cat-2', 'AC/DC': 'AC%2FDC', '..': '%2E%2E'}
    """
    found, taken = {"": UNKNOWN}, {UNKNOWN}
    for name in classes:
        safe = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", name)
        found[name] = next(one for one in numbered(safe) if _folded(one) not in taken)
        taken.add(_folded(found[name]))
    return found


def place(images: Iterable[tuple[Path, str]], out: Path, link: bool) -> None:
    """Puts each image into its folder in `out`.

    Beside another file of its name it gets a number. If that file has its content, it is there
    already, so the same command again adds nothing.
    """
    known: dict[tuple[str, str], _Namesakes] = {}
    with files.writing_to(out), files.holding(out, wait=True):
        for image, folder in images:
            if (key := (folder, image.name)) not in known:
                known[key] = _Namesakes(out / folder, image)
            known[key].add(image, link)


def numbered(stem: str, ending: str = "") -> Iterator[str]:
    """Yields a file's name, cut to a length that every disk takes, and then it with 2, 3..."""
    if len(os.fsencode(stem)) > _LONGEST_NAME:
        stem = os.fsencode(stem)[:_LONGEST_NAME].decode(errors="ignore")
    return (f"{stem}{f'-{k}' if k > 1 else ''}{ending}" for k in itertools.count(1))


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


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
