"""Loads a pretrained backbone from a Hugging Face name or a local folder, or several as "A+B".

Weights without a config, such as iBOT's state dict saved as model.safetensors, are read in timm's
layout with heads of width 64. They need `model.mean` and `model.std`.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import math
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from jaxtyping import PyTree

from clvit.errors import UserError
from clvit.models import hub, vit
from clvit.models.checkpoint import Checkpoint, Tensors, refusal
from clvit.models.families import FAMILIES
from clvit.storage import files
from clvit.storage.network import checkpoints_in

_WEIGHTS = "model.safetensors", "pytorch_model.bin"  # The first that is there is read.
_LOADERS = {kind: one.load for one in FAMILIES.values() if one.load for kind in one.model_types}


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A loaded backbone. `mean`, `std` and `pinned` (NAME@COMMIT) are empty if they are unknown.

    If it has `others`, then its `params`, `sha256` and `pinned` cover them too.
    """

    spec: vit.Spec
    params: PyTree
    mean: tuple[float, ...]
    std: tuple[float, ...]
    sha256: str
    pinned: str
    others: tuple["Pretrained", ...] = ()


class Framing(NamedTuple):
    """How a picture becomes a square: `augment.eval_crop` and `augment.eval_stretch`."""

    crop: float
    stretch: bool


def load(weights: str, image_size: int) -> Pretrained:
    """Reads the backbones, with their position embeddings resized for `image_size`."""
    first, *others = every = [_load_one(source, image_size) for source in checkpoints_in(weights)]
    if not others:
        return first
    return dataclasses.replace(
        first,
        params=_together([one.params for one in every]),
        sha256=hashlib.sha256("".join(one.sha256 for one in every).encode()).hexdigest(),
        pinned="+".join(one.pinned for one in every) if all(one.pinned for one in every) else "",
        others=tuple(others),
    )


def framing(weights: str) -> Framing | None:
    """Returns what the first checkpoint's image processor does, or None if it does not say."""
    found = hub.Files(source := checkpoints_in(weights)[0])
    with _reading(source):
        processor = _processor(found, _config(found))
        if crop := processor.get("crop_pct"):  # timm's.
            return Framing(min(float(crop), 1.0), processor.get("crop_mode") == "squash")
        if not (size := processor.get("size")):
            return None
        crop_size = processor.get("crop_size") if processor.get("do_center_crop") else None
        # A bare number is the short side if a crop follows, and otherwise both sides.
        stretch = "height" in size if isinstance(size, dict) else not crop_size
        return Framing(min(_side(crop_size or size) / _side(size), 1.0), stretch)


def params_of(weights: str, image_size: int) -> PyTree:
    """Returns the parameters that `load` would, without reading how images are prepared."""
    found = map(hub.Files, checkpoints_in(weights))
    return _together([_converted(one, image_size)[1] for one in found])


def fetch(weights: str) -> None:
    """Gets the checkpoints' weights without reading them, or says how to get them."""
    for found in map(hub.Files, checkpoints_in(weights)):
        _config(found)
        if _weights(found)[0].suffix != ".safetensors":
            _require_torch(found.source)


def _load_one(source: str, image_size: int) -> Pretrained:
    found = hub.Files(source)
    spec, params = _converted(found, image_size)
    with _reading(source):
        mean, std = _normalisation(_processor(found, _config(found)))
    return Pretrained(spec, params, mean, std, _digest(_weights(found)), found.pinned)


def _together(params: list[PyTree]) -> PyTree:
    """Nests further backbones' parameters under the names that Flax gives `Classifier.others`."""
    return params[0] | {f"others_{place}": own for place, own in enumerate(params[1:])}


def _converted(found: hub.Files, image_size: int) -> tuple[vit.Spec, PyTree]:
    source = found.source
    with _reading(source):
        config, paths = _config(found), _weights(found)
        tensors = {name: leaf for path in paths for name, leaf in _read(path, source).items()}
    checkpoint = Checkpoint(source, config, tensors)
    del tensors  # Each is then freed once it has been converted.
    return _LOADERS[config.get("model_type", "")](checkpoint, image_size)


@contextlib.contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {source}: {error}.\nFetch or copy it again.") from error


def _require_torch(source: str) -> None:
    if not importlib.util.find_spec("torch"):
        raise UserError(
            f"{source} has its weights only as {_WEIGHTS[1]}, which PyTorch must read.\n"
            "Install it with `pip install torch`. The models that you make will not need it."
        )


def _json(found: hub.Files, name: str) -> dict[str, Any]:
    if not isinstance(content := files.read_json(path) if (path := found.find(name)) else {}, dict):
        raise ValueError(f"{name} holds no JSON object")
    return content


def _config(found: hub.Files) -> dict[str, Any]:
    """Reads `config.json`, and rejects an unsupported model before its weights are downloaded."""
    config = _json(found, "config.json")
    if config.get("model_type", "") not in _LOADERS:
        raise refusal(found.source, f"is a {config['model_type']} model")
    if "auto_map" in config:
        raise refusal(found.source, "is defined by code of its own, which clvit does not run")
    if "quantization_config" in config:
        raise refusal(found.source, "is quantised")
    return config


def _weights(found: hub.Files) -> list[Path]:
    """Returns the weights file, or all its shards."""
    for name in _WEIGHTS:
        if path := found.find(name):
            return [path]
        if index := _json(found, f"{name}.index.json").get("weight_map"):
            paths = {shard: found.find(Path(shard).name) for shard in sorted(set(index.values()))}
            if missing := [shard for shard, path in paths.items() if not path]:
                raise ValueError(f"the shard {missing[0]} is missing")
            return [path for path in paths.values() if path]
    raise UserError(
        f"{found.source} has no weights. It should hold {_WEIGHTS[0]} or {_WEIGHTS[1]}, or shards."
    )


def _read(path: Path, source: str) -> Tensors:
    if path.suffix == ".safetensors":
        return safetensors.numpy.load_file(path)
    _require_torch(source)
    import torch

    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path.name} is damaged, or holds more than tensors") from error
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise ValueError(f"{path.name} is not a plain state dict")
    return {
        k: (v.float() if v.is_floating_point() else v).detach().numpy() for k, v in state.items()
    }


def _digest(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            for piece in iter(functools.partial(file.read, 1 << 20), b""):
                digest.update(piece)
    return digest.hexdigest()


def _processor(found: hub.Files, config: dict[str, Any]) -> dict[str, Any]:
    """Returns the preprocessing settings, under the keys of transformers' image processors."""
    if "model_type" not in config:
        timm = config.get("pretrained_cfg", {})
        return timm | {"image_mean": timm.get("mean"), "image_std": timm.get("std")}
    alone = _json(found, "preprocessor_config.json")
    return alone or _json(found, "processor_config.json").get("image_processor", {})


def _normalisation(processor: dict[str, Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns each channel's mean and deviation for pixels in [0, 1], or () if it states none."""
    stated = processor.get("image_mean"), processor.get("image_std")
    mean, std = stated if processor.get("do_normalize", True) else (0, 1)
    if mean is None or std is None:
        return (), ()
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    scale = 1 if math.isclose(255 * factor, 1, rel_tol=1e-6) else 255 * factor
    mean, std = (np.broadcast_to(np.divide(values, scale), 3).tolist() for values in (mean, std))
    return tuple(mean), tuple(std)


def _side(size: int | dict[str, int | None]) -> int:
    return min(filter(None, size.values())) if isinstance(size, dict) else size
