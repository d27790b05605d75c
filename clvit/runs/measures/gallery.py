"""Saves a few held-out images with their attention maps, for the report."""

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from flax import traverse_util

from clvit.storage import files
from clvit.training.phase import State

FILE = "attention.npz"


def write(workdir: Path, state: State, others: Mapping[str, np.ndarray]) -> None:
    """Saves the gallery, and `others`, where a report can read them with NumPy alone."""
    arrays = traverse_util.flatten_dict(state.get("gallery", {}), sep="/") | dict(others)
    content = io.BytesIO()
    np.savez_compressed(content, **arrays)
    files.write_bytes(workdir / FILE, content.getvalue())
