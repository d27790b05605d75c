"""Chooses the images that a model is calibrated on, and the features that it keeps.

With `heads.keep_features`, a head that can remove images keeps the features of all of them, and any
other head only those of the calibration set. Without it, no features outlast a change.
"""

import dataclasses

import numpy as np

from clvit.classifier.groups import Grouping
from clvit.classifier.image_table import Features, ImageTable, Locations
from clvit.classifier.model import SavedModel
from clvit.data.examples import rank_in_class
from clvit.heads import folds


def of(images: ImageTable, groups: Grouping) -> Features:
    """Returns a fair sample of each class: whole groups of lowest digest that nothing trained on.

    It is in the order of those digests, so its first entries are a random sample too. Neither the
    sample nor its order depends on the order of the images or of the classes.
    """
    unseen = images.features.take(images.features.was_trained_on == 0)
    if not unseen:
        return unseen
    order = np.lexsort([*images.digests[unseen.rows].T, *groups.keys[unseen.rows].T])
    labels = images.labels[unseen.rows[order]]
    # A class's groups are taken until its quota is reached, but enough of them to fill the folds.
    cells = groups.firsts(unseen.rows[order]) * (labels.max() + 1) + labels
    _, starts, cell = np.unique(cells, return_index=True, return_inverse=True)
    is_taken = rank_in_class(labels)[starts] < folds.per_class(len(np.unique(labels)))
    is_taken |= rank_in_class(labels[starts]) < folds.FEWEST_OF_A_CLASS
    return unseen.take(order[is_taken[cell]])


def keeps_all_features(model: SavedModel) -> bool:
    """Whether the model is to keep each image's features."""
    return model.config.heads.keep_features and model.head.can("remove")


def trimmed(model: SavedModel) -> SavedModel:
    """Drops the features and the paths that the model is not to keep."""
    if keeps_all_features(model):
        return model
    bare = model.images.without_features()
    if model.config.heads.keep_features:
        return model.replace(images=bare.with_columns(of(model.images, Grouping.of(model.images))))
    return model.replace(images=dataclasses.replace(bare, locations=Locations.empty()))
