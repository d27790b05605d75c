"""Warns of what would make a model worse than its one figure of accuracy suggests."""

import collections
import logging
from collections.abc import Collection, Mapping

import numpy as np
from ml_collections import ConfigDict

from clvit.classifier import ledger
from clvit.classifier.saved import Trained
from clvit.classifier.scores import Scores
from clvit.data.image_summary import Look
from clvit.data.images import near_duplicates
from clvit.data.labelled import Classes, ImageRef
from clvit.data.sources import names
from clvit.learn import cropping

log = logging.getLogger(__name__)

_FEWEST_IMAGES = 5
_FEWEST_MISTAKES, _OFTEN = 2, 0.3
_MOST_NAMED = 5


def of_pictures(looks: Mapping[ImageRef, Look], config: ConfigDict) -> None:
    """Names the images that show nothing, and says how much of long ones the crop cuts."""
    if blank := [image.name for image, look in looks.items() if look.is_blank]:
        log.warning(
            "%d image(s) are blank, all of one colour as the model sees them: %s. If they should "
            "not be, see --pixel-range for deep images, and --config.pixels.background for "
            "transparent ones.",
            len(blank),
            names.listed(blank, 3),
        )
    long = {image: look.aspect for image, look in looks.items() if look.aspect > cropping.LONG}
    if (
        cropping.are_many_long([look.aspect for look in looks.values()])
        and not config.augment.eval_stretch
    ):
        log.warning(
            "The centre crop cuts away %.0f%% of %d long image(s), such as %s. To keep the whole "
            "picture, run `clvit rebuild` with --config.augment.eval_stretch=True%s.",
            100 * (1 - config.augment.eval_crop**2 / np.median([*long.values()])),
            len(long),
            next(iter(long)).name,
            " --config.augment.eval_crop=1" if config.augment.eval_crop < 1 else "",
        )


def of_copies(model: Trained | None, new: Classes, looks: Mapping[bytes, Look]) -> None:
    """Names each new image that is a near-copy of one in another class.

    It is learned all the same, since a scratch or a mirror may be just what sets a class apart.
    """
    learned = model.state["learned"] if model else {}
    earlier = learned.get("fingerprints", np.zeros((0, near_duplicates.WIDTH), np.float16))
    entries = [
        ("an image that was learned", model.names[label] if model else None)
        for label in learned.get("labels", ())[: len(earlier)]
    ]
    entries += [(image.name, name) for name, own in new.items() for image in own]
    prints = [looks[image.digest].fingerprint for own in new.values() for image in own]
    clashes = {
        second: first
        for first, second in near_duplicates.pairs(np.vstack([earlier, *prints])).tolist()
        if second >= len(earlier) and entries[first][1] != entries[second][1]
    }
    for second, first in [*clashes.items()][:_MOST_NAMED]:
        log.warning(
            "%s, in class %s, looks like a copy of %s as %s.", *entries[second], *entries[first]
        )
    if clashes:
        log.warning(
            "%d such image(s) will be learned, since their pixels differ. If a label is wrong, "
            "correct it, run `clvit classes MODEL_DIR undo`, and learn again.",
            len(clashes),
        )


def of_classes(model: Trained, taught: Collection[str], scores: Scores | None) -> None:
    """Names those of the `taught` classes that are too small, and the classes that are confused."""
    sizes = collections.Counter(ledger.learned_as(model).values())
    if small := [f"{name} ({sizes[name]})" for name in taught if sizes[name] < _FEWEST_IMAGES]:
        log.warning(
            "Too few images to be recognised reliably: %s. The accuracy in all says little of such "
            "a class. Give each %d images or more, and many more beside a similar class.",
            names.listed(small),
            _FEWEST_IMAGES,
        )
    if not scores:
        return
    scored = dict(zip(scores.classes, np.bincount(scores.truth).tolist(), strict=False))
    confused = [
        f"{name} for {answer} ({count} of {scored[name]})"
        for name, answer, count in scores.confusions(len(scores))
        if count >= max(_FEWEST_MISTAKES, _OFTEN * scored[name])
    ]
    if confused:
        log.warning(
            "On held-out images the model often takes %s. Add images of these classes, check their "
            "labels, or merge them.",
            names.listed(confused, _MOST_NAMED),
        )
