"""What a user would run instead of `clvit predict`, on the weights of clvit's own export."""

import functools
import json
import sys
import timeit
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

from benchmarks.serving import Engine
from clvit.data.threads import cores
from clvit.inference.graphs import sessions

_BATCH_SIZES = (2, 8)


class Baseline(Engine):
    """Prepares a batch on all cores, and then runs it on all cores."""

    def load(self) -> None:
        self.export = self.work / "export"
        self.classes = json.loads((self.export / "classes.json").read_text())
        self.processor = transformers.AutoImageProcessor.from_pretrained(self.export)
        self.model = transformers.AutoModelForImageClassification.from_pretrained(self.export)
        self.threads, self.batch_size = ThreadPoolExecutor(cores()), _BATCH_SIZES[0]

    def prepared(self, image: Image.Image) -> torch.Tensor:
        """Returns the network's input."""
        return self.processor(image, return_tensors="pt").pixel_values[0]

    def logits(self, batch: torch.Tensor) -> Any:
        """Runs the network."""
        return self.model(batch).logits

    def warm_up(self) -> None:
        """Also keeps the batch size that is the faster on this machine."""
        paths = next(self._turns)

        def seconds(batch_size: int) -> float:
            self.batch_size = batch_size
            return min(timeit.repeat(functools.partial(self.labels, paths), number=1, repeat=2))

        self.batch_size = min(_BATCH_SIZES, key=seconds)

    @torch.inference_mode()
    def labels(self, paths: Sequence[Path]) -> list[str]:
        labels = []
        for start in range(0, len(paths), self.batch_size):
            inputs = self.threads.map(self._read, paths[start : start + self.batch_size])
            best = np.argmax(np.asarray(self.logits(torch.stack([*inputs]))), axis=1)
            labels += [self.classes[place] for place in best]
        return labels

    def _read(self, path: Path) -> torch.Tensor:
        with Image.open(path) as image:
            return self.prepared(ImageOps.exif_transpose(image).convert("RGB"))


class Transformers(Baseline):
    """transformers' processor and model, on PyTorch."""


class Timm(Baseline):
    """timm's transform and DINOv2-S."""

    def load(self) -> None:
        import timm

        super().load()
        size, own = self.processor.crop_size["height"], self.processor
        self.network = timm.create_model("vit_small_patch14_dinov2", img_size=size).eval()
        self.network.load_state_dict(_as_timm_names(self.export))
        self.transform = timm.data.create_transform(
            size,
            interpolation="bicubic",
            mean=own.image_mean,
            std=own.image_std,
            crop_pct=size / own.size["shortest_edge"],
        )

    def prepared(self, image: Image.Image) -> torch.Tensor:
        return self.transform(image)

    def logits(self, batch: torch.Tensor) -> torch.Tensor:
        tokens = self.network.forward_features(batch)
        return self.model.classifier(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1))


class OnnxRuntime(Baseline):
    """transformers' processor, and its model through `torch.onnx.export`."""

    def load(self) -> None:
        super().load()
        self.session = sessions.Session(self.graph())

    def graph(self) -> Path:
        """Writes the file to run."""
        return usual_export(self.export, self.work / f"{type(self).__name__}.onnx")

    def logits(self, batch: torch.Tensor) -> np.ndarray:
        return self.session.run(None, {"pixel_values": batch.numpy()})[0]


class OnnxRuntimeInt8(OnnxRuntime):
    """The same after `quantize_dynamic` of its matrix products."""

    def graph(self) -> Path:
        from onnxruntime.quantization import quantize_dynamic

        path = super().graph()
        quantize_dynamic(path, path, ["MatMul"], per_channel=True)
        return path


class OpenVino(Baseline):
    """The usual export on OpenVINO in float32, tuned for throughput: each core takes an image."""

    mode = "ACCURACY"

    def load(self) -> None:
        super().load()
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        core = openvino.Core()
        model = core.read_model(
            usual_export(self.export, self.work / f"{type(self).__name__}.onnx")
        )
        model.reshape([1, 3, *[self.model.config.image_size] * 2])
        settings = {"EXECUTION_MODE_HINT": self.mode, "PERFORMANCE_HINT": "THROUGHPUT"}
        compiled = core.compile_model(
            self.converted(model), "CPU", settings | {"NUM_STREAMS": cores()}
        )
        self.queue = openvino.AsyncInferQueue(compiled, 2 * cores())

    def converted(self, model: Any) -> Any:
        """Returns the model to compile."""
        return model

    def warm_up(self) -> None:
        self.turn()

    def labels(self, paths: Sequence[Path]) -> list[str]:
        labels = [""] * len(paths)

        def note(request: Any, place: int) -> None:
            labels[place] = self.classes[request.get_output_tensor().data.argmax()]

        self.queue.set_callback(note)
        for place, pixels in enumerate(self.threads.map(self._read, paths)):
            self.queue.start_async([pixels[None].numpy()], place)
        self.queue.wait_all()
        return labels


class OpenVinoInt8(OpenVino):
    """The same after NNCF's quantisation for transformers, calibrated on the warm-up's images."""

    mode = "PERFORMANCE"  # What is not in 8 bits may be in bfloat16, as in ours.

    def converted(self, model: Any) -> Any:
        import nncf

        images = nncf.Dataset([self._read(path)[None].numpy() for path in self.first_files])
        return nncf.quantize(model, images, model_type=nncf.ModelType.TRANSFORMER)


def usual_export(export: Path, path: Path) -> Path:
    """Writes transformers' model in `export` as ONNX, with a batch of any size."""
    model = transformers.AutoModelForImageClassification.from_pretrained(export)
    example = torch.zeros(2, 3, model.config.image_size, model.config.image_size)
    names: dict[str, Any] = {"input_names": ["pixel_values"], "output_names": ["logits"]}
    torch.onnx.export(
        model, (example,), path, dynamic_axes={"pixel_values": [0]}, dynamo=False, **names
    )
    return path


def _as_timm_names(export: Path) -> dict[str, torch.Tensor]:
    from safetensors.torch import load_file

    theirs = {
        k.removeprefix("dinov2."): v for k, v in load_file(export / "model.safetensors").items()
    }
    names = {"cls_token": "embeddings.cls_token", "pos_embed": "embeddings.position_embeddings"}
    layers = {"patch_embed.proj": "embeddings.patch_embeddings.projection", "norm": "layernorm"}
    joined = {}
    for k in range(12):
        ours, block = f"blocks.{k}", f"encoder.layer.{k}"
        names |= {f"{ours}.ls{n}.gamma": f"{block}.layer_scale{n}.lambda1" for n in (1, 2)}
        layers |= {f"{ours}.{n}": f"{block}.{n}" for n in ("norm1", "norm2", "mlp.fc1", "mlp.fc2")}
        layers[f"{ours}.attn.proj"] = f"{block}.attention.output.dense"
        for kind in ("weight", "bias"):
            parts = (f"{block}.attention.attention.{n}.{kind}" for n in ("query", "key", "value"))
            joined[f"{ours}.attn.qkv.{kind}"] = torch.cat([theirs[part] for part in parts])
    names |= {
        f"{a}.{kind}": f"{b}.{kind}" for a, b in layers.items() for kind in ("weight", "bias")
    }
    return {name: theirs[other] for name, other in names.items()} | joined
