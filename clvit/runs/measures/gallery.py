"""Saves a few held-out images with their attention maps, for the report."""

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from flax import traverse_util

from clvit.data.augment.transforms import Transform
from clvit.data.examples import Examples
from clvit.storage import files
from clvit.training.phase import State

FILE = "attention.npz"
SHOWN = 6


def spread(examples: Examples, count: int = SHOWN) -> Examples:
    """Returns at most `count` examples, evenly spread over the classes."""
    by_class = np.argsort(examples.labels, kind="stable")
    places = np.linspace(0, len(examples) - 1, min(count, len(examples)), dtype=int)
    return examples.take(by_class[places])


def with_pictures(
    state: State, name: str, transform: Transform, examples: Examples, maps: dict[str, np.ndarray]
) -> State:
    """Puts the examples, as the model sees them, and `maps` under `name` in the "gallery" entry."""
    images = np.stack([transform.plain(examples.read(i)) for i in range(len(examples))])
    pictures = {"images": images, "labels": examples.labels, **maps}
    return state | {"gallery": state.get("gallery", {}) | {name: pictures}}


def write(workdir: Path, state: State, others: Mapping[str, np.ndarray]) -> None:
    """Saves the gallery, and `others`, where a report can read them with NumPy alone."""
    arrays = traverse_util.flatten_dict(state.get("gallery", {}), sep="/") | dict(others)
    content = io.BytesIO()
    np.savez_compressed(content, **arrays)
    files.write_bytes(workdir / FILE, content.getvalue())
