"""Opens whatever a user gives as a model: a model's folder, a finished workdir or an export."""

from collections.abc import Collection
from pathlib import Path

from clvit.classifier import saved
from clvit.classifier.model import SavedModel
from clvit.classifier.predictor import Predictor, predictor_of
from clvit.errors import UserError
from clvit.export.contents import GRAPH
from clvit.storage import workdir


def open_model(
    path: Path, only: Collection[str] | None = saved.FOR_PREDICTING, needs_thresholds: bool = False
) -> tuple[Predictor, SavedModel | None]:
    """Returns what predicts and, unless `path` is an export, the model with `only` those entries.

    With `needs_thresholds`, a model that was saved without thresholds gets them from its features.
    """
    # The imports below are slow, and most models need neither.
    if not workdir.has_save(path):
        from clvit.export import safetensors_export

        if safetensors_export.is_export(path) and path.suffix != ".onnx":
            return safetensors_export.read(path), None
        if path.suffix == ".onnx" or (path / GRAPH).exists():
            raise UserError(
                f"{path} is an ONNX export, which runs without clvit, as its README.md shows. "
                "Give the model that it was made from."
            )
    model = saved.load(path, only)
    if needs_thresholds and not model.held_out:
        from clvit.classifier import calibration

        model = calibration.with_thresholds(saved.load(path) if only else model)
    return predictor_of(model), model
