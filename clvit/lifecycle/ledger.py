"""Which images a model has learned, by digest, so that a growing folder gives only its new ones."""

import collections
import dataclasses
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from clvit.data.examples import Examples
from clvit.data.folders import Classes
from clvit.lifecycle.saved import Trained
from clvit.store import Arrays


@dataclasses.dataclass(frozen=True)
class News:
    """What a folder holds for a model.

    Attributes:
        classes: The images to learn, by the name that the model has for their class.
        known: How many were learned before, or are copies of a new one.
        moved: Images that were learned as another class, with that class.
        doubled: The files of each image that stands in several classes.
    """

    classes: Classes
    known: int
    moved: dict[Path, str]
    doubled: list[list[Path]]


def digests_of(examples: Examples) -> UInt8[np.ndarray, "examples 16"]:
    """Returns the examples' digests as rows."""
    return np.frombuffer(b"".join(examples.digests()), np.uint8).reshape(-1, 16)


def with_images(state: Arrays, examples: Examples) -> Arrays:
    """Adds the examples to the state's "learned" entry."""
    new = {"digests": digests_of(examples), "labels": examples.labels}
    before = state.get("learned", {name: rows[:0] for name, rows in new.items()})
    return state | {"learned": {name: np.concatenate([before[name], new[name]]) for name in new}}


def learned_as(model: Trained) -> dict[bytes, str]:
    """Returns the class of each learned image."""
    learned = model.state["learned"]
    pairs = zip(learned["digests"], learned["labels"], strict=True)
    return {digest.tobytes(): name for digest, label in pairs if (name := model.names[label])}


def present_names(model: Trained) -> dict[str, str]:
    """Returns the class that a folder of each present or former name belongs to."""
    return {old: name for old, column in model.columns.items() if (name := model.names[column])}


def news(model: Trained | None, classes: Classes) -> News:
    """Sorts a folder's images into those to learn and those to leave."""
    learned, names = (learned_as(model), present_names(model)) if model else ({}, {})
    places: dict[bytes, dict[Path, str]] = collections.defaultdict(dict)
    for folder, files in classes.items():
        for path, digest in files.items():
            places[digest][path] = names.get(folder, folder)
    new: Classes = {}
    known, moved, doubled = 0, {}, []
    for digest, own in places.items():
        path, name = next(iter(own.items()))
        if len(set(own.values())) > 1:
            doubled.append(list(own))
        elif digest not in learned:
            new.setdefault(name, {})[path] = digest
            known += len(own) - 1
        elif learned[digest] == name:
            known += len(own)
        else:
            moved[path] = learned[digest]
    return News(new, known, moved, doubled)
