"""The ways to get labels from image files that `predicting` compares. All have the same weights."""

import abc
import json
import os
import runpy
import time
from collections.abc import Sequence
from pathlib import Path

from clvit.api.loading import open_model
from clvit.inference.graphs import sessions

Turns = Sequence[Sequence[Path]]


class Engine(abc.ABC):
    """Labels one list of files in each turn. `work` holds the model in each of its forms."""

    def __init__(self, work: Path, turns: Turns):
        self.work, self._turns, self.first_files = work, iter(turns), turns[0]
        self.load()

    @abc.abstractmethod
    def load(self) -> None:
        """Opens the model."""

    @abc.abstractmethod
    def labels(self, paths: Sequence[Path]) -> list[str]:
        """Decodes and classifies."""

    def warm_up(self) -> None:
        """Takes a turn that does not count."""
        self.turn()

    def turn(self) -> tuple[float, list[str]]:
        """Returns the seconds that the next files took, and their labels."""
        time.sleep(0.05)  # The last engine's threads spin for a moment after their work.
        paths, start = next(self._turns), time.perf_counter()
        labels = self.labels(paths)
        return time.perf_counter() - start, labels


class Predict(Engine):
    """What `clvit predict` does."""

    is_fast = by_jax = False
    library = "onnxruntime"

    def load(self) -> None:
        os.environ["CLVIT_CPU_ENGINE"] = self.library
        self.predictor = open_model(self.work / "model")[0].fast(self.is_fast)

    def labels(self, paths: Sequence[Path]) -> list[str]:
        backbone = self.predictor.backbone
        stream = backbone.stream_by_jax if self.by_jax else backbone.stream
        return [
            next(iter(self.predictor.ranking(row, 1))) for _, row in stream(paths, backbone.pixels)
        ]


class PredictFast(Predict):
    """`clvit predict --fast`."""

    is_fast = True


class PredictOnOpenVino(Predict):
    """`clvit predict` with the `openvino` extra."""

    library = "openvino"


class PredictFastOnOpenVino(PredictOnOpenVino):
    """`clvit predict --fast` with that extra."""

    is_fast = True


class PredictByJax(Predict):
    """`clvit predict`, made to use JAX."""

    by_jax = True


class Export(Engine):
    """The snippet in an ONNX export's README, with ONNX Runtime's default settings."""

    folder = "onnx"

    def load(self) -> None:
        self.session = sessions.Session(self.work / self.folder / "model.onnx")
        self.classes = json.loads((self.work / self.folder / "classes.json").read_bytes())[
            "classes"
        ]
        self.read_image = runpy.run_path(str(self.work / self.folder / "decode.py"))["read_image"]

    def labels(self, paths: Sequence[Path]) -> list[str]:
        return [*map(self._label, paths)]

    def _label(self, path: Path) -> str:
        pixels = self.read_image(path)
        return self.classes[self.session.run(None, {"image": pixels[None]})[0].argmax()]


class ExportInt8(Export):
    """The same with `--int8`."""

    folder = "int8"
