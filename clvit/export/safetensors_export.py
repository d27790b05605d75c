"""Writes a model for other programs to serve, and reads it back. It holds no image or teacher."""

import contextlib
import dataclasses
import importlib.metadata
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jaxtyping import Array, Float, UInt8

from clvit.classifier.predictor import Predictor
from clvit.config import default_config
from clvit.data.augment.transforms import Transform
from clvit.data.images.decoder import Decoding
from clvit.errors import UserError
from clvit.export import contents
from clvit.export.contents import CLASSES, DECODER, WEIGHTS
from clvit.heads import kind_of
from clvit.inference.backbone import Backbone
from clvit.models import networks, to_transformers
from clvit.models.classifier import Classifier
from clvit.storage import files, migrations, outputs, store, trees, workdir
from clvit.storage.network import Network

PROGRAM, NOVELTY = "model.jaxexport", "novelty.safetensors"
VERSIONS = f"{PROGRAM}.json"  # An older JAX cannot open the program, not even to read its version.


def write(predictor: Predictor, out: Path) -> list[str]:
    """Writes the export's files into `out`, and returns their names."""
    contents.require_free(out, WEIGHTS)
    backbone = predictor.backbone
    network = networks.describe(backbone.model)
    head = {name: leaf.astype(np.float32) for name, leaf in predictor.served.items()}
    about = {
        "format": store.FORMAT,
        "network": dataclasses.asdict(network),
        "head": predictor.head.name,
        "is_linear": head.keys() == {"kernel", "bias"},
        "names": predictor.names,
        "transform": dataclasses.asdict(backbone.transform),
        "decoding": dataclasses.asdict(backbone.decoding),
    }
    program = _program(predictor)
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib")}
    documents: dict[str, Any] = {
        VERSIONS: versions | {"calling_convention_version": program.calling_convention_version},
        CLASSES: predictor.classes,
    }
    if not about["is_linear"]:  # No other library's classifier could hold it.
        tensors = trees.flattened(backbone.params | {"served": head})
    elif _fits_transformers(backbone.model):
        spec = backbone.model.encoder.spec
        tensors = to_transformers.tensors(backbone.params, head, spec)
        documents["config.json"] = to_transformers.config(spec, network.image_size, predictor.names)
    else:
        params = backbone.params | {"head": backbone.params["head"] | {"linear": head}}
        tensors = trees.flattened(params)
    documents["preprocessor_config.json"] = to_transformers.preprocessing(
        backbone.transform, network.mean, network.std
    )
    others = {name: files.as_json_bytes(content) for name, content in documents.items()}
    # In a file of their own, since transformers complains of tensors that it does not know.
    if novelty := trees.flattened({"detector": predictor.detector, "held_out": predictor.held_out}):
        others[NOVELTY] = safetensors.numpy.save(_contiguous(novelty))
        about["files"] = {NOVELTY: outputs.digest(others[NOVELTY])}
    others[DECODER] = contents.decoder(predictor)
    metadata = {"format": "pt", "clvit": json.dumps(about)}
    weights = safetensors.numpy.save(_contiguous(tensors), metadata)
    written = {WEIGHTS: weights, PROGRAM: bytes(program.serialize())} | others
    outputs.replace(out, "export", written)
    return [*written]


def is_export(path: Path) -> bool:
    """Whether `path` is a weights file, or a folder that has one and no model of ours."""
    with files.reading(path):
        return not workdir.has_save(path) and (path.is_file() or (path / WEIGHTS).exists())


def read(path: Path) -> Predictor:
    """Reads an export's folder, or its weights file alone."""
    path = path if path.is_file() else path / WEIGHTS
    about, tensors = _read_weights(path)
    model = networks.build(network := Network.from_json(about["network"]), "auto")
    if not about["is_linear"]:
        params = trees.nested(tensors)
        head = params.pop("served")
    elif _fits_transformers(model):
        spec, inputs = model.encoder.spec, 1 + model.is_joined
        params, head = to_transformers.read_back(tensors, spec, model.image_size, str(path), inputs)
    else:
        params = trees.nested(tensors)
        head = params["head"]["linear"]
    kind, decoding = (
        kind_of(about["head"])(default_config(), network),
        Decoding(**about["decoding"]),
    )
    backbone = Backbone(network, params, Transform(**about["transform"]), decoding)
    return Predictor(backbone, kind, head, about["names"], **_read_novelty(path.parent, about))


def _fits_transformers(model: Classifier) -> bool:
    return not model.others and to_transformers.fits(model.encoder.spec, 1 + model.is_joined)


def _read_novelty(folder: Path, about: dict[str, Any]) -> dict[str, Any]:
    """Returns the detector and the held-out scores, if the export's own file of them is there."""
    with files.reading(folder):
        content = files.read_if_there(folder / NOVELTY)
    if content is None or outputs.digest(content) != about["files"].get(NOVELTY):
        return {}
    return migrations.with_weights(trees.nested(safetensors.numpy.load(content)))


def _read_weights(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with files.reading(path), files.on_disk(path) as local:
        if not (about := _about(local)):
            raise UserError(
                f"{path} is damaged, or is not a model or an export of clvit's. "
                "`clvit export` makes one."
            )
        if about["format"] > store.FORMAT:
            raise UserError(f"{path} was written by a newer clvit. Upgrade clvit to open it.")
        return migrations.export(about), safetensors.numpy.load_file(local)


def _contiguous(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: np.asarray(leaf, order="C") for name, leaf in tensors.items()}


def _about(path: Path) -> dict[str, Any] | None:
    try:
        with files.on_disk(path) as local, safetensors.safe_open(local, "numpy") as file:
            return json.loads((file.metadata() or {}).get("clvit", "null"))
    except (OSError, ValueError, safetensors.SafetensorError):
        return None


def _program(predictor: Predictor) -> jax.export.Exported:
    """Exports pixels -> the probability of each of `classes.json`, in float32, weights included."""
    backbone = predictor.backbone
    served = {name: leaf.astype(np.float32) for name, leaf in predictor.served.items()}
    model = networks.build(networks.describe(backbone.model), "float32")

    def of_one(pixels: UInt8[Array, "side side 3"]) -> Float[Array, " classes"]:
        embedding: Any = model.using(jax.tree.map(jnp.asarray, backbone.params)).embed(pixels[None])
        (logits,) = predictor.head.logits(served, embedding)
        count = len(predictor.classes)
        return jax.nn.softmax(jax.ops.segment_max(logits, predictor.class_of_column, count))

    shape = jax.export.symbolic_shape(f"batch, {model.image_size}, {model.image_size}, 3")
    export = jax.export.export(jax.jit(jax.vmap(of_one)), platforms=("cpu", "cuda", "tpu"))
    with jax.default_matmul_precision("highest"), _without_source_locations():
        return export(jax.ShapeDtypeStruct(shape, np.uint8))


@contextlib.contextmanager
def _without_source_locations() -> Iterator[None]:
    """JAX would note each operation's Python stack, and with it the exporter's install paths."""
    option = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, option)
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, before)
