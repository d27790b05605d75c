"""Finds the image that a table's cell names: by its path, its file name, or an id."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import re
import unicodedata
from pathlib import Path

from clvit.data.sources import scans, sheets
from clvit.errors import UserError

MAX_FILES = 5_000_000


@dataclasses.dataclass(frozen=True)
class Lookup:
    """The images under `root`. It is searched once, and only if a path leads nowhere."""

    root: Path

    def at(self, cell: str) -> list[Path]:
        """Returns the image whose path from the root is `cell`, if there is one."""
        with contextlib.suppress(OSError, ValueError):  # A caption may be too long for a name.
            path = self.root / cell.replace("\\", "/")
            if (scans.is_named_as_image(path) or not path.suffix) and path.is_file():
                return [path]
        return []

    def like(self, cell: str) -> list[Path]:
        """Returns the images that `cell` could mean.

        It may lack the extension or the first folders, or have more of those, as a path from
        another computer does. Case and leading zeros count only where they tell files apart.
        """
        if found := self.at(cell):
            return found
        *folders, name = [part for part in re.split(r"[\\/]", cell) if part != "."] or [""]
        found = [
            path
            for path, own_folders in self._index.get(_loose(name), ())
            if all(map(str.__eq__, map(_loose, reversed(folders)), reversed(own_folders)))
        ]
        exact = [path for path in found if _normal(name) in map(_normal, (path.name, path.stem))]
        return exact or found

    @functools.cached_property
    def _index(self) -> dict[str, list[tuple[Path, list[str]]]]:
        """Each image with the folders that lead to it, under its name and under its stem."""
        paths = [*itertools.islice(scans.walk(self.root, quietly=True), MAX_FILES + 1)]
        if len(paths) > MAX_FILES:
            raise UserError(
                f"{self.root} holds more than {MAX_FILES:,} files, which is the limit of a search. "
                "Name the images' own folder with --images."
            )
        index, depth = collections.defaultdict(list), len(Path(self.root).parts)
        for path in filter(scans.is_named_as_image, paths):
            folders = [*map(_loose, Path(path).parts[depth:-1])]
            for key in (path.name, path.stem):
                index[_loose(key)].append((path, folders))
        return dict(index)


def _normal(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _loose(text: str) -> str:
    """A spreadsheet turns the id 007 into 7, and pandas may write that as 7.0."""
    number = sheets.whole_number(text)
    return (number.lstrip("0") or "0") if number else _normal(text).casefold()
