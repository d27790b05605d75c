"""Whether training helped: a model that trained on an addition, against one that did not.

Both answer for the same images, old classes' too, with those taken out of their heads. Only images
that were embedded again count: a drift-compensated estimate cannot show forgetting.
"""

import dataclasses
import itertools
import math

import numpy as np

from clvit.classifier import calibration, calibration_set
from clvit.classifier.backfill import Present
from clvit.classifier.finder import Finder
from clvit.classifier.groups import Grouping
from clvit.classifier.image_table import Mask, Rows
from clvit.classifier.model import SavedModel
from clvit.data.examples import positions_by_class, rank_in_class

_MOST_OF_A_CLASS = 20


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What training changed among the held-out images.

    Attributes:
        images: How many those are.
        fixed: How many only the trained model gets right.
        broken: How many only the frozen one does.
        unchecked: The classes of which no image could be read.
    """

    images: int
    fixed: int
    broken: int
    unchecked: tuple[str, ...] = ()

    @property
    def has_helped(self) -> bool:
        """Whether the gain passes its standard error, were each change the toss of a coin."""
        gain = self.fixed - self.broken
        return not self.unchecked and gain > math.sqrt(self.fixed + self.broken)

    def __str__(self) -> str:
        counts = f"fixed {self.fixed:,} and broke {self.broken:,} of {self.images:,} held-out"
        if self.unchecked:
            return f"The training was undone: no image of {self.unchecked[0]} was left to check it."
        if not self.has_helped:
            return f"The training was undone: it {counts} answers, which shows no gain."
        return f"The training was kept: it {counts} answers."


def unchecked(model: SavedModel, readable: Present) -> list[str]:
    """Returns the classes of which no image can be read again."""
    images, finder = model.images, Finder(model.images)
    rows = images.features.rows
    found: list[int] = []
    for own in positions_by_class(images.labels[rows], len(model.names)):
        found += itertools.islice((row for row in rows[own] if finder.readable(row, readable)), 1)
    return _lacking(model, np.array(found, int))


def judge(trained: SavedModel, frozen: SavedModel) -> Verdict:
    """Compares two closed-form models of the same images."""
    rows = _sample(trained)
    if lacking := _lacking(trained, rows):
        return Verdict(0, 0, 0, tuple(lacking))
    after, before = (_are_right(model, rows) for model in (trained, frozen))
    return Verdict(len(rows), int((after & ~before).sum()), int((before & ~after).sum()))


def _lacking(model: SavedModel, rows: Rows) -> list[str]:
    covered = {model.names[label] for label in model.images.labels[rows]}
    return [name for name in model.classes if name not in covered]


def _sample(model: SavedModel) -> Rows:
    """Returns up to half of each class, from the images that nothing trained on.

    A class that has none gives one other image, which is enough to show that it was forgotten.
    """
    images, labels = model.images, model.images.labels
    groups, current = Grouping.of(images), images.features.rows[images.features.is_carried == 0]
    rows = calibration_set.of(images, groups).rows
    rows = rows[groups.are_whole(rows) & np.isin(rows, current)]
    quota = np.clip(np.bincount(labels) // 2, 1, _MOST_OF_A_CLASS)
    rows = rows[rank_in_class(labels[rows]) < quota[labels[rows]]]
    others = current[~np.isin(labels[current], labels[rows])]
    return np.concatenate([rows, others[rank_in_class(labels[others]) == 0]])


def _are_right(model: SavedModel, rows: Rows) -> Mask:
    """Returns which of the images the model gets right once its head has left them out."""
    head, stats, features = model.head, model.head_stats, model.images.features
    inputs = features.embeddings[np.searchsorted(features.rows, rows)]
    labels, columns = model.images.labels[rows], np.array(model.live_columns)
    can_leave = stats["counts"][labels] > 1  # A class must remain.
    if can_leave.all() and head.reads_features and calibration.has_all_features(model):
        order, all_inputs, all_labels = calibration.in_digest_order(model)
        fold = np.argsort(order)[rows]
        logits = head.held_out_logits(model.heads[head.name], stats, all_inputs, all_labels, [fold])
    else:
        if can_leave.any():
            stats = head.remove(stats, inputs[can_leave], labels[can_leave])
        logits = head.logits(head.fit(stats, {}, 0), inputs)
    return columns[logits[:, columns].argmax(axis=1)] == labels
