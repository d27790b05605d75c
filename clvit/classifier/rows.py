"""Entries of a model's state that have a row for each image, in arrays that run in step."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Int, UInt8

Rows = dict[str, np.ndarray]
Digests = UInt8[np.ndarray, "images 16"]
Mask = Bool[np.ndarray, " images"]


def as_digests(digests: Iterable[bytes]) -> Digests:
    """Returns them as rows."""
    return np.frombuffer(b"".join(digests), np.uint8).reshape(-1, 16)


def keys(digests: Digests) -> list[bytes]:
    """Undoes `as_digests`."""
    return np.ascontiguousarray(digests).view("V16").ravel().tolist()


def chosen(rows: Mapping[str, np.ndarray], which: np.ndarray) -> Rows:
    """Returns the rows at a mask or at places. If those are none, it is an empty dict."""
    picked = {name: column[which] for name, column in rows.items()}
    return {name: column for name, column in picked.items() if len(column)}


def joined(*parts: Mapping[str, np.ndarray]) -> Rows:
    """Returns one part's rows after another's. Zeros fill what a part lacks, or has narrower."""
    parts = tuple(filter(None, parts))
    ends = np.cumsum([len(part["labels"]) for part in parts])
    together = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        columns = [(end, part[name]) for end, part in zip(ends, parts, strict=True) if name in part]
        shape = max(column.shape[1:] for _, column in columns)
        together[name] = np.zeros((ends[-1], *shape), columns[0][1].dtype)
        for end, column in columns:
            together[name][(slice(end - len(column), end), *map(slice, column.shape[1:]))] = column
    return together


def relabelled(rows: Mapping[str, np.ndarray], labels: Sequence[int] | np.ndarray) -> Rows:
    """Turns each label k into `labels[k]`."""
    return {**rows, "labels": np.asarray(labels, rows["labels"].dtype)[rows["labels"]]}


def places(digests: Digests, among: Digests) -> Int[np.ndarray, " images"]:
    """Returns where each of `digests` is in `among`, or -1."""
    index = {digest: place for place, digest in enumerate(keys(among))}
    return np.array([index.get(digest, -1) for digest in keys(digests)], int)


def are_among(digests: Digests, among: Digests) -> Mask:
    """Whether each of `digests` is in `among`."""
    return places(digests, among) >= 0
