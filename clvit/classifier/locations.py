"""Where a model's images are.

In memory a source has its absolute path. A model's folder holds only the relative path from itself
to each source, its route, so that it reveals no absolute path and can be moved with its images.
"""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from clvit.classifier.image_table import ImageTable, Locations
from clvit.storage import files

if TYPE_CHECKING:
    from clvit.data.labelled import ImageRef

_USUAL_DEPTH = 2  # CLASS/IMAGE is assumed for a file that lies in none of the sources.


def absolute(path: os.PathLike[str] | str) -> str:
    """Returns a path as the table holds it. A link to an image keeps its own name."""
    text = os.fspath(path)
    return text if "://" in text else os.path.abspath(text)  # noqa: PTH100


def route(source: str, folder: Path) -> str:
    """Returns what the model in `folder` stores of a source's path."""
    if "://" in source:
        return source
    if files.is_remote(folder):  # No relative path leads from a bucket to a disk.
        return Path(source).name or "."
    return os.path.relpath(source or "/", folder.resolve())


def source_at(route: str, folder: Path) -> str:
    """Undoes `route`. A model in a bucket looks for its sources in the current folder."""
    start = Path() if files.is_remote(folder) else folder.resolve()
    return route if "://" in route else absolute(start / route).rstrip("/")


def updated(
    images: ImageTable, found: Mapping[bytes, "ImageRef"], sources: Sequence[str]
) -> ImageTable:
    """Records the paths of the images that were `found`, unless their old files still exist."""
    paths = {k: absolute(i.origin) for k, i in found.items() if isinstance(i.origin, os.PathLike)}
    roots, taken, entries = {*map(absolute, sources)}, {*paths.values()}, []
    for row, (key, old) in enumerate(zip(images.keys, images.paths, strict=True)):
        if key in paths and (old in taken or not os.path.lexists(old)):
            depths = (
                k for k, above in enumerate(_with_parents(paths[key])) if k and above in roots
            )
            usual = min(_USUAL_DEPTH, paths[key].rpartition("://")[2].count("/"))
            source, *inner = paths[key].rsplit("/", next(depths, usual))
            stamp = found[key].stamp if found[key].file_digest == key else b""
            entries.append((row, source, "/".join(inner), stamp))
    if not entries:
        return images
    rows, *columns = np.array(entries, object).T
    return images.with_columns(Locations(rows.astype(int), *columns))


def missing(images: ImageTable, present: Collection[bytes], sources: Sequence[str]) -> list[str]:
    """Returns the paths of the images that were learned from `sources` and are not `present` now.

    An image counts as learned from them if it was under one, or beside an image that is present.
    """
    pairs = [*zip(images.keys, images.paths, strict=True)]
    roots = {*map(absolute, sources)}
    folders = {path.rpartition("/")[0] for key, path in pairs if key in present}
    return [
        path
        for key, path in pairs
        if path and key not in present
        if not roots.isdisjoint(_with_parents(path)) or path.rpartition("/")[0] in folders
    ]


def learned_from(images: ImageTable, places: Collection[str]) -> dict[str, set[bytes]]:
    """Returns the digests of the images that were learned from each file or folder.

    If a model was moved without its images, the route to a source leads nowhere. The images of that
    source are then matched by the source's name and their paths within it.
    """
    found: dict[str, set[bytes]] = {place: set() for place in places}
    above, known = {folder for place in places for folder in _with_parents(place)}, images.locations
    guesses = {
        source: [folder for folder in above if Path(folder).name == Path(source).name]
        for source in {*known.sources}
        if source and not os.path.lexists(source)
    }
    for row, source, path in zip(known.rows, known.sources, known.paths, strict=True):
        for start in (source, *guesses.get(source, ())):
            for place in _with_parents(f"{start}/{path}"):
                # A folder above a guessed source says nothing about the images in it.
                if place in found and (start == source or len(place) >= len(start)):
                    found[place].add(images.keys[row])
    return found


def _with_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]
