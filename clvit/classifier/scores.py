"""Answers beside the truth, and what they add up to."""

import collections
import dataclasses
from collections.abc import Collection

import numpy as np
from jaxtyping import Float, Int

from clvit.heads.folds import balanced_weights

BINS = 10

# Two classes that are one are confused half of the time, and two that merely look alike far less.
_FEWEST_MISTAKES, _OFTEN = 2, 0.2


@dataclasses.dataclass(frozen=True)
class Scores:
    """Each image's true class and answer, as places in `classes`, and the answer's probability.

    If it `is_balanced`, each class weighs the same in its figures. Otherwise each image does.
    """

    classes: list[str]
    truth: Int[np.ndarray, " images"]
    answers: Int[np.ndarray, " images"]
    confidence: Float[np.ndarray, " images"]
    is_balanced: bool = False

    def __len__(self) -> int:
        return len(self.truth)

    @property
    def weights(self) -> Float[np.ndarray, " images"]:
        """Each image's weight. Their mean is 1."""
        return balanced_weights(self.truth) if self.is_balanced else np.ones(len(self))

    @property
    def accuracy(self) -> float:
        """In percent."""
        return 100 * float(np.average(self.answers == self.truth, weights=self.weights))

    @property
    def bins(self) -> Int[np.ndarray, " images"]:
        """Each answer's bin of confidence."""
        return np.minimum(self.confidence * BINS, BINS - 1).astype(int)

    @property
    def calibration_error(self) -> float:
        """The mean gap, in points, between confidence and accuracy in ten bins of confidence."""
        gaps = np.bincount(
            self.bins, self.weights * (self.confidence - (self.answers == self.truth))
        )
        return 100 * float(np.abs(gaps).sum()) / len(self)

    def of(self, names: Collection[str]) -> "Scores":
        """Returns the scores of the images of these classes."""
        wanted = {*names}
        kept = np.array([name in wanted for name in self.classes])[self.truth]
        return Scores(self.classes, self.truth[kept], self.answers[kept], self.confidence[kept])

    def confusions(self, count: int) -> list[tuple[str, str, int]]:
        """Returns the commonest mistakes as (true class, answer, images)."""
        pairs = zip(self.truth, self.answers, strict=True)
        mistakes = collections.Counter(pair for pair in pairs if pair[0] != pair[1])
        return [
            (self.classes[truth], self.classes[answer], images)
            for (truth, answer), images in mistakes.most_common(count)
        ]

    def confused_pairs(self) -> list[tuple[str, str, int, int]]:
        """Returns the classes that are often taken for each other, the most often first.

        Each pair comes with the number of such mistakes, and the number of its images.
        """
        sizes = np.bincount(self.truth, minlength=len(self.classes))
        is_wrong = self.truth != self.answers
        mistakes = collections.defaultdict(list)
        for truth, answer in zip(self.truth[is_wrong], self.answers[is_wrong], strict=True):
            mistakes[min(truth, answer), max(truth, answer)].append(1 / sizes[truth])
        return [
            (self.classes[first], self.classes[second], len(own), int(sizes[[first, second]].sum()))
            for (first, second), own in sorted(mistakes.items(), key=lambda item: -sum(item[1]))
            if len(own) >= _FEWEST_MISTAKES and sum(own) / 2 >= _OFTEN
        ]
