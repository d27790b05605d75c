"""Lays a source's images and a model's side by side, reading only those that it has not learned."""

import dataclasses
import logging
import os
from collections.abc import Sequence

import numpy as np

from clvit.classifier import evaluation, locations
from clvit.classifier.finder import Finder, is_there
from clvit.classifier.image_table import ImageTable
from clvit.classifier.model import SavedModel
from clvit.classifier.predictor import Predictor
from clvit.data.examples import Indices, Pixels
from clvit.data.images import near_duplicates
from clvit.data.labelled import ImageRef, Source
from clvit.data.sources import reader
from clvit.errors import UserError
from clvit.heads.statistics import Features
from clvit.training import progress

log = logging.getLogger(__name__)

LEARNED, TRAIN, TEST = "learned", "train", "test"


@dataclasses.dataclass(eq=False)
class Item:
    """An image, with its class as the model names it.

    Attributes:
        place: `TRAIN` or `TEST` if it is audited, or `LEARNED` if it only helps to judge those.
        inputs: What the head reads of it. Of a `LEARNED` image, only if the model kept that.
        fingerprint: What `near_duplicates` compares. Of a `LEARNED` image, likewise.
        is_from_model: Whether `image` is from a `Finder`, so that its file may be gone.
    """

    image: ImageRef
    label: str
    place: str
    inputs: np.ndarray | None = None
    fingerprint: np.ndarray | None = None
    is_from_model: bool = False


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


def take_learned(predictor: Predictor, model: SavedModel | None) -> list[Item]:
    """Returns the model's images, under the labels that it has for them now.

    Files are read only where the model has no features of them, or only estimates.
    """
    if not model or not model.images.locations:
        kind = "This model" if model else "An export"
        raise UserError(
            f"{kind} does not record where its images are. Name the folder or the table to audit."
        )
    images, lost = model.images, []
    items = _with_what_is_kept([], model)
    carried = {*images.features.rows[images.features.is_carried]}
    for row, (item, path) in enumerate(zip(items, images.paths, strict=True)):
        is_complete = item.inputs is not None and item.fingerprint is not None
        if path and (row in carried or not is_complete) and is_there(item.image):
            item.place, item.inputs = TRAIN, None if row in carried else item.inputs
        elif path and is_complete:
            item.place = TRAIN
        else:
            lost.append(item.image.name)
    if len(lost) == len(items):
        raise UserError(
            f"The model's images are not where it learned them, such as {lost[0]}. Name the "
            "folder or the table that has them now."
        )
    if lost:
        log.warning("%s image(s) have no file, and are not audited.", f"{len(lost):,}")
    _complete([one for one in items if one.place == TRAIN], predictor)
    return items


def originals(items: Sequence[Item]) -> Indices:
    """Returns, for each item, the place of the one that it is taken to be a copy of, or its own."""
    firsts: dict[bytes, int] = {}  # A flat picture has no near-copies, but may have exact ones.
    exact = [(firsts.setdefault(one.image.digest, k), k) for k, one in enumerate(items)]
    joined = np.vstack([near_duplicates.pairs(fingerprints_of(items)), exact])
    group = near_duplicates.components(joined, np.arange(len(items)))
    is_audited = np.isin(group, group[[one.place != LEARNED for one in items]])
    has_copies = is_audited & (np.bincount(group)[group] > 1)
    # A learned image whose file has gone is no original, or the last copy would seem spare. Within
    # a place the shortest name leads, since a copy's is mostly the original's and more.
    ranks = [
        (
            one.is_from_model and is_copied and not is_there(one.image),
            (LEARNED, TRAIN, TEST).index(one.place),
            len(one.image.name),
        )
        for one, is_copied in zip(items, has_copies, strict=True)
    ]
    return near_duplicates.components(joined, np.lexsort(np.transpose(ranks)[::-1]))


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
        Item(finder.image(row), model.names[images.labels[row]] or "", LEARNED, is_from_model=True)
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
