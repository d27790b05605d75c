"""Keeps an image and its near-copies, a group, on one side of whatever is held out.

A model that is scored on the mirror image of one that it learned is only asked to remember it.
"""

import collections
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool, Int, UInt8

from clvit.classifier import ledger
from clvit.data.examples import Examples, Indices, split_each_class
from clvit.data.images import near_duplicates
from clvit.storage.store import Arrays

log = logging.getLogger(__name__)

_Digests = UInt8[np.ndarray, "examples 16"]
_MOST_COPIES = 16  # A larger group that is most of a class is how the class looks.


@dataclasses.dataclass(frozen=True)
class CopyGroups:
    """The groups among a model's images.

    Attributes:
        keys: The least pixel digest in its group, for each image that has a near-copy.
        by_pixels: Each image's digest of its pixels, by that of its file. Groups go by those, so
            that the same pictures in another file format are held out alike.
        look_alikes: How many images are too much alike to be kept together.
    """

    keys: dict[bytes, bytes]
    look_alikes: int = 0
    by_pixels: dict[bytes, bytes] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, learned: Arrays) -> "CopyGroups":
        """Finds them in a state's "learned" entry. A run's or a format 1 model's has none."""
        if "fingerprints" not in learned:
            return cls({})
        pixels = learned["pixel_digests"].copy()
        is_unknown = ~pixels.any(axis=1)  # As for the images of a run, or of format 1.
        pixels[is_unknown] = learned["digests"][is_unknown]
        order = np.lexsort(pixels.T)  # The order of learning then changes nothing.
        digests, pixels, labels = learned["digests"][order], pixels[order], learned["labels"][order]
        first = near_duplicates.groups(learned["fingerprints"][order])
        sizes, is_look = np.bincount(first)[first], _are_look_alikes(first, labels)
        joined = np.flatnonzero((sizes > 1) & ~is_look)
        keys = {digests[k].tobytes(): pixels[first[k]].tobytes() for k in joined}
        by_pixels = {own.tobytes(): row.tobytes() for own, row in zip(digests, pixels, strict=True)}
        return cls(keys, int(is_look.sum()), by_pixels)

    def keys_of(self, digests: _Digests) -> _Digests:
        """Returns the digest by which each image's group is known."""
        files = map(np.ndarray.tobytes, digests)
        keys = (self.keys.get(own) or self.by_pixels.get(own, own) for own in files)
        return np.frombuffer(b"".join(keys), np.uint8).reshape(-1, 16)

    def firsts(self, digests: _Digests) -> Indices:
        """Returns the place among `digests` of the first of each one's group."""
        _, first, group = np.unique(
            self.keys_of(digests), axis=0, return_index=True, return_inverse=True
        )
        return first[group.ravel()]

    def are_whole(self, digests: _Digests) -> Bool[np.ndarray, " examples"]:
        """Whether each image's whole group is among `digests`."""
        firsts = self.firsts(digests)
        sizes = [self._sizes.get(key.tobytes(), 1) for key in self.keys_of(digests)]
        return np.bincount(firsts)[firsts] >= np.array(sizes, int)

    def split(
        self, examples: Examples, names: Sequence[str], count: Callable[[int], int]
    ) -> tuple[Examples, Examples]:
        """Draws `count(its groups)` groups from each class; returns them and the rest."""
        codes = self.firsts(ledger.digests_of(examples)) * len(names) + examples.labels
        places = np.sort(np.unique(codes, return_index=True)[1])
        # Each stands for its group, and reading it gives that group's code.
        stand_ins = Examples(lambda i: codes[places[i]], examples.labels[places])
        drawn, _ = split_each_class(stand_ins, names, count, "held out")
        is_held = np.isin(codes, [drawn.read(i) for i in range(len(drawn))])
        return examples.take(np.flatnonzero(is_held)), examples.take(np.flatnonzero(~is_held))

    def report(self) -> None:
        """Says what was found, since it bears on the held-out accuracy."""
        if self.keys:
            log.info(
                "%s images are near-copies of one another. Each is held out only with its copies.",
                f"{len(self.keys):,}",
            )
        if self.look_alikes:
            log.warning(
                "%s images are so alike that they cannot be held out apart. If they are copies, "
                "the held-out accuracy is too high: `evaluate` on other images to be sure.",
                f"{self.look_alikes:,}",
            )

    @functools.cached_property
    def _sizes(self) -> collections.Counter[bytes]:
        return collections.Counter(self.keys.values())


def are_copies_of(learned: Arrays, prints: Sequence[np.ndarray]) -> list[bool]:
    """Whether each fingerprint is that of a near-copy of an image in a state's "learned" entry."""
    if (earlier := learned.get("fingerprints")) is None:
        return [False] * len(prints)
    own, others = np.split(near_duplicates.groups(np.vstack([earlier, *prints])), [len(earlier)])
    return np.isin(others, own[~_are_look_alikes(own, learned["labels"])]).tolist()


def _are_look_alikes(groups: Indices, labels: Indices) -> Bool[np.ndarray, " examples"]:
    """One camera on one scene makes a group of a whole class, and none of it could be scored."""
    is_large = np.bincount(groups)[groups] > _MOST_COPIES
    is_most = 2 * _in_class(groups, labels) > np.bincount(labels)[labels]
    return np.isin(groups, groups[is_large & is_most])


def _in_class(groups: Indices, labels: Indices) -> Int[np.ndarray, " examples"]:
    """Returns how many of its own class each image's group has."""
    _, own, counts = np.unique(
        groups * (labels.max() + 1) + labels, return_inverse=True, return_counts=True
    )
    return counts[own]
