"""Two small configs whose steps `comparisons` checks. They need no download."""

from pathlib import Path

import numpy as np
import safetensors.numpy
from ml_collections import ConfigDict

from clvit.config import default_config
from clvit.storage import files

# Kernels are chosen by shape, so the ViT has ViT-B/16's 197 tokens and its heads of 64.
_VIT_SIDE, _VIT_PATCH, _VIT_WIDTH, _VIT_HEADS, _VIT_DEPTH = 56, 4, 128, 2, 2


def hc2d(like: ConfigDict, precision: str) -> ConfigDict:
    """Returns HC2D on DyTox, with phases that train all of a small ConViT."""
    config = _two_tasks(like, precision)
    config.method = "dytox_hc2d"
    config.model.update(image_size=16, patch_size=4, width=64, heads=4, depth=1, mlp_ratio=2)
    config.hc2d.update(placement="whole", base_loss="classification", lambda_unit="absolute")
    config.hc2d.update(lambda_ind=40, lambda_pos=3, lambda_neg=4)  # So that every term counts.
    config.memory.size, config.balance.epochs = 8, 0
    return config


def arcl(like: ConfigDict, precision: str, folder: Path) -> ConfigDict:
    """Returns ARCL on a small ViT, whose random weights it writes to `folder`."""
    _write_vit(folder)
    config = _two_tasks(like, precision)
    config.update(method="arcl", fused_attention=like.fused_attention)
    config.model.update(weights=str(folder), image_size=_VIT_SIDE)
    config.train.update(parameters="qkv", optimizer="adam")
    return config


def _two_tasks(like: ConfigDict, precision: str) -> ConfigDict:
    config = default_config()
    # 4 and 8 devices do not divide this batch, so its padding is compared too.
    config.update(batch_size=10, precision=precision)
    config.update(micro_batches=like.micro_batches, remat=like.remat)
    config.data.update(source="digits", class_order=(0, 1, 2, 3), num_tasks=2)
    config.data.update(train_per_class=5, test_per_class=2)
    config.augment.update(padding=1, policy="none", on_device=like.augment.on_device)
    return config


def _write_vit(folder: Path) -> None:
    """Writes a checkpoint as transformers' `ViTModel` would."""
    rng, width = np.random.default_rng(0), _VIT_WIDTH
    layers: dict[str, tuple[int, ...]] = {}
    layers["embeddings.patch_embeddings.projection"] = (width, 3, _VIT_PATCH, _VIT_PATCH)
    norms = ["layernorm"]
    for block in (f"encoder.layer.{index}" for index in range(_VIT_DEPTH)):
        attention = [f"attention.attention.{name}" for name in ("query", "key", "value")]
        for name in (*attention, "attention.output.dense", "intermediate.dense", "output.dense"):
            layers[f"{block}.{name}"] = (width, width)
        norms += [f"{block}.layernorm_before", f"{block}.layernorm_after"]
    tokens = 1 + (_VIT_SIDE // _VIT_PATCH) ** 2
    tensors = {
        "embeddings.cls_token": rng.normal(size=(1, 1, width)),
        "embeddings.position_embeddings": rng.normal(size=(1, tokens, width)),
        **{f"{name}.weight": rng.normal(0, width**-0.5, shape) for name, shape in layers.items()},
        **{f"{name}.weight": np.ones(width) for name in norms},
        **{f"{name}.bias": np.zeros(width) for name in (*layers, *norms)},
    }
    tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    sizes = {"hidden_size": width, "intermediate_size": width, "patch_size": _VIT_PATCH}
    counts = {"num_attention_heads": _VIT_HEADS, "num_hidden_layers": _VIT_DEPTH}
    about = {"model_type": "vit", "image_size": _VIT_SIDE, **sizes, **counts}
    files.write_json(folder / "config.json", about)
    normalisation = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    files.write_json(folder / "preprocessor_config.json", normalisation)
