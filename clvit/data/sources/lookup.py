"""Finds the image that a table's cell names: by its path, its file name, or an id."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import re
from pathlib import Path

from clvit.data.sources import names, scans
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
        *folders, name = [x for x in re.split(r"[\\/]", cell) if x not in ("", ".")] or [""]
        wanted, key = [*map(names.loose, reversed(folders))], names.loose(name)
        namesakes = self.index.get("/".join([*wanted[:1], key])) or self.index.get(key) or []
        found = [
            path
            for path in namesakes
            if not wanted or all(map(str.__eq__, wanted, map(names.loose, self.route(path)[::-1])))
        ]
        if found[1:]:  # A mask has its photograph's name.
            found = [p for p in found if not any(map(names.is_annotation, self.route(p)))] or found
        name = names.class_name(name)
        return [p for p in found if name in map(names.class_name, (p.name, p.stem))] or found

    def route(self, path: Path) -> list[str]:
        """Returns the names of the folders between the root and `path`."""
        return str(path).split("/")[len(str(self.root / "x").split("/")) - 1 : -1]

    @functools.cached_property
    def files(self) -> list[Path]:
        """Every file under the root."""
        paths = [*itertools.islice(scans.walk(self.root, quietly=True), MAX_FILES + 1)]
        if len(paths) > MAX_FILES:
            raise UserError(
                f"{self.root} holds more than {MAX_FILES:,} files, which is the limit of a search. "
                "Name the images' own folder with --images."
            )
        return paths

    @functools.cached_property
    def images(self) -> list[Path]:
        """The files that are named as images."""
        return [*filter(scans.is_named_as_image, self.files)]

    @functools.cached_property
    def index(self) -> dict[str, list[Path]]:
        """The images, by the loose form of their names and of their stems, alone and in a folder.

        Places365 numbers each class's images from 1, so a name alone has hundreds of matches.
        """
        index = collections.defaultdict(list)
        for path in self.images:
            folders = [*map(names.loose, self.route(path)[-1:])]
            for key in map(names.loose, (path.name, path.stem)):
                for spelled in {key, "/".join([*folders, key])}:
                    index[spelled].append(path)
        return dict(index)
