"""Which images a model has learned, by digest, so that a growing folder gives only its new ones."""

import collections
import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import UInt8

from clvit.data.examples import Examples
from clvit.data.labelled import Classes, ImageRef
from clvit.data.looks import Look
from clvit.heads.statistics import Labels
from clvit.lifecycle import rows
from clvit.lifecycle.saved import Trained
from clvit.store import Arrays


@dataclasses.dataclass(frozen=True)
class Triage:
    """A source's images, sorted by what a model is to do with them.

    Attributes:
        new: The images to learn, by the name that the model has for their class.
        known: How many were learned before, or are copies of a new one.
        moved: Images that were learned as another class, with that class.
        doubled: The names of each image that stands in several classes.
        present: The learned images among them, by digest.
        moved_to: The `moved` images, by the class that they are in now.
    """

    new: Classes
    known: int
    moved: dict[ImageRef, str]
    doubled: list[list[str]]
    present: dict[bytes, ImageRef]
    moved_to: Classes


def digests_of(examples: Examples) -> rows.Digests:
    """Returns the examples' digests as rows."""
    return rows.as_digests(examples.digests())


def with_images(
    state: Arrays,
    examples: Examples,
    looks: Mapping[bytes, Look] | None = None,
    paths: Mapping[bytes, str] | None = None,
) -> Arrays:
    """Adds the examples to the state's "learned" entry, with `looks` and `paths` by digest."""
    new = described(digests_of(examples), examples.labels, looks or {}, paths or {})
    # Images from a run or from format 1 have no looks and no paths. Zeros match nothing.
    return state | {"learned": rows.joined(state.get("learned", {}), new)}


def described(
    digests: rows.Digests, labels: Labels, looks: Mapping[bytes, Look], paths: Mapping[bytes, str]
) -> rows.Rows:
    """Returns the images' rows of the "learned" entry."""
    new, keys = {"digests": digests, "labels": labels}, [digest.tobytes() for digest in digests]
    if looks:
        new["pixel_digests"] = rows.as_digests(looks[key].pixel_digest for key in keys)
        new["fingerprints"] = np.stack([looks[key].fingerprint for key in keys])
    if paths:
        new["paths"] = as_path_rows([paths.get(key, "") for key in keys])
    return new


def as_path_rows(paths: Sequence[str]) -> UInt8[np.ndarray, "images longest"]:
    """Returns each path's bytes, padded with zeros."""
    return np.array([*map(os.fsencode, paths)], "S").view(np.uint8).reshape(len(paths), -1)


def paths(model: Trained) -> list[str]:
    """Returns where each learned image was, in the "learned" entry's order, or "" if unknown."""
    learned = model.state["learned"]
    if "paths" not in learned:
        return [""] * len(learned["labels"])
    return [os.fsdecode(row.tobytes().rstrip(b"\0")) for row in learned["paths"]]


def absolute(path: os.PathLike[str] | str) -> str:
    """Returns a path as it is kept. A link to an image keeps its own name."""
    text = os.fspath(path)
    return text if "://" in text else os.path.abspath(text)  # noqa: PTH100


def located(images: Mapping[bytes, ImageRef]) -> dict[bytes, str]:
    """Returns the paths of those that are files."""
    return {k: absolute(i.origin) for k, i in images.items() if isinstance(i.origin, os.PathLike)}


def lineage(path: str) -> Iterator[str]:
    """Yields a kept path, and then each folder above it."""
    while path:
        yield path
        path = path.rpartition(os.sep)[0]


def gone(model: Trained, present: Collection[bytes], source: str) -> list[str]:
    """Returns the paths of the learned images that were in a source, and are not `present` now.

    Those lay under it, or beside an image that it still has, since it may have been moved.
    """
    pairs = [*zip(rows.keys(model.state["learned"]["digests"]), paths(model), strict=True)]
    root, folders = absolute(source), {_folder(path) for key, path in pairs if key in present}
    lacking = (path for key, path in pairs if path and key not in present)
    return [path for path in lacking if root in lineage(path) or _folder(path) in folders]


def _folder(path: str) -> str:
    return path.rpartition(os.sep)[0]


def by_pixels(model: Trained) -> dict[bytes, bytes]:
    """Returns each learned image's digest, by the digest of its pixels."""
    learned = model.state["learned"]
    pairs = zip(learned.get("pixel_digests", ()), learned["digests"], strict=False)
    return {pixels.tobytes(): digest.tobytes() for pixels, digest in pairs}


def learned_as(model: Trained) -> dict[bytes, str]:
    """Returns the class of each learned image."""
    learned = model.state["learned"]
    pairs = zip(learned["digests"], learned["labels"], strict=True)
    return {digest.tobytes(): name for digest, label in pairs if (name := model.names[label])}


def present_names(model: Trained) -> dict[str, str]:
    """Returns the class that a folder of each present or former name belongs to."""
    return {old: name for old, column in model.columns.items() if (name := model.names[column])}


def triage(model: Trained | None, classes: Classes) -> Triage:
    """Sorts a source's images into those to learn and those to leave."""
    learned, names = (learned_as(model), present_names(model)) if model else ({}, {})
    copies: dict[bytes, list[tuple[ImageRef, str]]] = collections.defaultdict(list)
    for given, images in classes.items():
        for image in images:
            copies[image.digest].append((image, names.get(given, given)))
    new: Classes = {}
    moved_to: Classes = {}
    known, moved, doubled = 0, {}, []
    for digest, own in copies.items():
        image, name = own[0]
        if any(other != name for _, other in own):
            doubled.append([copy.name for copy, _ in own])
        elif digest not in learned:
            new.setdefault(name, []).append(image)
            known += len(own) - 1
        elif learned[digest] == name:
            known += len(own)
        else:
            moved[image] = learned[digest]
            moved_to.setdefault(name, []).append(image)
    present = {digest: own[0][0] for digest, own in copies.items() if digest in learned}
    return Triage(new, known, moved, doubled, present, moved_to)
