"""The state's "withdrawn": a marker for each withdrawn image, so that `learn` leaves it out.

A marker is a row of two hashes, of the digest of the image's file and of that of its pixels. It
says only whether a given picture is the withdrawn one.
"""

from collections.abc import Collection

import numpy as np

from clvit.classifier import rows
from clvit.classifier.rows import Rows
from clvit.classifier.saved import Trained
from clvit.data.examples import digest


def of(model: Trained | None) -> set[bytes]:
    """Returns the hashes in all of the model's markers."""
    return {own for pair in _pairs(model) for own in pair} if model else set()


def is_marked(markers: Collection[bytes], *digests: bytes) -> bool:
    """Whether an image with these digests, of its file or of its pixels, has one of `markers`."""
    return any(_hashed(own) in markers for own in digests)


def added(model: Trained, images: Rows) -> Trained:
    """Marks images, given as rows of the "learned" entry."""
    if not images:
        return model
    files = images["digests"]
    pixels = images.get("pixel_digests", files)
    pixels = np.where(pixels.any(axis=1, keepdims=True), pixels, files)  # Zeros mean unknown.
    new = zip(map(_hashed, rows.keys(files)), map(_hashed, rows.keys(pixels)), strict=True)
    return _with(model, {*_pairs(model), *new})


def removed(model: Trained, digests: Collection[bytes]) -> Trained:
    """Drops the markers of the images with these digests, of their files or of their pixels."""
    hashes = {*map(_hashed, digests)}
    return _with(model, {pair for pair in _pairs(model) if hashes.isdisjoint(pair)})


def inherited(model: Trained, *others: Trained) -> Trained:
    """Gives the model the markers of `others` too, but none for an image that it has learned."""
    model = _with(model, {pair for one in (model, *others) for pair in _pairs(one)})
    if "withdrawn" not in model.state:
        return model
    return removed(model, digests_of(model.state["learned"]))


def digests_of(images: Rows) -> set[bytes]:
    """Returns the digests of the files and of the pixels of rows of the "learned" entry."""
    columns = (images[name] for name in ("digests", "pixel_digests") if name in images)
    return {own for column in columns for own in rows.keys(column)} - {bytes(16)}


def _hashed(own: bytes) -> bytes:
    return digest(b"withdrawn" + own)


def _pairs(model: Trained) -> set[tuple[bytes, bytes]]:
    if not (entry := model.state.get("withdrawn")):
        return set()
    return {*zip(rows.keys(entry["files"]), rows.keys(entry["pixels"]), strict=True)}


def _with(model: Trained, pairs: Collection[tuple[bytes, bytes]]) -> Trained:
    columns = map(rows.as_digests, zip(*sorted(pairs), strict=True))
    return model.with_entries(withdrawn=dict(zip(("files", "pixels"), columns, strict=False)))
