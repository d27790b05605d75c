"""Finds the learned images that are most like another."""

import numpy as np
from jaxtyping import Float

from clvit.classifier.image_table import ImageTable
from clvit.review.left_out import unit


class Index:
    """Searches those of a model's images that have both features and a path, by cosine."""

    def __init__(self, images: ImageTable):
        found = images.features.take(images.has(images.locations)[images.features.rows])
        self._rows, self._directions = found.rows, unit(found.embeddings) if found else None

    def nearest(self, inputs: Float[np.ndarray, " width"], count: int) -> dict[int, float]:
        """Returns the rows of the `count` nearest images, each with its cosine."""
        if self._directions is None:
            return {}
        cosines = self._directions @ unit(inputs[None])[0].astype(self._directions.dtype)
        return {int(self._rows[k]): float(cosines[k]) for k in np.argsort(-cosines)[:count]}
