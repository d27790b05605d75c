"""Lays a source's images and a model's side by side, reading only those that it has not learned."""

import dataclasses
import os
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from clvit.classifier import evaluation, locations
from clvit.classifier.finder import Finder, is_there
from clvit.classifier.image_table import ImageTable
from clvit.classifier.model import SavedModel
from clvit.classifier.predictor import Predictor
from clvit.data.examples import Indices, Pixels
from clvit.data.images import near_duplicates
from clvit.data.labelled import ImageRef, Source
from clvit.data.sources import reader
from clvit.heads.statistics import Features
from clvit.training import progress

LEARNED, TRAIN, TEST = "learned", "train", "test"


@dataclasses.dataclass
class Item:
    """An image, with its class as the model names it.

    Attributes:
        place: `TRAIN` or `TEST` in the source, or `LEARNED` if only the model has it.
        inputs: What the head reads of it. Of a `LEARNED` image, only if the model kept that.
        fingerprint: What `near_duplicates` compares. Of a `LEARNED` image, likewise.
    """

    image: ImageRef
    label: str
    place: str
    inputs: np.ndarray | None = None
    fingerprint: np.ndarray | None = None


def take(predictor: Predictor, source: Source, model: SavedModel | None) -> list[Item]:
    """Returns the model's other images, then the source's training images, then its test images."""
    known, stamps = evaluation.known_names(predictor, model), model.images.stamps if model else {}
    reader.announce(source := reader.without_placeholders(source, predictor.classes))
    items = [
        Item(image, known.get(name, name), place)
        for place, split in ((TRAIN, source.train), (TEST, source.test))
        if split
        for name, own in reader.list_images(split, (), True, stamps).classes.items()
        for image in own
    ]
    others = _with_what_is_kept(items, model) if model else []
    _complete(items, predictor)
    return [*others, *items]


def originals(items: Sequence[Item]) -> Indices:
    """Returns, for each item, the place of the one that it is taken to be a copy of, or its own."""
    firsts: dict[bytes, int] = {}  # A flat picture has no near-copies, but may have exact ones.
    exact = [(firsts.setdefault(one.image.digest, k), k) for k, one in enumerate(items)]
    ends = np.vstack([near_duplicates.pairs(fingerprints_of(items)), exact]).T
    links = sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), (len(items), len(items)))
    _, group = sparse.csgraph.connected_components(links, directed=False)
    in_source = np.isin(group, group[[one.place != LEARNED for one in items]])
    # A learned image whose file has gone is no original, or the last copy would seem spare. Within
    # a place the shortest name leads, since a copy's is mostly the original's and more.
    ranks = [
        (
            one.place == LEARNED and is_shared and not is_there(one.image),
            (LEARNED, TRAIN, TEST).index(one.place),
            len(one.image.name),
        )
        for one, is_shared in zip(items, in_source, strict=True)
    ]
    order = np.lexsort(np.transpose(ranks)[::-1])
    return order[np.unique(group[order], return_index=True)[1]][group]


def fingerprints_of(items: Sequence[Item]) -> near_duplicates.Fingerprints:
    """Returns theirs, with zeros for a missing one, which match nothing."""
    zeros = np.zeros(near_duplicates.WIDTH, np.float16)
    return np.stack([zeros if one.fingerprint is None else one.fingerprint for one in items])


def inputs_of(items: Sequence[Item]) -> Features:
    """Returns the inputs of items that all have them."""
    return np.stack([one.inputs for one in items if one.inputs is not None])


def _with_what_is_kept(items: Sequence[Item], model: SavedModel) -> list[Item]:
    """Gives `items` what the model knows of them, and returns the learned images beside them."""
    images, finder, features = model.images, Finder(model.images), model.images.features
    places = {images.keys[row]: place for place, row in enumerate(features.rows)}
    keys = (images.keys[row] for row in images.summaries.rows)
    prints = dict(zip(keys, images.summaries.fingerprints, strict=True))
    others = [
        Item(finder.image(row), model.names[images.labels[row]] or "", LEARNED)
        for row in _apart_from(items, images, finder)
    ]
    for item in (*others, *items):
        item.fingerprint, place = prints.get(item.image.digest), places.get(item.image.digest)
        # Carried features are estimates, and the source's images can be embedded anew.
        if place is not None and (item.place == LEARNED or not features.is_carried[place]):
            item.inputs = features.embeddings[place]
    return others


def _apart_from(items: Sequence[Item], learned: ImageTable, finder: Finder) -> list[int]:
    """Returns the learned images that are not among `items`.

    One with the same bytes is among them, unless it is still in its own place and the items are
    mostly new. Then they are a test set into which it has leaked, and no copy of what was learned.
    """
    digests = {one.image.digest for one in items}
    is_mostly_new = 2 * len(digests.intersection(learned.keys)) < len(digests)
    origins = (one.image.origin for one in items if is_mostly_new)
    paths = {_real(origin) for origin in origins if isinstance(origin, os.PathLike)}

    def has_leaked(row: int) -> bool:
        is_elsewhere = bool(paths) and _real(learned.paths[row]) not in paths
        return is_elsewhere and is_there(finder.image(row))

    rows = enumerate(learned.keys)
    return [row for row, digest in rows if digest not in digests or has_leaked(row)]


def _real(path: os.PathLike[str] | str) -> str:
    return os.path.realpath(locations.absolute(path))


def _complete(items: Sequence[Item], predictor: Predictor) -> None:
    backbone = predictor.backbone

    def load(item: Item) -> Pixels | None:
        pixels = item.image.read(backbone.decoding)
        item.fingerprint = near_duplicates.fingerprint(pixels)
        return backbone.transform.plain(pixels) if item.inputs is None else None

    lacking = [one for one in items if one.inputs is None or one.fingerprint is None]
    if lacking:
        count = sum(one.inputs is None for one in lacking)
        for item, embedding in progress.counted(backbone.stream(lacking, load), count):
            item.inputs = predictor.head.inputs(embedding[None])[0]
