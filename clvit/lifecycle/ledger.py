"""Which images a model has learned, by digest, so that a growing folder gives only its new ones."""

import collections
import dataclasses
from collections.abc import Mapping

import numpy as np
from jaxtyping import UInt8

from clvit.data.examples import Examples
from clvit.data.labelled import Classes, ImageRef
from clvit.data.looks import Look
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
    """

    new: Classes
    known: int
    moved: dict[ImageRef, str]
    doubled: list[list[str]]


def digests_of(examples: Examples) -> UInt8[np.ndarray, "examples 16"]:
    """Returns the examples' digests as rows."""
    return np.frombuffer(b"".join(examples.digests()), np.uint8).reshape(-1, 16)


def with_images(
    state: Arrays, examples: Examples, looks: Mapping[bytes, Look] | None = None
) -> Arrays:
    """Adds the examples to the state's "learned" entry, with their `looks` by digest."""
    new = {"digests": digests_of(examples), "labels": examples.labels}
    if looks:
        own = [looks[digest.tobytes()] for digest in new["digests"]]
        new["pixel_digests"] = np.stack([np.frombuffer(k.pixel_digest, np.uint8) for k in own])
        new["fingerprints"] = np.stack([look.fingerprint for look in own])
    before = state.get("learned", {"labels": examples.labels[:0]})
    # Images from a run or from format 1 have no looks. Zeros match nothing.
    count = len(before["labels"])
    before = {name: np.zeros((count, *v.shape[1:]), v.dtype) for name, v in new.items()} | before
    return state | {"learned": {name: np.concatenate([before[name], new[name]]) for name in new}}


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
    return Triage(new, known, moved, doubled)
