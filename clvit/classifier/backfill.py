"""Computes the summaries and features that a model lacks, when it is shown its images again.

A run's model has neither, and one without `heads.keep_features` has no features.
"""

import logging
from collections.abc import Collection, Mapping

import numpy as np

from clvit.classifier import calibration_set
from clvit.classifier.image_table import Features, Rows, Summaries
from clvit.classifier.model import SavedModel
from clvit.classifier.predictor import backbone_of
from clvit.data.examples import rank_in_class
from clvit.data.image_summary import summarise
from clvit.data.images.decoder import Decoding
from clvit.data.labelled import ImageRef
from clvit.training import progress

log = logging.getLogger(__name__)

Present = Mapping[bytes, ImageRef]  # Learned images that can be read, by their digest in the model.


def for_calibration(model: SavedModel, present: Present) -> SavedModel:
    """Computes the features of enough of the `present` images to calibrate on their classes."""
    if model.has_trained or not present:  # Its statistics are of an earlier backbone's features.
        return model
    images, rows = model.images, np.flatnonzero(model.images.among(present))
    rows = rows[np.lexsort(images.digests[rows].T)]
    rows = rows[rank_in_class(images.labels[rows]) < calibration_set.per_class(len(model.classes))]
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
    if not images.among(present).all():
        return model
    rows, was_trained_on = np.arange(len(images)), np.ones(len(images), bool)
    was_trained_on[images.features.rows] = images.features.was_trained_on
    features = Features.fresh(rows, inputs := _embedded(model, present, rows), was_trained_on)
    model = model.with_head_stats(model.head.add(None, inputs, images.labels))
    return model.replace(images=images.with_columns(features))


def _embedded(model: SavedModel, present: Present, rows: Rows) -> np.ndarray:
    images, backbone = [present[model.images.keys[row]] for row in rows], backbone_of(model)
    log.info("Computing the features of %s learned images again.", f"{len(images):,}")
    stream = backbone.stream(images, lambda i: backbone.transform.plain(i.read(backbone.decoding)))
    embeddings = [embedding for _, embedding in progress.counted(stream, len(images))]
    return model.head.inputs(np.stack(embeddings))
