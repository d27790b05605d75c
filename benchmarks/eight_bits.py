"""Scores ways to quantise a model: python -m benchmarks.eight_bits MODEL_DIR FOLDER

FOLDER has a folder of test images for each of the model's classes.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from clvit.commands import options
from clvit.data import threads
from clvit.graphs import nodes, quantising, sessions, writing
from clvit.graphs.translation import translate
from clvit.inference import runtime
from clvit.inference.backbone import Backbone
from clvit.lifecycle import serving
from clvit.lifecycle.predictor import Predictor

_CALIBRATION_IMAGES = 16
# The settings of ONNX Runtime's own quantiser. Each image is still run alone.
_THEIRS: dict[str, dict[str, bool]] = {
    "quantize_dynamic": {},
    "quantize_dynamic, reduce_range": {"reduce_range": True},
    "quantize_static": {},
}


class _Calibration:
    def __init__(self, pixels: Iterator[np.ndarray]):
        self._feeds = ({"pixels": one[None]} for one in pixels)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def ours(backbone: Backbone, paths: Sequence[Path]) -> np.ndarray:
    """Returns the embeddings that `predict` takes."""
    return np.stack([row for _, row in backbone.stream(paths, backbone.pixels)])


def theirs(way: str, backbone: Backbone, paths: Sequence[Path]) -> np.ndarray:
    """Returns those of the same graph, with its dense layers quantised by ONNX Runtime."""
    from onnxruntime import quantization

    graph = writing.folded({"embedding": runtime.embedding(backbone.network, backbone.params)})
    model = writing.as_model(graph, batch=1)
    kernels = {array.name for array in model.graph.initializer}
    dense = [
        step for step in model.graph.node if step.op_type == "MatMul" and step.input[1] in kernels
    ]
    settings: dict[str, Any] = {
        "per_channel": True,
        "nodes_to_quantize": [step.name for step in dense],
    }
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, path := Path(scratch, "model.onnx"))
        if way == "quantize_static":  # It is calibrated on test images, which can only help it.
            images = _Calibration(map(backbone.pixels, paths[:_CALIBRATION_IMAGES]))
            quantization.quantize_static(
                path, path, images, op_types_to_quantize=["MatMul"], **settings
            )
        else:
            quantization.quantize_dynamic(path, path, ["MatMul"], **settings, **_THEIRS[way])
        session = sessions.start(path.read_bytes(), threads=1)

    def embed(path: Path) -> np.ndarray:
        return session.run(None, {"pixels": backbone.pixels(path)[None]})[0][0]

    return np.stack([row for _, row in threads.ahead(embed, paths, 2 * threads.cores())])


def head_in_8_bits(predictor: Predictor) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function from embeddings to logits that quantises a linear head too."""
    served = {name: leaf.astype(np.float32) for name, leaf in predictor.served.items()}
    row = nodes.given("row", (1, len(served["kernel"])), np.float32)
    logits = quantising.in_8_bits(translate(predictor.head.logits, served, row))
    session = writing.session_of({"logits": logits})
    return lambda rows: np.stack([session.run(None, {"row": r[None, None]})[0][0, 0] for r in rows])


def main() -> None:
    """Prints a line for each way, beside float32 on the same images."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=options.count, default=2000)
    parser.add_argument("--theirs", type=int, default=500, help="images for ONNX Runtime's ways")
    arguments = parser.parse_args()
    predictor, _ = serving.open_model(arguments.model)
    every = sorted(
        path for name in predictor.classes for path in (arguments.folder / name).iterdir()
    )
    paths = [every[k] for k in np.random.default_rng(0).permutation(len(every))[: arguments.images]]
    truth = np.array([predictor.classes.index(path.parent.name) for path in paths])
    exact, threshold = ours(predictor.backbone, paths), predictor.threshold()
    expected = predictor.logits(exact).argmax(axis=1)

    def report(
        way: str, rows: np.ndarray, logits: Callable[..., np.ndarray] = predictor.logits
    ) -> None:
        count, answers = len(rows), logits(rows).argmax(axis=1)
        gains = 100.0 * (answers == truth[:count]) - 100.0 * (expected == truth)[:count]
        errors = np.linalg.norm(rows - exact[:count], axis=1) / np.linalg.norm(
            exact[:count], axis=1
        )
        print(
            f"{way}, {count} images: {np.mean(answers == truth[:count]):.2%} right, "
            f"{gains.mean():+.2f} ± {gains.std() / count**0.5:.2f} points; "
            f"{np.mean(answers == expected[:count]):.1%} the same labels; embeddings off by "
            f"{errors.mean():.1%}; {np.mean(predictor.novelty(rows) > threshold):.1%} unknown",
            flush=True,
        )

    report("float32", exact)
    report("--fast", fast := ours(predictor.backbone.fast, paths))
    report("--fast, and the head in 8 bits", fast, head_in_8_bits(predictor))
    if arguments.theirs:
        report("--fast", fast[: arguments.theirs])
        for way in _THEIRS:
            report(way, theirs(way, predictor.backbone, paths[: arguments.theirs]))


if __name__ == "__main__":
    main()
