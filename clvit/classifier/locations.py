"""Where a model's images are, from the columns of its "learned" entry.

In memory, "paths" are absolute, and "depths" says how many of a path's last parts lie within its
source. On the disk, "paths" hold only those parts, and "sources" index the record's list of routes
from the model's folder to each source. So a model's folder holds no absolute path of an image.
"""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import UInt8

from clvit.classifier import rows
from clvit.classifier.rows import Rows
from clvit.storage import files

if TYPE_CHECKING:
    from clvit.classifier.saved import Trained
    from clvit.data.labelled import ImageRef

COLUMNS = ("paths", "depths", "stamps")

_USUAL_DEPTH = 2  # class/image, for a file that a table or a program lists.
_NO_STAMP = bytes(16)


def paths(learned: Rows) -> list[str]:
    """Returns where each learned image was, or "" if that is unknown."""
    if "paths" not in learned:
        return [""] * len(learned["labels"])
    return [os.fsdecode(row.tobytes().rstrip(b"\0")) for row in learned["paths"]]


def stamps(model: "Trained | None") -> dict[bytes, bytes]:
    """Returns each learned file's digest by its stamp, with which a scan need not open it."""
    if not model or "stamps" not in (learned := model.state.get("learned", {})):
        return {}
    return dict(zip(rows.keys(learned["stamps"]), rows.keys(learned["digests"]), strict=True))


def absolute(path: os.PathLike[str] | str) -> str:
    """Returns a path as it is kept in memory. A link to an image keeps its own name."""
    text = os.fspath(path)
    return text if "://" in text else os.path.abspath(text)  # noqa: PTH100


def lineage(path: str) -> Iterator[str]:
    """Yields a kept path, and then each folder above it."""
    while path:
        yield path
        path = path.rpartition(os.sep)[0]


def noted(learned: Rows, at_hand: Mapping[bytes, "ImageRef"], sources: Sequence[str]) -> Rows:
    """Notes where the images `at_hand` are, unless they are also still where they were."""
    found = {k: absolute(i.origin) for k, i in at_hand.items() if isinstance(i.origin, os.PathLike)}
    if not found:
        return learned
    roots, taken, places = {*map(absolute, sources)}, {*found.values()}, paths(learned)
    depths = learned.get("depths", np.zeros(len(places), np.uint8)).copy()
    marks = rows.keys(learned.get("stamps", np.zeros((len(places), 16), np.uint8)))
    for row, key in enumerate(rows.keys(learned["digests"])):
        if key in found and (places[row] in taken or not os.path.lexists(places[row])):
            image, places[row] = at_hand[key], found[key]
            within = (k for k, place in enumerate(lineage(found[key])) if k and place in roots)
            depths[row] = next(within, _USUAL_DEPTH)
            marks[row] = image.stamp if image.stamp and image.file_digest == key else _NO_STAMP
    return learned | {"paths": _as_rows(places), "depths": depths, "stamps": rows.as_digests(marks)}


def gone(learned: Rows, present: Collection[bytes], source: str) -> list[str]:
    """Returns the paths of the learned images that were in a source, and are not `present` now.

    Those lay under it, or beside an image that it still has, since it may have been moved.
    """
    pairs = [*zip(rows.keys(learned["digests"]), paths(learned), strict=True)]
    root, folders = absolute(source), {_folder(path) for key, path in pairs if key in present}
    lacking = (path for key, path in pairs if path and key not in present)
    return [path for path in lacking if root in lineage(path) or _folder(path) in folders]


def learned_from(learned: Rows, places: Collection[str]) -> dict[str, set[bytes]]:
    """Returns the digests of the images that were learned from each place, or from under it.

    A model that was moved on its own has lost the way to its sources. An image of such a source is
    matched by the source's name and its path within it.
    """
    found: dict[str, set[bytes]] = {place: set() for place in places}
    if "paths" not in learned:
        return found
    keys, split = rows.keys(learned["digests"]), _split(learned)
    above = {folder for place in places for folder in lineage(place)}
    same_name = {
        root: [folder for folder in above if Path(folder).name == Path(root).name]
        for root in {root for root, _ in split}
        if root and not os.path.lexists(root)
    }
    for key, (root, inner) in zip(keys, split, strict=True):
        for start in (root, *same_name.get(root, ())) if inner else ():
            for place in lineage(f"{start}{os.sep}{inner}"):
                # A folder above a guessed source says nothing about the images in it.
                if place in found and (start == root or len(place) >= len(start)):
                    found[place].add(key)
    return found


def stored(learned: Rows, folder: Path) -> tuple[Rows, list[str]]:
    """Returns the entry as `folder` is to hold it, and the routes from there to its sources."""
    if "paths" not in learned:
        return learned, []
    split = _split(learned)
    roots = {root: k for k, root in enumerate(sorted({root for root, inner in split if inner}))}
    rest = {name: column for name, column in learned.items() if name != "depths"}
    rest["paths"] = _as_rows([inner for _, inner in split])
    rest["sources"] = np.array([roots.get(root, 0) for root, _ in split], np.int32)
    start = files.resolved(folder)
    return rest, [_route(root or os.sep, start) for root in roots]


def opened(learned: Rows, routes: Sequence[str], folder: Path) -> Rows:
    """Undoes `stored`."""
    if "sources" not in learned:
        return learned
    # A bucket has no route to a disk, so there the source is looked for in the current folder.
    start = Path() if files.is_remote(folder) else folder.resolve()
    roots = [
        route if "://" in route else absolute(start / route).rstrip(os.sep) for route in routes
    ]
    inners = paths(learned)
    pairs = zip(inners, learned["sources"], strict=True)
    return {name: column for name, column in learned.items() if name != "sources"} | {
        "paths": _as_rows([inner and f"{roots[source]}{os.sep}{inner}" for inner, source in pairs]),
        "depths": np.array([inner.count(os.sep) + bool(inner) for inner in inners], np.uint8),
    }


def _route(root: str, folder: Path) -> str:
    if "://" in root:
        return root
    return Path(root).name if files.is_remote(folder) else os.path.relpath(root, folder)


def _split(learned: Rows) -> list[tuple[str, str]]:
    """Returns each image's source, and its path within that. Both are empty if it has no path."""
    parts = (
        path.rsplit(os.sep, depth)
        for path, depth in zip(paths(learned), learned["depths"].tolist(), strict=True)
    )
    return [(root, os.sep.join(inner)) for root, *inner in parts]  # noqa: PTH118


def _as_rows(texts: Sequence[str]) -> UInt8[np.ndarray, "images longest"]:
    """Returns each path's bytes, padded with zeros."""
    return np.array([*map(os.fsencode, texts)], "S").view(np.uint8).reshape(len(texts), -1)


def _folder(path: str) -> str:
    return path.rpartition(os.sep)[0]
