"""Whether training helped: a model that trained on an addition, against one that did not.

Both answer for the same held-out images, old classes' too, with those taken out of their heads.
"""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from clvit.data.examples import Pixels, rank_in_class
from clvit.data.images import Unreadable
from clvit.data.labelled import Classes, ImageRef
from clvit.lifecycle import features, ledger, rows
from clvit.lifecycle.copy_groups import CopyGroups
from clvit.lifecycle.predictor import backbone_of
from clvit.lifecycle.rows import Digests, Mask
from clvit.lifecycle.saved import Trained

_MOST_OF_A_CLASS = 20


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What training changed among the held-out images.

    Attributes:
        images: How many those are.
        mended: How many only the trained model gets right.
        spoiled: How many only the frozen one does.
        absent: How many could not be read again. Their kept features stand in for them.
    """

    images: int
    mended: int
    spoiled: int
    absent: int = 0

    @property
    def has_helped(self) -> bool:
        """Whether the gain passes its standard error, were each change the toss of a coin."""
        return self.mended - self.spoiled > math.sqrt(self.mended + self.spoiled)

    def __str__(self) -> str:
        counts = f"mended {self.mended:,} and spoiled {self.spoiled:,} of {self.images:,} held-out"
        if not self.has_helped:
            return f"The training was undone: it {counts} answers, which shows no gain."
        blind = f" {self.absent:,} of those images are gone, so it may have forgotten more of them."
        return f"The training was kept: it {counts} answers.{blind if self.absent else ''}"


def judge(trained: Trained, frozen: Trained, new: Classes) -> Verdict:
    """Compares two closed-form models of the same images, the `new` ones among them."""
    digests = _held_out(trained, frozen)
    at_hand = _still_there(trained, digests)
    at_hand |= {image.digest: image for own in new.values() for image in own}
    (after, absent), (before, _) = (_tried(model, digests, at_hand) for model in (trained, frozen))
    return Verdict(len(digests), int((after & ~before).sum()), int((before & ~after).sum()), absent)


def _held_out(trained: Trained, frozen: Trained) -> Digests:
    """Returns some images that nothing trained on, and never more than half of a class."""
    learned = trained.state["learned"]
    groups = CopyGroups.of(learned)
    probes = features.probes(trained.state.get("features", {}), groups)
    if not probes or "features" not in frozen.state:
        return learned["digests"][:0]
    most = np.minimum(np.bincount(learned["labels"]) // 2, _MOST_OF_A_CLASS)
    digests = probes["digests"][rank_in_class(probes["labels"]) < most[probes["labels"]]]
    digests = digests[rows.are_among(digests, frozen.state["features"]["digests"])]
    return digests[groups.are_whole(digests)]


def _still_there(model: Trained, digests: Digests) -> dict[bytes, ImageRef]:
    """Finds those of the learned images whose files are where they were, unchanged."""
    paths = dict(
        zip(rows.keys(model.state["learned"]["digests"]), ledger.paths(model), strict=True)
    )
    found = {}
    for digest in rows.keys(digests):
        image = ImageRef(paths[digest], Path(paths[digest]))
        with contextlib.suppress(OSError):
            if image.identify() == digest:
                found[digest] = image
    return found


def _tried(model: Trained, digests: Digests, at_hand: Mapping[bytes, ImageRef]) -> tuple[Mask, int]:
    """Returns which of the images the model gets right, and how many it could not read."""
    if not len(digests):
        return np.zeros(0, bool), 0
    head, backbone, kept = model.head(), backbone_of(model), model.state["features"]
    own, keys = rows.chosen(kept, rows.places(digests, kept["digests"])), rows.keys(digests)
    rest = head.remove(model.state["statistics"][head.name], own["embeddings"], own["labels"])

    def load(row: int) -> Pixels | None:
        with contextlib.suppress(KeyError, Unreadable):
            return backbone.transform.plain(at_hand[keys[row]].read(backbone.decoding))
        return None

    # Carried features move with the statistics, so only the image itself can show forgetting.
    inputs, again = own["embeddings"].copy(), dict(backbone.stream(range(len(keys)), load))
    for row, embedding in again.items():
        inputs[row] = head.inputs(embedding[None])[0]
    columns = np.array(model.live_columns)
    answers = columns[head.logits(head.fit(rest, {}, 0), inputs)[:, columns].argmax(axis=1)]
    return answers == own["labels"], len(keys) - len(again)
