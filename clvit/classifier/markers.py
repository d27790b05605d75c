"""Markers of the images that were forgotten or removed, so that `learn` leaves them out.

A marker is a hash of the image's file digest and a hash of its pixel digest. It can only answer
whether a given image is the withdrawn one.
"""

import dataclasses
import functools
from collections.abc import Iterable

from clvit.classifier.image_table import ImageTable
from clvit.data.examples import digest


@dataclasses.dataclass(frozen=True)
class Markers:
    """A set of markers."""

    pairs: frozenset[tuple[bytes, bytes]] = frozenset()

    @classmethod
    def of(cls, images: ImageTable) -> "Markers":
        """Returns the markers of these images."""
        pairs = zip(map(_hashed, images.keys), map(_hashed, images.pixel_keys), strict=True)
        return cls(frozenset(pairs))

    def __bool__(self) -> bool:
        return bool(self.pairs)

    def __or__(self, other: "Markers") -> "Markers":
        return Markers(self.pairs | other.pairs)

    def match(self, *digests: bytes) -> bool:
        """Whether any of these file digests or pixel digests is that of a marked image."""
        return bool(self) and any(_hashed(key) in self._hashes for key in digests)

    def without(self, digests: Iterable[bytes]) -> "Markers":
        """Drops the markers of the images that have these file digests or pixel digests."""
        hashes = {*map(_hashed, digests)} if self else set()
        return Markers(frozenset(pair for pair in self.pairs if hashes.isdisjoint(pair)))

    @functools.cached_property
    def _hashes(self) -> set[bytes]:
        return {value for pair in self.pairs for value in pair}


def _hashed(key: bytes) -> bytes:
    return digest(b"withdrawn" + key)
