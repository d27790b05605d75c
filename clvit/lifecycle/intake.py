"""Looks at the images that a model is about to learn, and sorts them by what they show."""

import dataclasses
from collections.abc import Sequence

from ml_collections import ConfigDict

from clvit.config import loading
from clvit.data import ranges
from clvit.data.images import Decoding
from clvit.data.labelled import Classes, ImageRef
from clvit.data.looks import Look, look_at
from clvit.lifecycle import cautions, framing, ledger
from clvit.lifecycle.saved import Trained


@dataclasses.dataclass(frozen=True)
class Intake:
    """A source's images, looked at.

    Attributes:
        recipe: With the pixel range that they settled, if they did.
        triage: In it, two files with the same pixels are one image.
        looks: Of the new images, by digest.
    """

    recipe: ConfigDict
    triage: ledger.Triage
    looks: dict[bytes, Look]


def take_in(model: Trained | None, recipe: ConfigDict, classes: Classes) -> Intake:
    """Decodes each image that `model` has not learned, and warns of what it finds."""
    learned = ledger.learned_as(model) if model else {}
    unseen = {i.digest: i for own in classes.values() for i in own if i.digest not in learned}
    decoding = Decoding.of(recipe)
    if not model and decoding.pixel_range == ranges.BY_TYPE:  # It has no earlier reading to keep.
        decoding = dataclasses.replace(decoding, pixel_range=ranges.AUTO)
    found, pixel_range = look_at([*unseen.values()], decoding)
    if not model and recipe.pixels.auto_crop:
        recipe = framing.for_new_model(recipe, [look.aspect for look in found])
    cautions.of_pictures(dict(zip(unseen.values(), found, strict=True)), recipe)

    looks = dict(zip(unseen, found, strict=True))
    by_pixels = ledger.by_pixels(model) if model else {}
    originals = {own: by_pixels.setdefault(look.pixel_digest, own) for own, look in looks.items()}
    classes = {
        name: [dataclasses.replace(i, digest=originals.get(i.digest, i.digest)) for i in own]
        for name, own in classes.items()
    }
    triage = ledger.triage(model, classes)
    if triage.new:
        cautions.of_copies(model, triage.new, looks)
    return Intake(loading.overridden(recipe, {"pixels.range": pixel_range}), triage, looks)


def with_moved(taken: Intake) -> Intake:
    """Counts the images that moved as new ones of their present class, and no longer as moved."""
    triage, moved = taken.triage, [*taken.triage.moved]
    found, _ = look_at(moved, Decoding.of(taken.recipe))
    looks = {image.digest: look for image, look in zip(moved, found, strict=True)}
    new = {
        name: [*triage.new.get(name, ()), *triage.moved_to.get(name, ())]
        for name in sorted({*triage.new, *triage.moved_to})
    }
    return Intake(taken.recipe, dataclasses.replace(triage, new=new, moved={}), taken.looks | looks)


def recognised(model: Trained, images: Sequence[ImageRef]) -> dict[ImageRef, bytes]:
    """Returns those that the model has learned, as files or as pixels, with its digest of each."""
    learned, by_pixels = ledger.learned_as(model), ledger.by_pixels(model)
    others = [image for image in images if image.digest not in learned] if by_pixels else []
    looks, _ = look_at(others, Decoding.of(model.recipe()))
    alike = {i: by_pixels.get(look.pixel_digest) for i, look in zip(others, looks, strict=True)}
    digests = {image: alike.get(image) or image.digest for image in images}
    return {image: digest for image, digest in digests.items() if digest in learned}
