"""Which images a model has learned, by digest, so that a growing folder gives only its new ones."""

import collections
import dataclasses
from collections.abc import Mapping

import numpy as np

from clvit.classifier import rows
from clvit.classifier.saved import Trained
from clvit.data.examples import Examples
from clvit.data.image_summary import Look
from clvit.data.labelled import Classes, ImageRef
from clvit.heads.statistics import Labels
from clvit.storage.store import Arrays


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
    state: Arrays, examples: Examples, looks: Mapping[bytes, Look] | None = None
) -> Arrays:
    """Adds the examples to the state's "learned" entry, with `looks` by digest."""
    new = described(digests_of(examples), examples.labels, looks or {})
    # Images from a run or from format 1 have no looks. Zeros match nothing.
    return state | {"learned": rows.joined(state.get("learned", {}), new)}


def described(digests: rows.Digests, labels: Labels, looks: Mapping[bytes, Look]) -> rows.Rows:
    """Returns the images' rows of the "learned" entry."""
    new, keys = {"digests": digests, "labels": labels}, [digest.tobytes() for digest in digests]
    if looks:
        new["pixel_digests"] = rows.as_digests(looks[key].pixel_digest for key in keys)
        new["fingerprints"] = np.stack([looks[key].fingerprint for key in keys])
    return new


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
