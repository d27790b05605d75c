"""Whether training helped: a model that trained on an addition, against one that did not.

Both answer for the same images, old classes' too, with those taken out of their heads. Each image
is read again: kept features move with the statistics, and so cannot show forgetting.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from clvit.classifier import calibration_set
from clvit.classifier.backfill import Present
from clvit.classifier.finder import Finder, is_there
from clvit.classifier.groups import Grouping
from clvit.classifier.image_table import Mask
from clvit.classifier.model import SavedModel
from clvit.classifier.predictor import backbone_of
from clvit.data.examples import Pixels
from clvit.data.labelled import ImageRef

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
    return _lacking(model, _sample(model, readable, most=1))


def judge(trained: SavedModel, frozen: SavedModel, readable: Present) -> Verdict:
    """Compares two closed-form models of the same images."""
    sample = _sample(trained, readable, _MOST_OF_A_CLASS)
    if lacking := _lacking(trained, sample):
        return Verdict(0, 0, 0, tuple(lacking))
    after, before = (_are_right(model, sample) for model in (trained, frozen))
    return Verdict(len(sample), int((after & ~before).sum()), int((before & ~after).sum()))


def _lacking(model: SavedModel, sample: Mapping[int, ImageRef]) -> list[str]:
    covered = {model.names[model.images.labels[row]] for row in sample}
    return [name for name in model.classes if name not in covered]


def _sample(model: SavedModel, readable: Present, most: int) -> dict[int, ImageRef]:
    """Finds up to `most` images of each class that have features, and at most half of it, by row.

    They are from the calibration set, which nothing trained on. A class of which none of those can
    be found gives one other image, which is enough to show that it has been forgotten.
    """
    images, finder = model.images, Finder(model.images)
    groups, half = Grouping.of(images), np.clip(np.bincount(images.labels) // 2, 1, most)
    unseen = calibration_set.of(images, groups).rows
    unseen, one_each = unseen[groups.are_whole(unseen)], np.ones_like(half)
    sample, counts = {}, collections.Counter[int]()
    for rows, quota in ((unseen, half), (images.features.rows, one_each)):
        for row, label in zip(rows, images.labels[rows], strict=True):
            if counts[label] < quota[label]:
                image = readable.get(images.keys[row]) or finder.image(row)
                if images.keys[row] in readable or is_there(image):
                    sample[row] = image
                    counts[label] += 1
    return sample


def _are_right(model: SavedModel, sample: Mapping[int, ImageRef]) -> Mask:
    """Returns which of the images the model gets right once its head has left them out."""
    head, backbone, stats = model.head, backbone_of(model), model.head_stats
    features, labels = model.images.features, model.images.labels[[*sample]]
    kept = features.embeddings[np.searchsorted(features.rows, [*sample])]
    if (can_leave := stats["counts"][labels] > 1).any():  # A class must remain.
        stats = head.remove(stats, kept[can_leave], labels[can_leave])

    def load(image: ImageRef) -> Pixels:
        return backbone.transform.plain(image.read(backbone.decoding))

    inputs = head.inputs(np.stack([row for _, row in backbone.stream(sample.values(), load)]))
    columns = np.array(model.live_columns)
    return columns[head.logits(head.fit(stats, {}, 0), inputs)[:, columns].argmax(axis=1)] == labels
