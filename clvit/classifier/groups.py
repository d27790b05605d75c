"""Groups the images that must stay on one side of whatever is held out.

A model that is scored on the next frame of a clip that it learned is only asked to remember it. Two
images are in one group if the source's group column says so, if their pixels are near-duplicates,
or if they are of one class and their embeddings are far closer than that class's usually are.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from clvit.classifier.image_table import Digests, ImageTable, Mask, Rows, as_digests
from clvit.data.examples import Examples, Indices, positions_by_class, split_each_class
from clvit.data.images import near_duplicates
from clvit.heads.statistics import unit_length

_Pairs = Int[np.ndarray, "2 pairs"]
_MOST_COPIES = 16  # A larger group that is most of a class shows how the class looks.
# As a fraction of the upper quartile of a class's cosine distances. On DINOv2-S, the frames of one
# clip lay within 0.10, and other clips beyond 0.43.
_NEAR = 0.2
_WINDOW = 2048  # A larger class is compared in windows, so that the cost stays linear.


@dataclasses.dataclass(frozen=True)
class Grouping:
    """The groups in a table of images.

    Attributes:
        keys: For each image, the least pixel digest in its group. It depends neither on the order
            of the images nor on their file format.
        too_alike: How many images are near-duplicates of most of their class, and so not grouped.
    """

    keys: Digests
    too_alike: int = 0

    @classmethod
    def of(cls, images: ImageTable) -> "Grouping":
        """Finds the groups, from whichever columns each image has."""
        keys, pairs, too_alike = as_digests(images.pixel_keys), [np.zeros((2, 0), int)], 0
        if given := images.groups:
            _, first, group = np.unique(given.digests, True, True, axis=0)
            pairs.append(np.stack([given.rows, given.rows[first[group.ravel()]]]))
        if known := images.summaries:
            known = known.take(np.lexsort(known.pixel_digests.T))
            first = near_duplicates.groups(known.fingerprints)
            is_too_alike = _are_most_of_a_class(first, images.labels[known.rows])
            pairs.append(np.stack([known.rows, known.rows[first]])[:, ~is_too_alike])
            too_alike = int(is_too_alike.sum())
        if near := [*_near_neighbours(images)]:
            close = np.hstack(near)
            chains = near_duplicates.components(close.T, np.arange(len(images)))
            is_chain = _are_most_of_a_class(chains, images.labels)
            pairs.append(close[:, ~is_chain[close[0]]])
        least = near_duplicates.components(np.hstack(pairs).T, np.lexsort(keys.T))
        return cls(keys[least], too_alike)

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


def _near_neighbours(images: ImageTable) -> Iterator[_Pairs]:
    """Yields pairs of rows of one class whose embeddings are near. The group column overrules."""
    features = images.features.take(~images.has(images.groups)[images.features.rows])
    labels = images.labels[features.rows]
    for own in positions_by_class(labels, labels.max(initial=-1) + 1):
        if len(own) < 3:
            continue
        directions = unit_length(features.embeddings[own])
        # Near neighbours are also near along any one axis, so they fall into one window.
        order = np.argsort(directions @ np.random.default_rng(0).normal(size=directions.shape[1]))
        for start in range(0, max(len(own) - _WINDOW // 2, 1), _WINDOW // 2):
            window = order[start : start + _WINDOW]
            yield features.rows[own[window]][_near_pairs(directions[window])]


def _near_pairs(directions: Float[np.ndarray, "images width"]) -> _Pairs:
    """Joins each image to its few nearest, if they are near. That bounds the number of pairs."""
    distances = 1 - directions @ directions.T
    limit = _NEAR * np.quantile(distances[:: len(distances) // 256 + 1], 0.75)
    near = np.flatnonzero((distances < limit).sum(axis=1) > 1)  # Each is near itself.
    nearest = np.argsort(distances[near], axis=1)[:, :_MOST_COPIES]
    rows, ranks = np.nonzero(np.take_along_axis(distances[near], nearest, axis=1) < limit)
    return np.stack([near[rows], nearest[rows, ranks]])


def _are_most_of_a_class(groups: Indices, labels: Indices) -> Mask:
    """One camera on one scene makes a group of a whole class, and none of it could be scored."""
    cells = groups * (labels.max() + 1) + labels
    _, cell, counts = np.unique(cells, return_inverse=True, return_counts=True)
    is_large = np.bincount(groups)[groups] > _MOST_COPIES
    is_most = 2 * counts[cell] > np.bincount(labels)[labels]
    return np.isin(groups, groups[is_large & is_most])
