"""Why a model gave its answer: the patches that spoke for it, and the nearest learned images."""

import dataclasses
import logging
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from jaxtyping import Float

from clvit.classifier.finder import Finder
from clvit.classifier.image_table import ImageTable
from clvit.classifier.model import SavedModel
from clvit.classifier.predictor import Predictor
from clvit.data.examples import Pixels
from clvit.data.sources.placeholders import numbered
from clvit.errors import UserError
from clvit.review import notebooks
from clvit.review.neighbours import Index
from clvit.storage import files

log = logging.getLogger(__name__)

ENDING = ".attention.png"
_SIGNATURE = b"tEXtSoftware\0clvit"  # The PNG chunk that `drawing.draw` asks for.
_NEAREST = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Explanation:
    """Why an image got its answer.

    Attributes:
        label: The likeliest class.
        probability: That class's.
        evidence: For each patch of the cropped image, by row and column, what it added to that
            class's logit over the others'. Below 0 it spoke against the class.
        nearest: The most alike of the learned images, as `path`, `label` and `similarity`, a
            cosine. Empty if the model keeps no features or paths.
        png: The picture that `clvit explain` writes.
    """

    label: str
    probability: float
    evidence: Float[np.ndarray, "side side"] = dataclasses.field(repr=False)
    nearest: list[dict[str, Any]]
    png: bytes = dataclasses.field(repr=False)

    def _repr_png_(self) -> bytes:
        return self.png


class Explanations(list[Explanation]):
    """A list that a notebook shows as pictures."""

    def _repr_html_(self) -> str:
        return notebooks.html("explanations", self)


class Explainer:
    """Explains one model's answers. An export has no `model`, and so no learned images to show."""

    def __init__(self, predictor: Predictor, model: SavedModel | None):
        from clvit.review.evidence import Evidence  # Only explaining needs JAX and matplotlib.

        self._predictor, self._evidence = predictor, Evidence(predictor)
        self._images, self._names = (model.images, model.names) if model else (ImageTable(), [])
        self._index, self._finder = Index(self._images), Finder(self._images)
        if not self._images.locations:
            log.info("This model does not record where its images are, so none is shown.")

    def explain(
        self, name: str, pixels: Pixels, embedding: Float[np.ndarray, " width"]
    ) -> Explanation:
        """Explains the answer for an image of the model's size. `name` heads its picture."""
        from clvit.review.drawing import draw

        predictor, images = self._predictor, self._images
        ((label, probability),) = predictor.ranking(embedding, 1).items()
        evidence, attention = self._evidence.of(pixels, embedding, label)
        nearest, shown, inputs = [], {}, predictor.head.inputs(embedding[None])[0]
        for row, cosine in self._index.nearest(inputs, _NEAREST).items():
            path, its_label = images.paths[row], self._names[images.labels[row]]
            nearest.append({"path": path, "label": its_label, "similarity": cosine})
            title = f"{len(nearest)}. {its_label}, {cosine:.2f} alike\n{PurePosixPath(path).name}"
            shown[title] = self._pixels_of(row)
        png = draw(name, f"{label}: {probability:.0%}", pixels, evidence, attention, shown)
        return Explanation(label, probability, evidence, nearest, png)

    def _pixels_of(self, row: int) -> Pixels | None:
        backbone = self._predictor.backbone
        try:
            return backbone.transform.plain(self._finder.image(row).read(backbone.decoding))
        except UserError:
            return None


def write(picture: bytes, image: Path, out: Path, taken: set[str]) -> Path:
    """Writes the `picture` of `image` into `out`, and returns its path.

    Its name is not in `taken`, to which it is added. It replaces only an earlier picture of ours.
    """
    names = numbered(image.stem.encode(errors="replace").decode(), ENDING)
    with files.writing_to(out):
        name = next(name for name in names if name.casefold() not in taken and _is_free(out / name))
        files.write_bytes(out / name, picture)
    taken.add(name.casefold())
    return out / name


def _is_free(path: Path) -> bool:
    return not path.exists() or _SIGNATURE in (files.read_if_there(path) or b"")
