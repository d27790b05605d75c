"""Images as vectors, and the learned images that are nearest to others."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from clvit.classifier import image_files
from clvit.classifier.model import SavedModel
from clvit.classifier.predictor import Predictor
from clvit.data.images.decoder import Picture
from clvit.data.sources import names
from clvit.errors import UserError
from clvit.review.neighbours import Index

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Embeddings:
    """A vector for each image. NumPy and scikit-learn take it as the array `embeddings`.

    Attributes:
        paths: Each image's path, or "images[k]" if it was in memory and given in place k.
        embeddings: Each image's row, in float32. It is not scaled to unit length.
        errors: Why each unreadable image could not be read, by its path. One in a folder has no
            row. One that was given itself has a row of NaN, so that the rows match what was given.
    """

    paths: list[str]
    embeddings: Float[np.ndarray, "images width"]
    errors: dict[str, str]

    def __len__(self) -> int:
        return len(self.paths)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.embeddings, dtype, copy=copy)

    def __repr__(self) -> str:
        failed = f"; could not read {names.few(map(repr, self.errors))}" if self.errors else ""
        images, width = self.embeddings.shape
        return f"<Embeddings of {images:,} image(s), with {width:,} numbers each{failed}>"


@dataclasses.dataclass(frozen=True)
class Neighbour:
    """A learned image that is like another image.

    Attributes:
        path: The image that was asked about, named as in `Embeddings.paths`.
        neighbour: The learned image's path, as it was when the model last saw it.
        label: The learned image's class.
        similarity: The cosine of the two images' features, from -1 to 1. A copy has 1.
    """

    path: str
    neighbour: str
    label: str
    similarity: float


def embed(predictor: Predictor, pictures: Iterable[Picture]) -> Embeddings:
    """Embeds images, and those in folders and archives."""
    found = [*image_files.outcomes(predictor, pictures)]
    kept = [one for one in found if one.embedding is not None or one.is_listed]
    width = next((len(one.embedding) for one in kept if one.embedding is not None), 0)
    rows = np.full((len(kept), width), np.nan, np.float32)
    for row, one in zip(rows, kept, strict=True):
        if one.embedding is not None:
            row[:] = one.embedding
    errors = {one.name: one.problem for one in found if one.problem}
    return Embeddings([one.name for one in kept], rows, errors)


def similar(
    predictor: Predictor, model: SavedModel | None, pictures: Iterable[Picture], top_k: int
) -> Iterator[Neighbour]:
    """Checks the question at once, and then streams each image's neighbours, the nearest first."""
    if top_k < 1:
        raise UserError(f"top_k={top_k} will not do: it must be 1 or more.")
    if not model:
        raise UserError(
            "An export keeps nothing of the images that were learned, so there are none to "
            "compare with. Give the model that it was made from."
        )
    _check_searchable(model)
    images, index = model.images, Index(model.images)
    return (
        Neighbour(
            one.name, images.paths[row], str(model.names[images.labels[row]]), min(cosine, 1.0)
        )
        for one in image_files.outcomes(predictor, pictures)
        if one.embedding is not None
        for row, cosine in index.nearest(
            predictor.head.inputs(one.embedding[None])[0], top_k
        ).items()
    )


def _check_searchable(model: SavedModel) -> None:
    """Raises if no learned image has both features and a path, and warns if only some have."""
    images = model.images
    if not images.features:
        raise UserError(
            "This model keeps no features of its images, which are the numbers by which images "
            "are compared. Show it the same images again:\n"
            "  clvit learn MODEL_DIR SOURCE --config.heads.keep_features=True"
        )
    searched = np.count_nonzero(images.has(images.features) & images.has(images.locations))
    if not searched:
        raise UserError(
            "This model keeps no paths of its images, as when it has learned them from memory, so "
            "it cannot name the nearest. Show it the same images as files:\n"
            "  clvit learn MODEL_DIR SOURCE"
        )
    if searched < len(images):
        log.warning(
            "Only %s of the model's %s images are searched. It keeps no features or no paths of "
            "the others.",
            *(f"{searched:,}", f"{len(images):,}"),
        )
    if estimated := np.count_nonzero(images.features.is_carried):
        log.warning(
            "The similarities to %s image(s) are estimates, since the model has trained on other "
            "images after it saw them.",
            f"{estimated:,}",
        )
