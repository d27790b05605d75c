"""Writes a model as one ONNX file that maps images of any size to answers and embeddings."""

import importlib.resources
import json
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx

from clvit.classifier import agreement, image_files, thresholds
from clvit.classifier.predictor import Predictor
from clvit.errors import UserError
from clvit.export import contents, self_check
from clvit.export.contents import CLASSES, DECODER, GRAPH
from clvit.heads import novelty
from clvit.inference import runtime
from clvit.inference.graphs import nodes, quantising, resizing, sessions, writing
from clvit.inference.graphs.nodes import Node
from clvit.inference.graphs.translation import translate
from clvit.storage import files, outputs

README = "README.md"
_MOST_BYTES = 2_000_000_000  # Protocol buffers end at 2 GiB.


def write(
    predictor: Predictor, out: Path, int8: bool = False, check_on: Sequence[Path] = ()
) -> tuple[float, list[agreement.Agreement]]:
    """Writes the export's files into `out`, unless they fail their check against `predict`.

    Returns the graph's megabytes, and how well it agrees on each set of images.
    """
    contents.require_free(out, GRAPH)
    image_files.require_paths(check_on)
    _refuse_too_large(predictor, int8)
    decoder = contents.decoder(predictor)
    checker, exact = self_check.Checker.of(predictor, decoder), graph(predictor, int8=False)
    model = writing.as_model(graph(predictor, int8=True) if int8 else writing.folded(exact))
    session = sessions.start(model.SerializeToString())
    # Rounding to 8 bits could hide a wrong translation, so that is judged before it.
    checker.require_exact(writing.session_of(exact) if int8 else session)
    agreements = (checker.in_8_bits if int8 else checker.in_float32)(session, check_on)

    threshold = predictor.threshold() if predictor.held_out else None
    others = {
        CLASSES: files.as_json_bytes(
            {"classes": predictor.classes, "novelty_threshold": threshold}
        ),
        DECODER: decoder,
        README: _readme(predictor, int8, agreements).encode(),
    }
    about = {"classes": json.dumps(predictor.classes)}
    if threshold is not None:
        about["novelty_threshold"] = repr(threshold)
    onnx.helper.set_model_props(model, about)
    content = model.SerializeToString()
    outputs.replace(out, "export", {GRAPH: content} | others)
    return len(content) / 1e6, agreements


def graph(predictor: Predictor, int8: bool) -> dict[str, Node]:
    """Returns the outputs. The head is in float32 either way."""
    backbone = predictor.backbone
    image = nodes.given("image", ("height", "width", 3), np.uint8)
    pixels = resizing.resized(image, backbone.transform, backbone.decoding.short_side)
    if not int8:
        return _answers(predictor, runtime.embedding(backbone.network, backbone.params, pixels))
    of_one = quantising.in_8_bits(runtime.embedding(backbone.network, backbone.params))
    of_one = writing.folded({"embedding": of_one})["embedding"]
    return writing.folded(_answers(predictor, writing.image_by_image(of_one, pixels)))


def _answers(predictor: Predictor, embedding: Node) -> dict[str, Node]:
    served, detector = (
        {name: leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)) for name, leaf in own.items()}
        for own in (predictor.served, predictor.detector)
    )
    # A class of several columns takes their greatest. The others repeat theirs to fill the row.
    owners, most = predictor.class_of_column, np.bincount(predictor.class_of_column).max()
    columns = [np.resize(np.flatnonzero(owners == own), most) for own in range(owners.max() + 1)]

    def answer(_: object, embedding: Any) -> dict[str, Any]:
        logits = predictor.head.logits(served, embedding[None])
        if most > 1:
            logits = logits[:, np.stack(columns)].max(axis=2)
        strangeness = novelty.score(detector, embedding[None], logits)[0]
        return {"probabilities": jax.nn.softmax(logits[0]), "novelty": strangeness}

    results = translate(answer, {}, embedding)
    return {name: results[name] for name in ("probabilities", "novelty")} | {"embedding": embedding}


def _refuse_too_large(predictor: Predictor, int8: bool) -> None:
    backbone, head = (
        sum(leaf.size for leaf in jax.tree.leaves(part))
        for part in (predictor.backbone.params, (predictor.served, predictor.detector))
    )
    if (size := (1 if int8 else 4) * backbone + 4 * head) > _MOST_BYTES:
        fix = "Add --int8" if backbone + 4 * head <= _MOST_BYTES else "Export it without --format"
        raise UserError(f"An ONNX file holds at most 2 GB, and this needs {size / 1e9:.1f}. {fix}.")


def _readme(predictor: Predictor, int8: bool, agreements: Sequence[agreement.Agreement]) -> str:
    notes = ["Its dense layers are in 8 bits, and it takes a batch's images in turn."] * int8
    if predictor.held_out:
        notes.append(
            f"About {thresholds.UNKNOWN_RATE:.0%} of known images exceed the `novelty_threshold` "
            f"in `{CLASSES}`."
        )
    template = importlib.resources.files(__package__).joinpath("onnx_readme.md").read_text("utf-8")
    return string.Template(template).substitute(
        classes=len(predictor.classes),
        width=predictor.backbone.network.embedding_width,
        opset=writing.OPSET,
        notes="".join(f"\n{note}" for note in notes),
        agreements="\n".join(f"- {one}" for one in agreements),
    )
