"""The table of a model's images: one row for each image that it has learned."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped, UInt8

if TYPE_CHECKING:
    from clvit.data.examples import Examples
    from clvit.data.image_summary import Summary

Digests = UInt8[np.ndarray, "images 16"]
Labels = Int[np.ndarray, " images"]
Mask = Bool[np.ndarray, " images"]
Rows = Int[np.ndarray, " images"]


def as_digests(keys: Iterable[bytes]) -> Digests:
    """Stacks 16-byte digests into an array."""
    return np.frombuffer(b"".join(keys), np.uint8).reshape(-1, 16)


def as_keys(digests: Digests) -> list[bytes]:
    """Undoes `as_digests`."""
    return np.ascontiguousarray(digests).view("V16").ravel().tolist()


@dataclasses.dataclass(frozen=True, eq=False)
class Columns:
    """Columns that only some images have. `rows` lists those images, in ascending order."""

    rows: Rows

    @classmethod
    def empty(cls) -> Self:
        """Returns the columns for no image."""
        return cls(*(np.zeros(0, int) for _ in dataclasses.fields(cls)))

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, which: Mask | Rows) -> Self:
        """Selects entries by a mask or by their positions here, which are not their `rows`."""
        if which.dtype == bool and which.all():
            return self
        return type(self)(*(column[which] for column in vars(self).values()))

    def updated(self, new: Self) -> Self:
        """Adds the entries of `new`, which replace those that have the same row."""
        old = self.take(~np.isin(self.rows, new.rows))
        if len(old) and len(new):
            pairs = zip(vars(old).values(), vars(new).values(), strict=True)
            new = type(self)(*map(np.concatenate, pairs))
        both = new if len(new) else old
        return both if (np.diff(both.rows) > 0).all() else both.take(np.argsort(both.rows))

    def moved(self, rows: Rows) -> Self:
        """Moves the entry of row k to `rows[k]`, or drops it if that is negative."""
        kept = self.take(rows[self.rows] >= 0)
        return dataclasses.replace(kept, rows=rows[kept.rows])


@dataclasses.dataclass(frozen=True, eq=False)
class Summaries(Columns):
    """What finds an image's exact copies and near-duplicates. See `data.image_summary`."""

    pixel_digests: Digests
    fingerprints: Float[np.ndarray, "images width"]

    @classmethod
    def of(cls, rows: Rows, summaries: Sequence["Summary"]) -> "Summaries":
        """Returns the columns for these images."""
        fingerprints = np.stack([one.fingerprint for one in summaries])
        return cls(rows, as_digests(one.pixel_digest for one in summaries), fingerprints)


@dataclasses.dataclass(frozen=True, eq=False)
class Groups(Columns):
    """The digest of each image's value in the source's group column."""

    digests: Digests


@dataclasses.dataclass(frozen=True, eq=False)
class Locations(Columns):
    """Where the images' files were.

    Attributes:
        sources: The absolute path of the source that each file was in, as a string.
        paths: Its path within that source.
        stamps: A hash of its name, size and time, with which a scan need not open it, or b"".
    """

    sources: Shaped[np.ndarray, " images"]
    paths: Shaped[np.ndarray, " images"]
    stamps: Shaped[np.ndarray, " images"]


@dataclasses.dataclass(frozen=True, eq=False)
class Features(Columns):
    """The head's input for each image, with which the image can be taken out of the head again.

    Attributes:
        embeddings: The inputs.
        was_trained_on: Whether the network took gradient steps on the image.
        is_carried: Whether the embedding is an estimate, because the backbone has trained since.
    """

    embeddings: Float[np.ndarray, "images width"]
    was_trained_on: Mask
    is_carried: Mask

    @classmethod
    def fresh(cls, rows: Rows, embeddings: np.ndarray, was_trained_on: Mask) -> "Features":
        """Returns the columns for embeddings that the present backbone computed."""
        embeddings = embeddings.astype(np.float32, copy=False)
        return cls(rows, embeddings, was_trained_on, np.zeros(len(rows), bool))


_OPTIONAL = ("summaries", "groups", "locations", "features")


@dataclasses.dataclass(frozen=True, eq=False)
class ImageTable:
    """Each image's file digest and label, and the optional columns. A label is a head's column."""

    digests: Digests = dataclasses.field(default_factory=lambda: as_digests([]))
    labels: Labels = dataclasses.field(default_factory=lambda: np.zeros(0, np.int32))
    summaries: Summaries = dataclasses.field(default_factory=Summaries.empty)
    groups: Groups = dataclasses.field(default_factory=Groups.empty)
    locations: Locations = dataclasses.field(default_factory=Locations.empty)
    features: Features = dataclasses.field(default_factory=Features.empty)

    @classmethod
    def of(cls, examples: "Examples") -> "ImageTable":
        """Returns the table of these examples, without optional columns."""
        return cls(as_digests(examples.digests()), examples.labels)

    def __len__(self) -> int:
        return len(self.labels)

    @functools.cached_property
    def keys(self) -> list[bytes]:
        """Each image's file digest, as bytes."""
        return as_keys(self.digests)

    @functools.cached_property
    def pixel_keys(self) -> list[bytes]:
        """Each image's pixel digest, or its file digest if it has no summary."""
        digests = self.digests.copy()
        digests[self.summaries.rows] = self.summaries.pixel_digests.reshape(-1, 16)
        return as_keys(digests)

    @functools.cached_property
    def row_of(self) -> dict[bytes, int]:
        """Each image's row, by its file digest and by its pixel digest."""
        return {key: row for keys in (self.pixel_keys, self.keys) for row, key in enumerate(keys)}

    @functools.cached_property
    def paths(self) -> list[str]:
        """Each image's absolute path, or "" if the table has none."""
        paths, known = [""] * len(self), self.locations
        for row, source, path in zip(known.rows, known.sources, known.paths, strict=True):
            paths[row] = f"{source}/{path}"
        return paths

    @property
    def stamps(self) -> dict[bytes, bytes]:
        """Each file's digest, by its stamp."""
        pairs = zip(self.locations.stamps, self.locations.rows, strict=True)
        return {stamp: self.keys[row] for stamp, row in pairs if stamp}

    @functools.cached_property
    def group_of(self) -> dict[bytes, bytes]:
        """The digest of each image's group, by its file digest, if the source gave one."""
        pairs = zip(self.groups.rows, self.groups.digests, strict=True)
        return {self.keys[row]: group.tobytes() for row, group in pairs}

    def with_groups(self, groups: Mapping[bytes, bytes]) -> "ImageTable":
        """Sets the groups of the images that have these file digests."""
        rows = np.array([self.row_of[key] for key in groups], int)
        return self.with_columns(Groups(rows, as_digests(groups.values())))

    def has(self, columns: Columns) -> Mask:
        """Returns which images have an entry in one of the table's optional columns."""
        return np.isin(np.arange(len(self)), columns.rows)

    def among(self, keys: Collection[bytes]) -> Mask:
        """Returns which images have one of these file digests."""
        wanted = {*keys}
        return np.array([key in wanted for key in self.keys], bool)

    def take(self, mask: Mask) -> "ImageTable":
        """Returns the table of the images that `mask` selects."""
        rows = np.where(mask, np.cumsum(mask) - 1, -1)
        optional = {name: getattr(self, name).moved(rows) for name in _OPTIONAL}
        return ImageTable(self.digests[mask], self.labels[mask], **optional)

    def extended(self, other: "ImageTable") -> "ImageTable":
        """Appends the rows of another table."""
        rows = len(self) + np.arange(len(other))
        digests = np.concatenate([self.digests, other.digests])
        labels = np.concatenate([self.labels, other.labels])
        longer = dataclasses.replace(self, digests=digests, labels=labels)
        return longer.with_columns(*(getattr(other, name).moved(rows) for name in _OPTIONAL))

    def with_columns(self, *new: Columns) -> "ImageTable":
        """Adds or replaces entries of the optional columns."""
        by_name = {type(columns).__name__.lower(): columns for columns in new}
        updated = {name: getattr(self, name).updated(own) for name, own in by_name.items()}
        return dataclasses.replace(self, **updated)

    def without_features(self) -> "ImageTable":
        """Drops all features."""
        return dataclasses.replace(self, features=Features.empty())

    def relabelled(self, labels: Sequence[int] | Labels) -> "ImageTable":
        """Turns each label k into `labels[k]`."""
        return dataclasses.replace(self, labels=np.asarray(labels, self.labels.dtype)[self.labels])
