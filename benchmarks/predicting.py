"""Times JPEG files to labels: python -m benchmarks.predicting MODEL_DIR FOLDER --out=FILE.json

MODEL_DIR is a DINOv2-S. Each engine has its own process, and they take turns on the same files.
"""

import argparse
import contextlib
import importlib.metadata
import itertools
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from benchmarks.workers import Worker
from clvit.api.loading import open_model
from clvit.commands import options
from clvit.data.threads import cores
from clvit.export import onnx_export, safetensors_export
from clvit.storage import files

ENGINES = {
    "predict": "serving.Predict",
    "predict_fast": "serving.PredictFast",
    "predict_on_openvino": "serving.PredictOnOpenVino",
    "predict_fast_on_openvino": "serving.PredictFastOnOpenVino",
    "predict_by_jax": "serving.PredictByJax",
    "export": "serving.Export",
    "export_int8": "serving.ExportInt8",
    "transformers": "baselines.serving.Transformers",
    "timm": "baselines.serving.Timm",
    "onnxruntime": "baselines.serving.OnnxRuntime",
    "onnxruntime_int8": "baselines.serving.OnnxRuntimeInt8",
    "openvino": "baselines.serving.OpenVino",
    "openvino_int8": "baselines.serving.OpenVinoInt8",
}
_LIBRARIES = (
    "jax",
    "nncf",
    "onnxruntime",
    "openvino",
    "pillow",
    "timm",
    "torch",
    "torchvision",
    "transformers",
)
_TURNS, _LEAST_AGREEMENT = 5, 0.9
_WARM_UP = 16  # Enough for `--fast` to have compiled its 8-bit graph, as its peers have.


def enlarged(paths: Sequence[Path], folder: Path) -> list[Path]:
    """Writes them at 12 megapixels, with grain that makes them as large as a phone's files."""
    grain = np.random.default_rng(0).normal(0, 4, (3000, 4000, 1)).astype(np.int16)
    written = [folder / f"large{place}.jpg" for place in range(len(paths))]
    for path, target in zip(paths, written, strict=True):
        with Image.open(path) as image:
            pixels = np.asarray(ImageOps.fit(image.convert("RGB"), (4000, 3000))) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(target, quality=92)
    return written


def in_turns(paths: Sequence[Path], count: int) -> list[list[Path]]:
    """Returns `count` files in `_TURNS` lists. Too few are used again, and no engine keeps any."""
    chosen = [*itertools.islice(itertools.cycle(paths), count)]
    return [chosen[turn::_TURNS] for turn in range(_TURNS)]


def compare(workers: dict[str, Worker], turns: Sequence[Sequence[Path]]) -> dict[str, Any]:
    """Returns each engine's rates, and how many of its labels are those of the first engine."""
    taken = [{name: worker.call("turn") for name, worker in workers.items()} for _ in turns]
    labels = {name: np.concatenate([turn[name][1] for turn in taken]) for name in workers}
    results = {}
    for name, own in labels.items():
        same = float(np.mean(own == next(iter(labels.values()))))
        if same < _LEAST_AGREEMENT and not name.endswith("int8"):  # There it is a finding.
            raise SystemExit(f"{name} gives other labels: only {same:.0%} are the same.")
        results[name] = {
            "images_per_second": len(own) / sum(turn[name][0] for turn in taken),
            "by_turn": [len(turn[name][1]) / turn[name][0] for turn in taken],
            "same_labels": same,
        }
    return results


def main() -> None:
    """Writes an object with an entry for each kind of photograph, and prints the rates."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path, help="with .jpg files")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--photographs", type=options.count, default=1000)
    parser.add_argument("--large", type=options.count, default=40, help="of 12 megapixels")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=[*ENGINES])
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.rglob("*.jpg"))
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        work = Path(scratch)
        predictor, _ = open_model(shutil.copytree(arguments.model, work / "model"))
        safetensors_export.write(predictor, work / "export")
        if "export" in arguments.engines:
            onnx_export.write(predictor, work / "onnx")
        if "export_int8" in arguments.engines:
            onnx_export.write(predictor, work / "int8", int8=True)
        large = enlarged(paths[:: max(1, len(paths) // 10)], work)
        kinds = {
            "photographs": in_turns(paths, arguments.photographs),
            "12_megapixels": in_turns(large, arguments.large),
        }
        turns = [paths[:_WARM_UP], *itertools.chain(*kinds.values())]
        workers = {
            name: stack.enter_context(Worker(ENGINES[name], work, turns))
            for name in arguments.engines
        }
        for worker in workers.values():
            worker.wait()
        for worker in workers.values():
            worker.call("warm_up")
        installed = {
            one.name.lower(): one.version for one in [*importlib.metadata.distributions()][::-1]
        }
        results: dict[str, Any] = {
            "cores": cores(),
            **{name: installed.get(name) for name in _LIBRARIES},
        }
        results["large_megabytes"] = np.mean([path.stat().st_size for path in large]) / 1e6
        for kind, own in kinds.items():
            results[kind] = compare(workers, own)
            files.write_json(arguments.out, results)
            for name, entry in results[kind].items():
                print(
                    f"{kind}, {name}: {entry['images_per_second']:.1f} images a second", flush=True
                )


if __name__ == "__main__":
    main()
