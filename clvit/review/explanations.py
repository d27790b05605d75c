"""Why a model gave its answer: the patches that spoke for it, and the nearest learned images."""

import dataclasses
import logging
import re
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from jaxtyping import Float

from clvit.classifier.predictor import Predictor
from clvit.classifier.saved import Trained
from clvit.data.examples import Pixels
from clvit.data.sources.placeholders import numbered
from clvit.errors import UserError
from clvit.review.neighbours import Learned
from clvit.storage import files

log = logging.getLogger(__name__)

ENDING = ".attention.png"
# The PNG chunk that `drawing.draw` asks for, or the one in the first release's pictures.
_SIGNATURE = re.compile(rb"tEXtSoftware\0(clvit|Matplotlib)")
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


class Explainer:
    """Explains one model's answers. An export has no `model`, and so no learned images to show."""

    def __init__(self, predictor: Predictor, model: Trained | None):
        from clvit.review.evidence import Evidence  # Only explaining needs JAX and matplotlib.

        self._predictor, self._evidence = predictor, Evidence(predictor)
        self._learned = Learned(model) if model else None
        if not (self._learned and any(self._learned.paths)):
            log.info("This model keeps no paths of its images, so it cannot show the nearest.")

    def explain(
        self, name: str, pixels: Pixels, embedding: Float[np.ndarray, " width"]
    ) -> Explanation:
        """Explains the answer for an image of the model's size. `name` heads its picture."""
        from clvit.review.drawing import draw

        predictor, learned = self._predictor, self._learned
        ((label, probability),) = predictor.ranking(embedding, 1).items()
        evidence, attention = self._evidence.of(pixels, embedding, label)
        nearest, shown = [], {}
        if learned:
            inputs = predictor.head.inputs(embedding[None])[0]
            for row, cosine in learned.nearest(inputs, _NEAREST).items():
                path, its_label = learned.paths[row], learned.labels[row]
                nearest.append({"path": path, "label": its_label, "similarity": cosine})
                title = (
                    f"{len(nearest)}. {its_label}, {cosine:.2f} alike\n{PurePosixPath(path).name}"
                )
                shown[title] = self._pixels_of(learned, row)
        png = draw(name, f"{label}: {probability:.0%}", pixels, evidence, attention, shown)
        return Explanation(label, probability, evidence, nearest, png)

    def _pixels_of(self, learned: Learned, row: int) -> Pixels | None:
        backbone = self._predictor.backbone
        try:
            return backbone.transform.plain(learned.image(row).read(backbone.decoding))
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
    return not path.exists() or bool(_SIGNATURE.search(files.read_if_there(path) or b""))
