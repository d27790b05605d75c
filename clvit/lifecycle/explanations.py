"""Pictures of where a model looked: the last block's attention from the class token."""

import functools
import io
import itertools
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float, PyTree

from clvit import files
from clvit.lifecycle.predictor import Predictor
from clvit.models.classifier import Classifier, PixelBatch
from clvit.models.layers import ClassAttention
from clvit.reports import pictures, style

ENDING = ".attention.png"
_SIGNATURE = b"tEXtSoftware\0clvit"  # The PNG chunk that `draw` asks for.


def draw(predictor: Predictor, path: Path, embedding: Float[np.ndarray, " width"]) -> bytes:
    """Returns a PNG of the image as the model sees it, beside its attention and its answer."""
    backbone = predictor.backbone
    pixels, ((name, probability),) = backbone.pixels(path), predictor.ranking(embedding, 1).items()
    by_token = np.asarray(_attention(backbone.model, backbone.params, pixels[None]))[0].mean(axis=1)
    # Of DyTox's task tokens, only one bears on the answer: without it, the logit moves.
    is_kept = ~np.repeat(np.eye(len(by_token), dtype=bool), len(embedding) // len(by_token), axis=1)
    logits = predictor.logits(np.vstack([embedding, is_kept * embedding]))
    with_all, *without = logits[:, predictor.classes.index(name)]
    attention = by_token[np.abs(np.subtract(without, with_all)).argmax()]
    with style.drawing():
        figure, (left, right) = style.panels(2, 2, 2.2, 2.45)
        left.imshow(pixels)
        left.set_title(style.wrapped(path.name.encode(errors="replace").decode()))
        # A few patches take most of a ViT's attention, and would leave all the others dark.
        pictures.overlay(right, pixels, attention, float(np.quantile(attention, 0.98)))
        right.set_title(style.wrapped(f"{name}: {probability:.0%}"))
        for axes in (left, right):
            pictures.bare(axes)
        figure.savefig(png := io.BytesIO(), format="png", metadata={"Software": "clvit"})
    return png.getvalue()


def write(picture: bytes, image: Path, out: Path, taken: set[str]) -> Path:
    """Writes the `picture` of `image` into `out`, and returns its path.

    Its name is not in `taken`, to which it is added. It replaces only an earlier picture of ours.
    """
    stem = image.stem.encode(errors="replace")[:200].decode(errors="ignore")
    names = (f"{stem}{f'-{k}' if k > 1 else ''}{ENDING}" for k in itertools.count(1))
    with files.writing_to(out):
        name = next(name for name in names if name.casefold() not in taken and _is_free(out / name))
        files.write_bytes(out / name, picture)
    taken.add(name.casefold())
    return out / name


def _is_free(path: Path) -> bool:
    return not path.exists() or _SIGNATURE in (files.read_if_there(path) or b"")


@functools.partial(jax.jit, static_argnums=0)
def _attention(model: Classifier, params: PyTree, pixels: PixelBatch) -> ClassAttention:
    bound = model.using(params)
    return bound.readout(bound.encode(pixels))[1]
