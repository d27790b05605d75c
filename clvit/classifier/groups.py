"""Groups the images that must stay on one side of whatever is held out.

A model that is scored on the mirror image of one that it learned is only asked to remember it.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool, Int

from clvit.classifier.image_table import Digests, ImageTable, Mask, Rows, as_digests
from clvit.data.examples import Examples, Indices, split_each_class
from clvit.data.images import near_duplicates

_MOST_COPIES = 16  # A larger group that is most of a class shows how the class looks.


@dataclasses.dataclass(frozen=True)
class Grouping:
    """The groups of near-duplicates in a table of images.

    Attributes:
        keys: For each image, the least pixel digest in its group. It depends neither on the order
            of the images nor on their file format.
        too_alike: How many images are near-duplicates of most of their class, and so not grouped.
    """

    keys: Digests
    too_alike: int = 0

    @classmethod
    def of(cls, images: ImageTable) -> "Grouping":
        """Finds the groups. An image without a summary is a group of its own."""
        keys = as_digests(images.pixel_keys).copy()
        if not (known := images.summaries):
            return cls(keys)
        order = np.lexsort(known.pixel_digests.T)
        rows, first = known.rows[order], near_duplicates.groups(known.fingerprints[order])
        is_too_alike = _are_most_of_a_class(first, images.labels[rows])
        keys[rows[~is_too_alike]] = keys[rows[first[~is_too_alike]]]
        return cls(keys, int(is_too_alike.sum()))

    def sizes(self) -> Int[np.ndarray, " images"]:
        """Returns the size of each image's group."""
        firsts = self.firsts(np.arange(len(self.keys)))
        return np.bincount(firsts)[firsts]

    def firsts(self, rows: Rows) -> Indices:
        """Returns, for each of `rows`, the position in `rows` of the first one of its group."""
        _, first, group = np.unique(self.keys[rows], axis=0, return_index=True, return_inverse=True)
        return first[group.ravel()]

    def are_whole(self, rows: Rows) -> Bool[np.ndarray, " rows"]:
        """Returns whether each one's whole group is among `rows`."""
        firsts = self.firsts(rows)
        return np.bincount(firsts)[firsts] == self.sizes()[rows]

    def draw(
        self, rows: Rows, labels: Indices, names: Sequence[str], count: Callable[[int], int]
    ) -> Bool[np.ndarray, " rows"]:
        """Selects `count(its number of groups)` whole groups from each class."""
        codes = self.firsts(rows) * len(names) + labels
        leaders = np.sort(np.unique(codes, return_index=True)[1])
        one_per_group = Examples(lambda i: codes[leaders[i]], labels[leaders])
        drawn, _ = split_each_class(one_per_group, names, count, "held out")
        return np.isin(codes, [drawn.read(i) for i in range(len(drawn))])


def are_copies_of(images: ImageTable, fingerprints: Sequence[np.ndarray]) -> Mask:
    """Returns whether each fingerprint is that of a near-duplicate of one of the `images`."""
    if not (known := images.summaries):
        return np.zeros(len(fingerprints), bool)
    together = near_duplicates.groups(np.vstack([known.fingerprints, *fingerprints]))
    own, others = np.split(together, [len(known)])
    return np.isin(others, own[~_are_most_of_a_class(own, images.labels[known.rows])])


def _are_most_of_a_class(groups: Indices, labels: Indices) -> Mask:
    """One camera on one scene makes a group of a whole class, and none of it could be scored."""
    cells = groups * (labels.max() + 1) + labels
    _, cell, counts = np.unique(cells, return_inverse=True, return_counts=True)
    is_large = np.bincount(groups)[groups] > _MOST_COPIES
    is_most = 2 * counts[cell] > np.bincount(labels)[labels]
    return np.isin(groups, groups[is_large & is_most])
