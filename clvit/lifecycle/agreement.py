"""Compares an ONNX export's answers with `predict`'s."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from clvit.data import images
from clvit.data.examples import Pixels
from clvit.errors import UserError
from clvit.graphs.sessions import Session
from clvit.inference.runtime import Embedding
from clvit.lifecycle import serving
from clvit.lifecycle.predictor import Predictor

_TOLERANCE = 0.01  # Far above float32's rounding, and far below a wrong operator's effect.
_OTHER_SIZES = ((640, 427), (333, 500), (1024, 768), (75, 100))


@dataclasses.dataclass(frozen=True)
class Agreement:
    """How an export answered on some images, beside `predict`.

    Attributes:
        on: Which images they were, in words.
        images: How many.
        same_labels: How many got the same label.
        probability: The greatest difference in any class's probability.
        novelty: The greatest difference in novelty, as a share of the greatest novelty.
    """

    on: str
    images: int
    same_labels: int
    probability: float
    novelty: float

    def __str__(self) -> str:
        return (
            f"{self.on}: {self.same_labels:,} of {self.images:,} labels are the same. "
            f"Probabilities differ by at most {self.probability:.2g}, and novelty by "
            f"{100 * self.novelty:.2g}%."
        )


@dataclasses.dataclass(frozen=True)
class Samples:
    """Pictures by what they are called, each with its embedding by JAX in float32."""

    predictor: Predictor
    sets: dict[str, list[tuple[Pixels, Embedding]]]


def samples(predictor: Predictor) -> Samples:
    """Makes them of scikit-learn's two photographs, since a model keeps no images to check on."""
    backbone = dataclasses.replace(predictor.backbone, precision="float32")
    photographs = [*map(Image.fromarray, load_sample_images().images)]
    crops = [
        one.crop(box) for box in ((0, 0, 427, 427), (250, 50, 600, 400)) for one in photographs
    ]
    sizes = {
        "Sample pictures at the model's size": [(backbone.transform.size,) * 2] * len(crops),
        "Sample pictures of other sizes": _OTHER_SIZES,
    }
    sets = {}
    for name, own in sizes.items():
        pictures = map(np.asarray, map(Image.Image.resize, crops, own))
        sets[name] = [*backbone.stream_by_jax(pictures, backbone.pixels)]
    return Samples(predictor, sets)


def on_samples(session: Session, given: Samples) -> list[Agreement]:
    """Compares on each set, that of the model's size first."""
    return [_compared(name, session, given.predictor, own) for name, own in given.sets.items()]


def on_files(session: Session, predictor: Predictor, paths: Sequence[Path]) -> Agreement:
    """Compares on the images at `paths`, which the export is given at their full size."""
    whole = dataclasses.replace(predictor.backbone.decoding, short_side=images.MAX_PIXELS)
    pairs = ((images.read(path, whole), row) for path, row in serving.embeddings(predictor, paths))
    return _compared("Your images", session, predictor, pairs)


def require(agreements: Sequence[Agreement]) -> None:
    """Raises unless the graph computes what JAX does, where no resizing comes between them."""
    first = agreements[0]
    if not (first.probability <= _TOLERANCE and first.novelty <= _TOLERANCE):  # A NaN fails too.
        raise UserError(
            f"The ONNX graph does not answer as the model does, so nothing was written.\n{first}\n"
            "This is a fault in clvit. Please report it, and meanwhile export without --format."
        )


def _compared(
    name: str, session: Session, predictor: Predictor, pairs: Iterable[tuple[Pixels, Embedding]]
) -> Agreement:
    rows = []
    for picture, embedding in pairs:
        (theirs,), (novelty,) = session.run(None, {"image": picture[None]})
        (ours,), (expected,) = (
            f(embedding[None]) for f in (predictor.probabilities, predictor.novelty)
        )
        is_same = theirs.argmax() == ours.argmax()
        rows.append((is_same, abs(theirs - ours).max(), abs(novelty - expected), abs(expected)))
    same, gaps, novelty_gaps, sizes = np.array(rows).T
    share = novelty_gaps.max() / max(sizes.max(), 1)
    return Agreement(name, len(rows), int(same.sum()), float(gaps.max()), float(share))
