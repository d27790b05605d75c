"""Computes the summaries and features that a model lacks or has outdated, from its images' files.

A run's model has no summaries, one without `heads.keep_features` has no features, and training the
backbone outdates those that it has.
"""

import logging
from collections.abc import Collection, Mapping

import numpy as np

from clvit.classifier.finder import Finder
from clvit.classifier.image_table import Features, Rows, Summaries
from clvit.classifier.model import SavedModel
from clvit.classifier.predictor import backbone_of
from clvit.data.examples import rank_in_class
from clvit.data.image_summary import summarise
from clvit.data.images.decoder import Decoding
from clvit.data.labelled import ImageRef
from clvit.heads import folds
from clvit.training import progress

log = logging.getLogger(__name__)

Present = Mapping[bytes, ImageRef]  # Learned images that can be read, by their digest in the model.


def for_calibration(model: SavedModel, present: Present) -> SavedModel:
    """Computes the features of enough of the `present` images to calibrate on their classes."""
    if model.has_trained or not present:  # Its statistics are of an earlier backbone's features.
        return model
    images, rows = model.images, np.flatnonzero(model.images.among(present))
    rows = rows[np.lexsort(images.digests[rows].T)]
    rows = rows[rank_in_class(images.labels[rows]) < folds.per_class(len(model.classes))]
    return completed(model, present, [images.keys[row] for row in rows])


def completed(model: SavedModel, present: Present, wanted: Collection[bytes]) -> SavedModel:
    """Adds what the `wanted` images lack. The model then needs calibrating."""
    images, is_wanted = model.images, model.images.among(wanted)
    if len(rows := np.flatnonzero(is_wanted & ~images.has(images.summaries))):
        found = summarise([present[images.keys[row]] for row in rows], Decoding.of(model.config))
        images = images.with_columns(Summaries.of(rows, found))
        model = model.replace(images=images)
    rows = np.flatnonzero(is_wanted & ~images.has(images.features))
    if not len(rows) or not model.head.can("remove"):
        return model
    if not model.has_trained:
        features = Features.fresh(rows, _embedded(model, present, rows), np.zeros(len(rows), bool))
        return model.replace(images=images.with_columns(features))
    # The statistics hold what an earlier backbone made of the images, so only all can replace them.
    return _replaced(model, present) if images.among(present).all() else model


def after_training(model: SavedModel, readable: Present, count: int) -> SavedModel:
    """Embeds its first `count` images again, as far as they can still be read.

    The others keep the estimates that drift compensation made. The model then needs calibrating.
    """
    images = model.images
    if not count or not model.head.can("remove"):
        return model
    finder = Finder(images)
    sought = ((images.keys[row], finder.readable(row, readable)) for row in range(count))
    found = {key: image for key, image in sought if image}
    if len(found) == count:
        return _replaced(model, {**readable, **found}, count)
    stale = images.features.take(images.among(found)[images.features.rows])
    if model.config.heads.keep_features:
        log.warning(
            "%s learned image(s) are no longer where they were learned. Training may cost their "
            "classes some accuracy, unless you give those images as a source too.",
            f"{count - len(found):,}",
        )
    if not stale:
        return model
    inputs, labels = _embedded(model, found, stale.rows), images.labels[stale.rows]
    stats = model.head.add(model.head_stats, inputs, labels)
    model = model.with_head_stats(model.head.remove(stats, stale.embeddings, labels))
    fresh = Features.fresh(stale.rows, inputs, stale.was_trained_on)
    return model.replace(images=images.with_columns(fresh))


def _replaced(model: SavedModel, present: Present, count: int | None = None) -> SavedModel:
    """Makes the statistics anew. Features of images after the first `count` are reused."""
    images, features = model.images, model.images.features
    was_trained_on = np.ones(len(images), bool)
    was_trained_on[features.rows] = features.was_trained_on
    current = features.take(features.rows >= (len(images) if count is None else count))
    rows = np.flatnonzero(~images.has(current))
    fresh = Features.fresh(rows, _embedded(model, present, rows), was_trained_on[rows])
    images = images.with_columns(fresh)
    stats = model.head.add(None, images.features.embeddings, images.labels)
    return model.with_head_stats(stats).replace(images=images)


def _embedded(model: SavedModel, present: Present, rows: Rows) -> np.ndarray:
    images, backbone = [present[model.images.keys[row]] for row in rows], backbone_of(model)
    log.info("Computing the features of %s learned images again.", f"{len(images):,}")
    stream = backbone.stream(images, lambda i: backbone.transform.plain(i.read(backbone.decoding)))
    embeddings = [embedding for _, embedding in progress.counted(stream, len(images))]
    return model.head.inputs(np.stack(embeddings))
