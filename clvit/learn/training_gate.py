"""Whether training helped: a model that trained on an addition, against one that did not.

Both answer for the same images, old classes' too, with those taken out of their heads. Each image
is read again: kept features move with the statistics, and so cannot show forgetting.
"""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

import numpy as np

from clvit.classifier import features, locations, rows
from clvit.classifier.duplicate_groups import CopyGroups
from clvit.classifier.predictor import backbone_of
from clvit.classifier.rows import Mask
from clvit.classifier.saved import Trained
from clvit.data.examples import Pixels
from clvit.data.labelled import ImageRef
from clvit.data.sources import archives
from clvit.errors import UserError
from clvit.storage import files

_MOST_OF_A_CLASS = 20

AtHand = Mapping[bytes, ImageRef]  # Images of the present source, by their digest in the model.


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What training changed among the held-out images.

    Attributes:
        images: How many those are.
        mended: How many only the trained model gets right.
        spoiled: How many only the frozen one does.
        unchecked: The classes of which no image could be read.
    """

    images: int
    mended: int
    spoiled: int
    unchecked: tuple[str, ...] = ()

    @property
    def has_helped(self) -> bool:
        """Whether the gain passes its standard error, were each change the toss of a coin."""
        gain = self.mended - self.spoiled
        return not self.unchecked and gain > math.sqrt(self.mended + self.spoiled)

    def __str__(self) -> str:
        counts = f"fixed {self.mended:,} and broke {self.spoiled:,} of {self.images:,} held-out"
        if self.unchecked:
            return f"The training was undone: no image of {self.unchecked[0]} was left to check it."
        if not self.has_helped:
            return f"The training was undone: it {counts} answers, which shows no gain."
        return f"The training was kept: it {counts} answers."


def unchecked(model: Trained, at_hand: AtHand) -> list[str]:
    """Returns the classes of which no image can be read again."""
    return _lacking(model, _sample(model, at_hand, most=1))


def judge(trained: Trained, frozen: Trained, at_hand: AtHand) -> Verdict:
    """Compares two closed-form models of the same images."""
    sample = _sample(trained, at_hand, _MOST_OF_A_CLASS)
    if lacking := _lacking(trained, sample):
        return Verdict(0, 0, 0, tuple(lacking))
    after, before = (_are_right(model, sample) for model in (trained, frozen))
    return Verdict(len(sample), int((after & ~before).sum()), int((before & ~after).sum()))


def _lacking(model: Trained, sample: AtHand) -> list[str]:
    learned = model.state["learned"]
    labels = learned["labels"][rows.are_among(learned["digests"], rows.as_digests(sample))]
    covered = {model.names[label] for label in labels}
    return [name for name in model.classes if name not in covered]


def _sample(model: Trained, at_hand: AtHand, most: int) -> dict[bytes, ImageRef]:
    """Finds up to `most` images of each class that have features, and at most half of it.

    They are probes, which nothing trained on. A class with no probe to be found gives one other
    image, which is enough to show that it has been forgotten.
    """
    learned, kept = model.state["learned"], model.state.get("features")
    if not kept:
        return {}
    groups, find = CopyGroups.of(learned), _finder(model, at_hand)
    if probes := features.probes(kept, groups):
        probes = rows.chosen(probes, groups.are_whole(probes["digests"]))
    half = np.clip(np.bincount(learned["labels"]) // 2, 1, most)
    sample, counts = {}, collections.Counter[int]()
    for images, quota in ((probes, half), (kept, np.ones_like(half))):
        for key, label in zip(images.get("digests", ()), images.get("labels", ()), strict=True):
            if counts[label] < quota[label] and (image := find(key.tobytes())):
                sample[key.tobytes()] = image
                counts[label] += 1
    return sample


def _finder(model: Trained, at_hand: AtHand) -> Callable[[bytes], ImageRef | None]:
    """Returns what finds an image in the present source, or unchanged where it was learned."""
    learned, enter = model.state["learned"], functools.cache(archives.enter)
    paths = dict(zip(rows.keys(learned["digests"]), locations.paths(learned), strict=True))

    def find(key: bytes) -> ImageRef | None:
        if key in at_hand or not paths[key]:
            return at_hand.get(key)
        with contextlib.suppress(OSError, UserError):
            path = files.as_path(paths[key])
            if archive := archives.around(path):
                path = enter(archive) / str(path.relative_to(archive))
            if ImageRef(paths[key], path).identify() == key:
                return ImageRef(paths[key], path, key, file_digest=key)
        return None

    return find


def _are_right(model: Trained, sample: AtHand) -> Mask:
    """Returns which of the images the model gets right once its head has left them out."""
    head, backbone, kept = model.head(), backbone_of(model), model.state["features"]
    own = rows.chosen(kept, rows.places(rows.as_digests(sample), kept["digests"]))
    rest = model.state["statistics"][head.name]
    if leaving := rows.chosen(own, rest["counts"][own["labels"]] > 1):  # A class must remain.
        rest = head.remove(rest, leaving["embeddings"], leaving["labels"])

    def load(image: ImageRef) -> Pixels:
        return backbone.transform.plain(image.read(backbone.decoding))

    inputs = head.inputs(np.stack([row for _, row in backbone.stream(sample.values(), load)]))
    columns = np.array(model.live_columns)
    answers = columns[head.logits(head.fit(rest, {}, 0), inputs)[:, columns].argmax(axis=1)]
    return answers == own["labels"]
