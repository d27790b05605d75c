"""What an audit finds."""

import dataclasses

from clvit.review import notebooks
from clvit.review.inventory import Item


@dataclasses.dataclass(frozen=True)
class Finding:
    """An image to look at.

    Attributes:
        path: The image's.
        label: Its class in the source, as the model names that.
        problem: "label", "duplicate" or "outlier".
        suggestion: The likelier class, or the image that it is a copy of, or else "".
        score: For "label", the odds against it as a power of ten. For "duplicate", 3 if the two
            labels differ, 2 if only one image is for training, and else 1. For "outlier", its
            distance from the nearest class, in standard deviations of all images'.
    """

    path: str
    label: str
    problem: str
    suggestion: str
    score: float

    def _repr_html_(self) -> str:
        return notebooks.html("finding", self)


class Findings(list[Finding]):
    """A list that a notebook shows as a table with thumbnails."""

    def _repr_html_(self) -> str:
        return notebooks.html("findings", self)


@dataclasses.dataclass(frozen=True)
class Case:
    """A finding, with its images."""

    finding: Finding
    item: Item
    original: Item | None = None
