"""Answers beside the truth, and what they add up to."""

import collections
import dataclasses
from collections.abc import Collection

import numpy as np
from jaxtyping import Float, Int

BINS = 10


@dataclasses.dataclass(frozen=True)
class Scores:
    """Each image's true class and answer, as places in `classes`, and the answer's probability."""

    classes: list[str]
    truth: Int[np.ndarray, " images"]
    answers: Int[np.ndarray, " images"]
    confidence: Float[np.ndarray, " images"]

    def __len__(self) -> int:
        return len(self.truth)

    @property
    def accuracy(self) -> float:
        """In percent."""
        return 100 * float(np.mean(self.answers == self.truth))

    @property
    def bins(self) -> Int[np.ndarray, " images"]:
        """Each answer's bin of confidence."""
        return np.minimum(self.confidence * BINS, BINS - 1).astype(int)

    @property
    def calibration_error(self) -> float:
        """The mean gap, in points, between confidence and accuracy in ten bins of confidence."""
        gaps = np.bincount(self.bins, self.confidence - (self.answers == self.truth))
        return 100 * float(np.abs(gaps).sum()) / len(self)

    def of(self, names: Collection[str]) -> "Scores":
        """Returns the scores of the images of these classes."""
        kept = np.array([name in names for name in self.classes])[self.truth]
        return Scores(self.classes, self.truth[kept], self.answers[kept], self.confidence[kept])

    def confusions(self, count: int) -> list[tuple[str, str, int]]:
        """Returns the commonest mistakes as (true class, answer, images)."""
        pairs = zip(self.truth, self.answers, strict=True)
        mistakes = collections.Counter(pair for pair in pairs if pair[0] != pair[1])
        return [
            (self.classes[truth], self.classes[answer], images)
            for (truth, answer), images in mistakes.most_common(count)
        ]
