"""Compares each engine and export with `predict`, on real weights.

    python -m benchmarks.eight_bits SET... --out=FILE.json [--weights NAME...]

Each SET has the folders train/CLASS and test/CLASS. For each backbone, one default model learns all
the sets. Speed is a ratio of process CPU time on one core, with the engines taking turns.
"""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import clvit
from clvit.api.loading import open_model
from clvit.classifier import agreement
from clvit.classifier.agreement import Answer
from clvit.classifier.predictor import Predictor
from clvit.commands import options
from clvit.config import load_config
from clvit.export import onnx_export, safetensors_export
from clvit.inference import runtime
from clvit.inference.graphs import sessions
from clvit.storage import files

Way = Callable[[Sequence[Path]], list[Answer]]

WEIGHTS = (
    "facebook/dinov2-small",
    "facebook/dinov2-base",
    "google/siglip2-base-patch16-224",
    "timm/vit_base_patch16_224.augreg_in21k",
)
_TURN = 10  # Images.


def by_predictor(predictor: Predictor, on_jax: bool = False) -> Way:
    """Answers as `clvit predict` does."""
    backbone = predictor.backbone
    stream = backbone.stream_by_jax if on_jax else backbone.stream
    return lambda paths: [predictor.answer(row) for _, row in stream(paths, backbone.pixels)]


def by_onnx(folder: Path, openvino_precision: str = "") -> Way:
    """Answers as the export's README does, on ONNX Runtime or else on OpenVINO."""
    read_image = runpy.run_path(str(folder / "decode.py"))["read_image"]
    if openvino_precision:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": openvino_precision}
        run = openvino.Core().compile_model(folder / "model.onnx", "CPU", settings)
    else:
        session = sessions.start((folder / "model.onnx").read_bytes(), threads=1)
        run = lambda image: session.run(None, {"image": image})  # noqa: E731

    def answer(path: Path) -> Answer:
        results = run(read_image(path)[None])
        return Answer(results[0][0], results[1][0])

    return lambda paths: [*map(answer, paths)]


def by_program(folder: Path, references: dict[Path, Answer]) -> Way:
    """Answers by model.jaxexport. It gives no novelty, so the reference's stands in."""
    read_square = runpy.run_path(str(folder / "decode.py"))["read_square"]
    call = jax.jit(
        jax.export.deserialize(bytearray((folder / safetensors_export.PROGRAM).read_bytes())).call
    )
    return lambda paths: [
        Answer(np.asarray(call(read_square(path)[None])[0]), references[path].novelty)
        for path in paths
    ]


def in_turns(
    ways: dict[str, Way], paths: Sequence[Path]
) -> tuple[dict[str, list[Answer]], dict[str, list[float]]]:
    """Returns each way's answers and its CPU seconds in each turn."""
    answers: dict[str, list[Answer]] = {name: [] for name in ways}
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for start in range(0, len(paths), _TURN):
        for name, way in ways.items():
            began = time.process_time()
            answers[name] += way(paths[start : start + _TURN])
            seconds[name].append(time.process_time() - began)
    return answers, seconds


def figures(expected: Sequence[Answer], found: Sequence[Answer]) -> dict[str, Any]:
    """Returns the fields of their `Agreement`."""
    fields = dataclasses.asdict(agreement.compare("", zip(expected, found, strict=True)))
    return {name: round(value, 5) for name, value in fields.items() if name != "on"}


def of_8_bits(
    predictor: Predictor, paths: Sequence[Path], export: Way
) -> tuple[dict[str, Any], list[Answer]]:
    """Returns the figures of one set, and `predict`'s answers.

    `--fast` starts afresh, so the first turn holds its start and its first check.
    """
    fast = dataclasses.replace(predictor).fast()
    ways = {"predict": by_predictor(predictor), "fast": by_predictor(fast), "onnx_int8": export}
    answers, seconds = in_turns(ways, paths)
    results: dict[str, Any] = {"seconds_per_image": round(sum(seconds["predict"]) / len(paths), 4)}
    for name, own in answers.items():
        labels = (predictor.classes[one.probabilities.argmax()] for one in own)
        results[name] = {
            "right": sum(
                label == path.parent.name for label, path in zip(labels, paths, strict=True)
            ),
            "unknown": sum(bool(one.novelty > predictor.threshold()) for one in own),
            "speed": round(sum(seconds["predict"][1:]) / sum(seconds[name][1:]), 2),
            "speed_with_first_turn": round(sum(seconds["predict"]) / sum(seconds[name]), 2),
            **figures(answers["predict"], own),
        }
    return results, answers["predict"]


def of_the_others(predictor: Predictor, references: dict[Path, Answer], work: Path) -> dict:
    """Returns the figures of the other engines and exports. Each is opened alone, for memory."""
    safetensors_export.write(predictor, work / "safetensors")
    onnx_export.write(predictor, work / "onnx")
    in_bfloat16 = dataclasses.replace(predictor.backbone, precision="bfloat16")
    ways: dict[str, Callable[[], Way]] = {
        "jax": lambda: by_predictor(predictor, on_jax=True),
        "bfloat16": lambda: by_predictor(dataclasses.replace(predictor, backbone=in_bfloat16)),
        "safetensors": lambda: by_predictor(safetensors_export.read(work / "safetensors")),
        "jaxexport": lambda: by_program(work / "safetensors", references),
        "onnx": lambda: by_onnx(work / "onnx"),
    }
    if importlib.util.find_spec("openvino"):
        ways["openvino"] = lambda: by_onnx(work / "onnx", "f32")
        ways["openvino_bfloat16"] = lambda: by_onnx(work / "onnx", "bf16")
    return {
        name: figures([*references.values()], start()([*references]))
        for name, start in ways.items()
    }


def of_backbone(weights: str, sets: Sequence[Path], few: int, work: Path) -> dict[str, Any]:
    """Learns the sets, and returns all the figures."""
    config = load_config("frozen")
    config.model.weights = weights
    model = clvit.Model(config)
    for folder in sets:
        model.learn(folder / "train")
    model.save(work / "model")
    predictor, _ = open_model(work / "model")
    megabytes, (samples,) = onnx_export.write(predictor, work / "int8", int8=True)
    results: dict[str, Any] = {
        "int8_megabytes": round(megabytes, 1),
        "int8_check": dataclasses.asdict(samples),
    }
    runtime.Runtime(predictor.backbone.network, predictor.backbone.params, int8=True)  # Caches it.
    export = by_onnx(work / "int8")
    references: dict[Path, Answer] = {}
    for folder in sets:
        paths = sorted((folder / "test").glob("*/*"))
        by_predictor(predictor)(paths[:1])  # This starts float32's session.
        results[folder.name], answers = of_8_bits(predictor, paths, export)
        references |= dict([*zip(paths, answers, strict=True)][:: max(len(paths) // few, 1)])
        print(weights, folder.name, results[folder.name], flush=True)
    return results | of_the_others(predictor, references, work)


def main() -> None:
    """Adds an entry for each backbone to the file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--weights", nargs="+", default=WEIGHTS)
    parser.add_argument(
        "--few", type=options.count, default=8, help="images of each set for the other engines"
    )
    arguments = parser.parse_args()
    if sys.platform == "linux":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    results = files.read_json(arguments.out) if arguments.out.exists() else {}
    results |= {name: importlib.metadata.version(name) for name in ("jax", "onnxruntime")}
    for weights in arguments.weights:
        with tempfile.TemporaryDirectory() as work:
            results[weights] = of_backbone(weights, arguments.sets, arguments.few, Path(work))
        files.write_json(arguments.out, results)


if __name__ == "__main__":
    main()
