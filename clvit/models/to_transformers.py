"""Writes a pretrained backbone and a linear head in transformers' layout, and reads them back."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import PyTree
from PIL import Image

from clvit.data.augment.transforms import Transform
from clvit.errors import UserError
from clvit.models import adapting, families
from clvit.models.checkpoint import Checkpoint, Tensors, to_tensors
from clvit.models.families.family import Export


def fits(spec: Any, head_inputs: int = 1) -> bool:
    """Whether transformers has this architecture, once the adapters are folded into its kernels.

    With two `head_inputs`, its classifier must read the mean patch token too.
    """
    export = families.of(spec).export(spec, spec.patch_size)
    has_layout = export is not None and export.head_inputs >= head_inputs
    return has_layout and all(adapter.can_fold for adapter in spec.adapters)


def tensors(params: PyTree, head: Mapping[str, np.ndarray], spec: Any) -> Tensors:
    """Returns the backbone's tensors, and the head's under "classifier"."""
    patches = len(params["encoder"].get("positions", ()))  # The root drops a class token's row.
    export = _export(spec, spec.patch_size * math.isqrt(patches))
    backbone = to_tensors(adapting.folded(params, spec), export.links)
    backbone |= {name: np.zeros(shape, np.float32) for name, shape in export.blanks.items()}
    unread = export.head_inputs * spec.width - len(head["kernel"])
    kernel = np.pad(head["kernel"], ((0, unread), (0, 0)))
    classifier = {"classifier.weight": kernel.T, "classifier.bias": head["bias"]}
    return {export.prefix + name: leaf for name, leaf in backbone.items()} | classifier


def read_back(
    written: Tensors, spec: Any, image_size: int, source: str, head_inputs: int = 1
) -> tuple[PyTree, Tensors]:
    """Undoes `tensors`: returns equivalent backbone parameters, and the head."""
    export, checkpoint = _export(spec, image_size), Checkpoint(source, {}, written)
    checkpoint.strip(export.prefix)
    params = checkpoint.params(export.links, [*export.blanks, "classifier.*"])
    head = {
        "kernel": written["classifier.weight"].T[: head_inputs * spec.width],
        "bias": written["classifier.bias"],
    }
    # The adapters are merged into the kernels, so their own parameters can start as a no-op.
    return adapting.with_missing(params, spec, seed=0), head


def config(spec: Any, image_size: int, names: Sequence[str]) -> dict[str, Any]:
    """Returns `config.json`."""
    return _export(spec, image_size).config | {
        "id2label": dict(enumerate(names)),
        "label2id": {name: column for column, name in reversed([*enumerate(names)])},
    }


def preprocessing(
    transform: Transform, mean: Sequence[float], std: Sequence[float]
) -> dict[str, Any]:
    """Returns `preprocessor_config.json`, which follows `Transform.plain`."""
    side, stretches = round(transform.size / transform.eval_crop), transform.eval_stretch
    return {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": True,
        "do_resize": True,
        "size": {"height": side, "width": side} if stretches else {"shortest_edge": side},
        "resample": int(Image.Resampling.BILINEAR if stretches else Image.Resampling.BICUBIC),
        "do_center_crop": True,
        "crop_size": {"height": transform.size, "width": transform.size},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": list(mean),
        "image_std": list(std),
    }


def _export(spec: Any, image_size: int) -> Export:
    if not (export := fits(spec) and families.of(spec).export(spec, image_size)):
        raise UserError("transformers has no architecture for this backbone and its adapters.")
    return export
