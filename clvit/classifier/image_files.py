"""Embeds the images in the files, folders and archives that a user names."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from clvit.classifier.predictor import Predictor
from clvit.data.examples import Pixels
from clvit.data.images import decoder
from clvit.data.sources import archives, scans
from clvit.errors import UserError

log = logging.getLogger(__name__)


def require_paths(paths: Sequence[Path]) -> None:
    """Raises if a path does not exist. One that leads into an archive is checked later."""
    for path in paths:
        if not archives.around(path):
            _require(path)


def embeddings(
    predictor: Predictor, paths: Sequence[Path]
) -> Iterator[tuple[Path, Float[np.ndarray, " width"]]]:
    """Streams the images at `paths` and under them. An unreadable one is named and skipped."""
    paths = [*map(_require, archives.enter_all(paths))]
    named, skipped, count = set(paths), [], 0

    def load(path: Path) -> Pixels | None:
        try:
            return predictor.backbone.pixels(path)
        except decoder.Unreadable as error:
            if path in named or scans.is_named_as_image(path):
                log.warning("Skipped %s: %s.", path, error.problem)
                skipped.append(path)
            return None

    found = (file for path in paths for file in (scans.walk(path) if path.is_dir() else [path]))
    for pair in predictor.backbone.stream(found, load):
        count += 1
        yield pair
    if not count:
        raise UserError(f"There is no image that can be read in {', '.join(map(str, paths[:3]))}.")
    if skipped:
        log.warning("%d file(s) were skipped.", len(skipped))


def _require(path: Path) -> Path:
    if not path.exists():
        raise UserError(f"{path} does not exist. Give image files, folders or archives.")
    return path
