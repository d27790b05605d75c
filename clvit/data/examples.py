"""Labelled images as plain values, whether they are in memory or read on demand."""

import bisect
import dataclasses
import hashlib
import itertools
import logging
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, UInt8

from clvit.data.shared_images import SharedImages

log = logging.getLogger(__name__)

Pixels = UInt8[np.ndarray, "height width 3"]
Indices = Int[np.ndarray, " examples"]
# Has "image", "label" and "weight". In training it also has each example's random "seed".
Batch = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Examples:
    """Images with random access. All labels are known without reading any image.

    Attributes:
        read: Returns the image at a position. Sizes may differ.
        labels: The class index at each position.
        identify: Returns the `digest` of an image's file, which is cheaper than decoding it.
    """

    read: Callable[[int], Pixels]
    labels: Indices
    identify: Callable[[int], bytes] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, positions: Int[np.ndarray, " chosen"]) -> "Examples":
        """Returns the examples at `positions`, in that order."""
        return Examples(
            lambda i: self.read(int(positions[i])),
            self.labels[positions],
            lambda i: self._digest(int(positions[i])),
        )

    def of_classes(self, classes: range) -> "Examples":
        """Returns the examples whose label is in `classes`."""
        return self.take(np.flatnonzero(np.isin(self.labels, classes)))

    def spread(self, count: int) -> "Examples":
        """Returns at most `count` examples, evenly spread over the classes."""
        return self.take(self.spread_positions(count))

    def spread_positions(self, count: int) -> Indices:
        """Returns the positions of the examples that `spread` takes."""
        places = np.linspace(0, len(self) - 1, min(count, len(self)), dtype=int)
        return np.argsort(self.labels, kind="stable")[places]

    @classmethod
    def joined(cls, parts: Sequence["Examples"]) -> "Examples":
        """Returns the parts' examples, one part after another."""
        starts = [0, *itertools.accumulate(map(len, parts))]

        def find(position: int) -> tuple["Examples", int]:
            part = bisect.bisect_right(starts, position) - 1
            return parts[part], position - starts[part]

        def read(position: int) -> Pixels:
            part, own = find(position)
            return part.read(own)

        labels = np.concatenate([part.labels for part in parts])
        return cls(read, labels, lambda position: cls._digest(*find(position)))

    def estimated_bytes(self) -> float:
        """Estimates the size of all decoded images from a few that are evenly spread."""
        sample = np.linspace(0, len(self) - 1, min(len(self), 32), dtype=int)
        return len(self) * float(np.mean([self.read(int(i)).nbytes for i in sample]))

    def in_memory(self) -> "Examples":
        """Decodes every image now."""
        return dataclasses.replace(self, read=SharedImages(map(self.read, range(len(self)))))

    def digests(self) -> list[bytes]:
        """Returns the digest of each image's file, or of its pixels if it has none."""
        with ThreadPoolExecutor() as threads:
            return list(threads.map(self._digest, range(len(self))))

    def _digest(self, position: int) -> bytes:
        return self.identify(position) if self.identify else digest(self.read(position).tobytes())


class Domain(NamedTuple):
    """A domain's name, and how many images it has in each split."""

    name: str
    train_size: int
    test_size: int


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A classification data set. Labels index `class_names`.

    If its tasks are `domains`, each split holds their images one domain after another.
    """

    class_names: tuple[str, ...]
    train: Examples
    test: Examples
    domains: tuple[Domain, ...] = dataclasses.field(default=(), kw_only=True)

    def sha256(self) -> str:
        """Digests which images each class has in each split, whatever the order of the classes."""
        total = hashlib.sha256()
        for split in (self.train, self.test):
            names = (self.class_names[label] for label in split.labels)
            total.update(repr(sorted(zip(names, split.digests(), strict=True))).encode())
        return total.hexdigest()


def rank_in_class(labels: Indices) -> Indices:
    """Returns, for each example, the number of earlier examples of the same class."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), int)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def digest(content: bytes) -> bytes:
    """Returns the 16-byte hash that identifies an image."""
    return hashlib.sha256(content).digest()[:16]


def positions_by_class(labels: Indices, num_classes: int) -> list[Int[np.ndarray, " _"]]:
    """Returns, for each class, the positions of its examples in ascending order."""
    ends = np.cumsum(np.bincount(labels, minlength=num_classes))
    return np.split(np.argsort(labels, kind="stable"), ends[:-1])


def split_each_class(
    examples: Examples, class_names: Sequence[str], count: Callable[[int], int], purpose: str
) -> tuple[Examples, Examples]:
    """Draws `count(size of the class)` examples from each class; returns them and the rest.

    The draw depends on the class's name and on `purpose` alone. It is the same for every seed, so
    runs are compared on the same images, and adding a class does not move the others' images.
    """
    drawn = np.zeros(len(examples), bool)
    by_class = positions_by_class(examples.labels, len(class_names))
    for name, positions in zip(class_names, by_class, strict=True):
        rng = np.random.default_rng(zlib.crc32(f"{purpose}/{name}".encode(errors="replace")))
        drawn[rng.permutation(positions)[: count(len(positions))]] = True
    return examples.take(np.flatnonzero(drawn)), examples.take(np.flatnonzero(~drawn))


def hold_out(
    examples: Examples, class_names: Sequence[str], fraction: float, purpose: str
) -> Dataset:
    """Holds out `fraction` of each class as a test split: at least one image, but never all."""
    held, rest = split_each_class(
        examples, class_names, lambda size: min(size - 1, max(1, round(fraction * size))), purpose
    )
    return Dataset(tuple(class_names), train=rest, test=held)


def with_seeded_test_split(examples: Examples, class_names: Sequence[str]) -> Dataset:
    """Makes a data set of images that come without a test split."""
    log.info(
        "No test split was given, so a seeded fifth of each class is one. It is no paper's split."
    )
    return hold_out(examples, class_names, 0.2, "test")
