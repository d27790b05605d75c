"""Finds what would make a model worse than its accuracy suggests. Each finding is a sentence."""

import collections
from collections.abc import Collection, Iterator

import numpy as np

from clvit.classifier.groups import Grouping
from clvit.classifier.model import SavedModel
from clvit.classifier.scores import Scores
from clvit.data.images import near_duplicates
from clvit.data.sources import names
from clvit.learn import cropping
from clvit.learn.intake import Decision, Decoded

_FEWEST_IMAGES = 5
_FEWEST_MISTAKES, _OFTEN = 2, 0.3
_MOST_NAMED = 3


def of_images(model: SavedModel | None, decoded: Decoded, decision: Decision) -> list[str]:
    """Returns all warnings about the images that `model` is given."""
    return [
        *_of_pictures(decoded),
        *_of_copies(model, decoded, decision),
        *_of_conflicts(model, decision),
    ]


def of_model(model: SavedModel, taught: Collection[str], scores: Scores | None) -> Iterator[str]:
    """Names those of the `taught` classes that are too small, and the classes that are confused."""
    if len(model.classes) == 1:
        yield (
            f"The model has only one class, {model.classes[0]}, and so answers that for every "
            "image with probability 1, until it learns a second."
        )
    sizes = collections.Counter(model.class_of_image.values())
    if small := [f"{name} ({sizes[name]})" for name in taught if sizes[name] < _FEWEST_IMAGES]:
        yield (
            f"Too few images to be recognised reliably: {names.listed(small)}. The accuracy in all "
            f"says little of such a class. Give each {_FEWEST_IMAGES} images or more, and many "
            "more beside a similar class."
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
        yield (
            f"On held-out images the model often takes {names.listed(confused)}. Add "
            "images of these classes, check their labels, or merge them."
        )


def of_groups(groups: Grouping) -> Iterator[str]:
    """Says if near-duplicates could not be kept on one side of what is held out."""
    if groups.too_alike:
        yield (
            f"{groups.too_alike:,} images are so alike that they cannot be held out apart. If they "
            "are copies, the held-out accuracy is too high: `evaluate` on other images to be sure."
        )


def _of_pictures(decoded: Decoded) -> Iterator[str]:
    """Names the images that show nothing, and says how much the crop cuts from long ones."""
    images = [image for own in decoded.classes.values() for image in own]
    found = {i.name: decoded.summaries[i.digest] for i in images if i.digest in decoded.summaries}
    if blank := [name for name, one in found.items() if one.is_blank]:
        yield (
            f"{len(blank)} image(s) are blank, all of one colour as the model sees them: "
            f"{names.listed(blank, 3)}. If they should not be, see --pixel-range for deep images, "
            "and --config.pixels.background for transparent ones."
        )
    augment = decoded.recipe.augment
    if cropping.are_many_long([one.aspect for one in found.values()]) and not augment.eval_stretch:
        long = {name: one.aspect for name, one in found.items() if one.aspect > cropping.LONG}
        lost = 1 - augment.eval_crop**2 / np.median([*long.values()])
        whole = " --config.augment.eval_crop=1" if augment.eval_crop < 1 else ""
        yield (
            f"The centre crop cuts away {lost:.0%} of {len(long)} long image(s), such as "
            f"{next(iter(long))}. To keep the whole picture, run `clvit rebuild` with "
            f"--config.augment.eval_stretch=True{whole}."
        )


def _of_copies(model: SavedModel | None, decoded: Decoded, decision: Decision) -> Iterator[str]:
    """Names each new image that is a near-duplicate of one in another class.

    It is learned all the same, since a scratch or a mirror may be just what sets a class apart.
    """
    if not (new := [(image, name) for name, own in decision.new.items() for image in own]):
        return
    prints = [decoded.summaries[image.digest].fingerprint for image, _ in new]
    entries: list[tuple[str, str | None]] = []
    if model and (known := model.images.summaries):
        prints.insert(0, known.fingerprints)
        labels = model.images.labels[known.rows]
        entries = [("an image that was learned", model.names[label]) for label in labels]
    start, entries = len(entries), [*entries, *((image.name, name) for image, name in new)]
    clashes = {
        entries[second]: entries[first]
        for first, second in near_duplicates.pairs(np.vstack(prints)).tolist()
        if second >= start and entries[first][1] != entries[second][1]
    }
    for (copy, name), (original, other) in [*clashes.items()][:_MOST_NAMED]:
        yield f"{copy}, in class {name}, looks like a copy of {original} as {other}."
    if clashes:
        yield (
            f"{len(clashes)} such image(s) were learned, since their pixels differ. If a label is "
            "wrong, correct it, run `clvit classes MODEL_DIR undo`, and learn again."
        )


def _of_conflicts(model: SavedModel | None, decision: Decision) -> Iterator[str]:
    if doubled := [" and ".join(copies) for copies in decision.doubled]:
        yield f"Skipped {len(doubled):,} image(s) that are in two classes: {names.few(doubled)}."
    if model and decision.moved:
        learned = model.class_of_image
        moved = names.few(f"{i.name} (learned as {learned[i.digest]})" for i in decision.moved)
        yield (
            f"Skipped {len(decision.moved):,} image(s) that have moved class: {moved}. If a class "
            "has a new name, use `clvit classes MODEL_DIR rename`. To correct these images' "
            "labels, learn again with --relabel."
        )
