"""The learned images most like another, and their pixels if their files are still there."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from clvit.classifier import features, locations
from clvit.classifier.saved import Trained
from clvit.data.examples import digest
from clvit.data.labelled import ImageRef
from clvit.data.sources import archives
from clvit.errors import UserError
from clvit.heads.statistics import Features
from clvit.review.left_out import unit
from clvit.storage import files

ENTRIES = ("learned", "features")  # What it reads of a model's state.


class Learned:
    """A model's images, by their rows in its "learned" entry."""

    def __init__(self, model: Trained):
        self._model, self.paths = model, locations.paths(model.state["learned"])
        self.labels = [model.names[label] for label in model.state["learned"]["labels"]]
        self.digests = [row.tobytes() for row in model.state["learned"]["digests"]]
        self._enter = functools.cache(archives.enter)

    def nearest(self, inputs: Float[np.ndarray, " width"], count: int) -> dict[int, float]:
        """Returns the rows of greatest cosine with `inputs`, among those with a kept path."""
        rows, directions = self._directions
        if not len(rows):
            return {}
        cosines = directions @ unit(inputs[None])[0].astype(directions.dtype)
        return {int(rows[k]): float(cosines[k]) for k in np.argsort(-cosines)[:count]}

    def image(self, row: int) -> ImageRef:
        """Returns the image. Reading it fails if its file has gone, or is now another picture."""

        def content() -> bytes:
            if not self.paths[row] or digest(found := self._read(row)) != self.digests[row]:
                raise FileNotFoundError("it is not where it was learned")
            return found

        return ImageRef(self.paths[row] or "a learned image", content, self.digests[row])

    @functools.cached_property
    def _directions(self) -> tuple[np.ndarray, Features]:
        has_features, kept = features.of_learned(self._model)
        has_path = np.array([*map(bool, self.paths)])
        return np.flatnonzero(has_features & has_path), unit(kept[has_path[has_features]])

    def _read(self, row: int) -> bytes:
        path: Any = files.as_path(self.paths[row])
        if archive := archives.around(path):
            path = self._enter(archive) / str(Path(path).relative_to(archive))
        return path.read_bytes()


def is_there(image: ImageRef) -> bool:
    """Whether an image that `Learned` gave is still where it was learned, and unchanged."""
    with contextlib.suppress(OSError, UserError):
        return bool(image.picture())
    return False
