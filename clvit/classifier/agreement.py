"""Compares the answers of an export, or of 8 bits, with `predict`'s, and judges the difference."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_FLOAT32_TOLERANCE = 0.01  # Far above float32's rounding, and far below a wrong operator's effect.
_INT8_TOLERANCE = 0.1  # Of a mean over images. The benchmarked backbones stay below half of it.
_OTHER_LABELS = 0.05  # The fraction of labels that 8 bits may change among lookalike classes.


class Answer(NamedTuple):
    """What a model says of one image."""

    probabilities: Float[np.ndarray, " classes"]
    novelty: float


@dataclasses.dataclass(frozen=True)
class Agreement:
    """How another engine answered on some images, beside `predict`.

    Attributes:
        on: Which images they were, in words.
        images: How many.
        same_labels: How many got the same label.
        probability: The greatest difference in any class's probability.
        novelty: The greatest difference in novelty, as a fraction of the greatest novelty or of 1.
        mean_probability: The mean over images of the total variation distance.
        mean_novelty: The mean difference in novelty, in the same unit as `novelty`.
    """

    on: str
    images: int
    same_labels: int
    probability: float
    novelty: float
    mean_probability: float
    mean_novelty: float

    def __str__(self) -> str:
        return (
            f"{self.on}: {self.same_labels:,} of {self.images:,} labels are the same. "
            f"Probabilities differ by at most {self.probability:.2g}, and novelty by "
            f"{100 * self.novelty:.2g}%."
        )

    # Each of these is false for a NaN.
    @property
    def is_exact(self) -> bool:
        """Whether no image differs by more than float32's rounding explains."""
        return self.probability <= _FLOAT32_TOLERANCE and self.novelty <= _FLOAT32_TOLERANCE

    @property
    def is_close(self) -> bool:
        """Whether probabilities and novelty are as close on average as 8 bits should be."""
        return self.mean_probability <= _INT8_TOLERANCE and self.mean_novelty <= _INT8_TOLERANCE

    @property
    def keeps_labels(self) -> bool:
        """Whether the other labels are within two standard deviations of 5% of the images."""
        expected = _OTHER_LABELS * self.images
        return self.images - self.same_labels <= expected + 2 * math.sqrt(expected)


def compare(on: str, pairs: Iterable[tuple[Answer, Answer]]) -> Agreement:
    """Sums up pairs of `predict`'s answer and the other engine's. There must be at least one."""
    rows = []
    for ours, theirs in pairs:
        gaps = abs(theirs.probabilities - ours.probabilities)
        is_same = theirs.probabilities.argmax() == ours.probabilities.argmax()
        novelty_gap = abs(theirs.novelty - ours.novelty)
        rows.append((is_same, gaps.max(), gaps.sum() / 2, novelty_gap, abs(ours.novelty)))
    same, greatest, distances, novelty, sizes = np.array(rows, float).T
    novelty /= max(sizes.max(), 1)
    figures = greatest.max(), novelty.max(), distances.mean(), novelty.mean()
    return Agreement(on, len(rows), int(same.sum()), *map(float, figures))
