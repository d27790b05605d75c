"""Writes our ViT and a linear head as transformers' image classifier."""

from collections.abc import Mapping, Sequence
from typing import Any

import einops
import numpy as np
from jaxtyping import PyTree
from PIL import Image

from clvit.data.transforms import Transform
from clvit.models import layouts, vit

_Tensors = dict[str, np.ndarray]


def tensors(params: PyTree, head: Mapping[str, np.ndarray], spec: vit.Spec) -> _Tensors:
    """Undoes `layouts.convert`. Only transformers' DINOv2 has layer scales."""
    layout, encoder = _layout(spec), params["encoder"]
    embed = einops.rearrange(
        encoder["embed"]["kernel"], "(p q c) w -> w c p q", c=3, p=spec.patch_size
    )
    backbone = {
        layout.class_token: encoder["class_token"][None, None],
        layout.positions: encoder["positions"][None],
        f"{layout.embed}.weight": embed,
        f"{layout.embed}.bias": encoder["embed"]["bias"],
        **_layer(layout.norm, params["readout"]["norm"]),
    }
    blocks = [*(encoder[f"block{k}"] for k in range(spec.depth - 1)), params["readout"]["block"]]
    for number, block in enumerate(blocks):
        qkv = zip(np.split(block["qkv_kernel"], 3, 1), np.split(block["qkv_bias"], 3), strict=True)
        parts = {
            **{
                name: {"kernel": k, "bias": b} for name, (k, b) in zip(layout.qkv, qkv, strict=True)
            },
            **{getattr(layout, name): block[name] for name in ("norm1", "out", "norm2")},
            **{getattr(layout, name): block["mlp"][name] for name in ("up", "down")},
        }
        at = f"{layout.block}.{number}."
        for name, part in parts.items():
            backbone |= _layer(at + name, part)
        if spec.layer_scale:
            backbone |= {at + name: block[f"scale{k}"] for k, name in enumerate(layout.scales, 1)}
    if spec.layer_scale:  # That classifier also reads the patches' mean, which ours ignores.
        backbone["embeddings.mask_token"] = np.zeros((1, spec.width), np.float32)
        head = {**head, "kernel": np.pad(head["kernel"], ((0, spec.width), (0, 0)))}
    prefixed = {f"{_model_type(spec)}.{name}": leaf for name, leaf in backbone.items()}
    return prefixed | _layer("classifier", head)


def read_back(
    written: _Tensors, spec: vit.Spec, image_size: int, source: str
) -> tuple[PyTree, dict[str, np.ndarray]]:
    """Returns the parameters and the head that `tensors` was given."""
    found = layouts.Tensors(written, source)
    params = layouts.convert(found, _layout(spec), spec, image_size // spec.patch_size, True)
    kernel = written["classifier.weight"].T[: spec.width]
    return params, {"kernel": kernel, "bias": written["classifier.bias"]}


def config(spec: vit.Spec, image_size: int, names: Sequence[str]) -> dict[str, Any]:
    """Returns `config.json`."""
    hidden = (
        {"mlp_ratio": spec.hidden // spec.width}
        if spec.layer_scale
        else {"intermediate_size": spec.hidden}
    )
    return {
        "architectures": [f"{'Dinov2' if spec.layer_scale else 'ViT'}ForImageClassification"],
        "model_type": _model_type(spec),
        "image_size": image_size,
        "patch_size": spec.patch_size,
        "hidden_size": spec.width,
        "num_attention_heads": spec.heads,
        "num_hidden_layers": spec.depth,
        **hidden,
        "hidden_act": spec.activation,
        "layer_norm_eps": spec.epsilon,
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


def _layout(spec: vit.Spec) -> layouts.Layout:
    return layouts.TRANSFORMERS_DINOV2 if spec.layer_scale else layouts.TRANSFORMERS_VIT


def _model_type(spec: vit.Spec) -> str:
    return "dinov2" if spec.layer_scale else "vit"


def _layer(name: str, part: Mapping[str, np.ndarray]) -> _Tensors:
    weight = part["scale"] if "scale" in part else part["kernel"].T
    return {f"{name}.weight": weight, f"{name}.bias": part["bias"]}
