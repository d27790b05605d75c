"""Loads a pretrained ViT from a Hugging Face name or a local folder."""

import contextlib
import dataclasses
import hashlib
import logging
import re
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.numpy
from jaxtyping import PyTree

from clvit import files
from clvit.errors import UserError
from clvit.models import layouts, vit

log = logging.getLogger(__name__)

_WEIGHTS = "model.safetensors"
_FILES = [_WEIGHTS, "config.json", "preprocessor_config.json"]


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A backbone, its normalisation or else (), and its weights file's digest."""

    spec: vit.Spec
    params: PyTree
    mean: tuple[float, ...]
    std: tuple[float, ...]
    sha256: str


def load(source: str, image_size: int) -> Pretrained:
    """Reads the backbone, with its position embeddings resized for `image_size`."""
    folder = _fetch(source)
    try:
        tensors = layouts.Tensors(safetensors.numpy.load_file(folder / _WEIGHTS), source)
        config, preprocessing = (_read_config(folder / name) for name in _FILES[1:])
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(
            f"Cannot read {source}: {error}.\nIt should hold {_WEIGHTS} and config.json."
        ) from error

    if "model_type" in config:
        layout, stated = _describe_transformers(config, preprocessing, tensors)
    else:
        layout, stated = layouts.TIMM, _describe_timm(config, tensors)
    width, *_, patch_size = tensors.shape(f"{layout.embed}.weight")
    spec = vit.Spec(
        patch_size=patch_size,
        width=width,
        heads=stated["heads"] or max(1, width // 64),
        depth=stated["depth"],
        hidden=tensors.shape(f"{layout.block}.0.{layout.up}.weight")[0],
        activation=stated["activation"],
        epsilon=stated["epsilon"],
        layer_scale=any(name.endswith(layout.scales) for name in tensors.left),
    )
    if spec.activation not in vit.ACTIVATIONS:
        raise tensors.refusal(f"uses the activation {spec.activation}")
    if image_size % patch_size:
        raise UserError(
            f"model.image_size={image_size} must be a multiple of {patch_size}, "
            f"the patch size of {source}."
        )
    params = layouts.convert(tensors, layout, spec, image_size // patch_size, stated["qkv_bias"])
    if not stated["mean"]:
        log.warning(
            "%s does not state its normalisation, so model.mean and model.std are used.", source
        )
    mean, std = (tuple(stated[name] or ()) for name in ("mean", "std"))
    with (folder / _WEIGHTS).open("rb") as file:
        return Pretrained(spec, params, mean, std, hashlib.file_digest(file, "sha256").hexdigest())


def _read_config(path: Path) -> dict[str, Any]:
    return files.read_json(path) if path.exists() else {}


def _describe_transformers(
    config: dict[str, Any], preprocessing: dict[str, Any], tensors: layouts.Tensors
) -> tuple[layouts.Layout, dict[str, Any]]:
    known = {
        "vit": (layouts.TRANSFORMERS_VIT, 1e-12),
        "dinov2": (layouts.TRANSFORMERS_DINOV2, 1e-6),
    }
    if config["model_type"] not in known:
        raise tensors.refusal(f"is a {config['model_type']} model")
    layout, epsilon = known[config["model_type"]]
    return layout, {  # Older files leave out what equals transformers' default.
        "heads": config.get("num_attention_heads", 12),
        "depth": config.get("num_hidden_layers", 12),
        "activation": config.get("hidden_act", "gelu"),
        "epsilon": config.get("layer_norm_eps", epsilon),
        "qkv_bias": config.get("qkv_bias", True),
        "mean": preprocessing.get("image_mean"),
        "std": preprocessing.get("image_std"),
    }


def _describe_timm(config: dict[str, Any], tensors: layouts.Tensors) -> dict[str, Any]:
    """timm keeps sizes in its code, so the tensors speak first. Bare weights have no config."""
    arguments, normalisation = config.get("model_args", {}), config.get("pretrained_cfg", {})
    if config.get("global_pool", "token") != "token":
        raise tensors.refusal("does not read its features from the class token")
    blocks = [
        int(match[1]) for name in tensors.left if (match := re.match(r"blocks\.(\d+)\.", name))
    ]
    # Heads are 64 wide, except that the huge and larger sizes all have 16 of them.
    is_huge = (
        re.search("huge|giant", config.get("architecture", ""))
        and "dinov2" not in config["architecture"]
    )
    return {
        "heads": arguments.get("num_heads", 16 if is_huge else None),
        "depth": 1 + max(blocks, default=0),
        "activation": arguments.get("act_layer", "gelu"),
        "epsilon": 1e-6,
        "qkv_bias": arguments.get("qkv_bias", True),
        "mean": normalisation.get("mean"),
        "std": normalisation.get("std"),
    }


def _fetch(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists() or source.startswith(("/", ".", "~")):
        raise UserError(
            f"model.weights={source} is not a folder. Give the one that holds {_WEIGHTS}."
        )
    with contextlib.suppress(OSError, ValueError):  # What is cached needs no network.
        cached = huggingface_hub.try_to_load_from_cache(source, _WEIGHTS)
        if isinstance(cached, str) and _has_its_configs(source):
            return Path(cached).parent
    try:
        for name in _FILES[1:]:
            with contextlib.suppress(huggingface_hub.errors.RemoteEntryNotFoundError):
                huggingface_hub.hf_hub_download(source, name)
        return Path(huggingface_hub.hf_hub_download(source, _WEIGHTS)).parent
    except Exception as error:  # The hub's, the HTTP client's and the disk's errors share no base.
        raise UserError(
            f"Could not fetch model.weights={source}: {str(error).strip().splitlines()[0]}\n"
            f"Check the name, or download {', '.join(_FILES)} elsewhere and give their folder."
        ) from error


def _has_its_configs(source: str) -> bool:
    """Whether each is cached or known not to exist. Another program may have skipped one."""
    return all(
        huggingface_hub.try_to_load_from_cache(source, name) is not None for name in _FILES[1:]
    )
