"""Opens whatever a user gives as a model or as images, for the commands that only read."""

import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from clvit.classifier import saved
from clvit.classifier.predictor import ENTRIES, Predictor, predictor_of
from clvit.classifier.saved import Trained
from clvit.data.examples import Pixels
from clvit.data.images import decoder
from clvit.data.sources import archives, scans
from clvit.errors import UserError
from clvit.export import exporting
from clvit.storage import workdir

log = logging.getLogger(__name__)


def open_model(
    path: Path, only: Collection[str] | None = ENTRIES, needs_thresholds: bool = False
) -> tuple[Predictor, Trained | None]:
    """Reads a model's folder or a finished workdir, with `only` those entries, or an export.

    Format 1 stored no thresholds. With `needs_thresholds` they are worked out from its probes.
    """
    if not workdir.has_save(path):
        from clvit.export import (
            safetensors_export,  # It imports JAX, which a model's folder may not need.
        )

        if safetensors_export.is_export(path) and path.suffix != ".onnx":
            return safetensors_export.read(path), None
        if path.suffix == ".onnx" or (path / exporting.GRAPH).exists():
            raise UserError(
                f"{path} is an ONNX export, which runs without clvit, as its README.md shows. "
                "Give the model that it was made from."
            )
    model = saved.load(path, only)
    if needs_thresholds and "held_out" not in model.state:
        from clvit.classifier.calibration import (
            with_thresholds,  # Most models need not wait for it.
        )

        model = with_thresholds(saved.load(path) if only else model)
    return predictor_of(model), model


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
