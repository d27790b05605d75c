"""Looks at the images that a model is about to learn, and sorts them by what they show."""

import dataclasses
from collections.abc import Sequence

from ml_collections import ConfigDict

from clvit.classifier import ledger, locations, markers
from clvit.classifier.saved import Trained
from clvit.config import loading
from clvit.data import image_summary
from clvit.data.image_summary import Inspector, Look, look_at
from clvit.data.images import pixel_ranges
from clvit.data.images.decoder import Decoding
from clvit.data.labelled import Classes, ImageRef, Split
from clvit.data.sources import reader
from clvit.learn import cropping, data_warnings


@dataclasses.dataclass(frozen=True)
class Intake:
    """A source's images, looked at.

    Attributes:
        recipe: With the pixel range and the crop that they settled, if they did.
        triage: In it, two files with the same pixels are one image.
        looks: Of the new images, by digest.
        broken: How many files gave no picture, or had no label.
        withdrawn: How many were left out because the model has withdrawn them.
    """

    recipe: ConfigDict
    triage: ledger.Triage
    looks: dict[bytes, Look]
    broken: int
    withdrawn: int


def take_in(
    model: Trained | None,
    recipe: ConfigDict,
    given: Split | Classes,
    relearn: bool = False,
) -> Intake:
    """Decodes each image that `model` has not learned, once, and warns of what it finds.

    Args:
        model: The model so far.
        recipe: Its config.
        given: A split to read, or images that have their digests, whose order the classes keep.
        relearn: Whether withdrawn images count as new.
    """
    learned = ledger.learned_as(model) if model else {}
    marked = set() if relearn else markers.of(model)
    inspector = Inspector(_decoding(model, recipe))

    def is_unseen(image: ImageRef) -> bool:
        return image.digest not in learned and not markers.is_marked(marked, image.digest)

    listing = (
        reader.list_images(
            given,
            stamps=locations.stamps(model),
            examine=lambda image: is_unseen(image) and inspector.inspect(image),
        )
        if isinstance(given, Split)
        else reader.Listing(given, 0)
    )
    images = [image for own in listing.classes.values() for image in own]
    unseen = {image.digest: image for image in images if is_unseen(image)}
    seen = {
        key: look
        for key, look in zip(unseen, inspector.looks([*unseen.values()]), strict=True)
        if not markers.is_marked(marked, look.pixel_digest)
    }
    if (pixel_range := inspector.decoding.pixel_range) == pixel_ranges.MEASURE:
        pixel_range = pixel_ranges.AUTO
    recipe = loading.overridden(recipe, {"pixels.range": pixel_range})
    aspects = {
        name: [seen[image.digest].aspect for image in own if image.digest in seen]
        for name, own in listing.classes.items()
    }
    if recipe.pixels.auto_crop and model:
        cropping.refuse_cropping(recipe, aspects)
    elif recipe.pixels.auto_crop:
        recipe = cropping.for_new_model(recipe, aspects)
    data_warnings.of_pictures({unseen[key]: look for key, look in seen.items()}, recipe)

    by_pixels = ledger.by_pixels(model) if model else {}
    originals = {key: by_pixels.setdefault(look.pixel_digest, key) for key, look in seen.items()}
    classes = {
        name: [
            dataclasses.replace(inspector.with_pixels(i), digest=originals.get(i.digest, i.digest))
            for i in own
            if i.digest in learned or i.digest in seen
        ]
        for name, own in listing.classes.items()
    }
    triage = ledger.triage(model, classes)
    if triage.new:
        data_warnings.of_copies(model, triage.new, seen)
    withdrawn = len(images) - sum(map(len, classes.values()))
    return Intake(recipe, triage, seen, listing.skipped, withdrawn)


def with_moved(taken: Intake) -> Intake:
    """Counts the images that moved as new ones of their present class, and no longer as moved."""
    triage, inspector = taken.triage, Inspector(image_summary.measuring(Decoding.of(taken.recipe)))
    moved = [*triage.moved]
    seen = {i.digest: look for i, look in zip(moved, inspector.looks(moved), strict=True)}
    new = {
        name: [
            *triage.new.get(name, ()),
            *map(inspector.with_pixels, triage.moved_to.get(name, ())),
        ]
        for name in sorted({*triage.new, *triage.moved_to})
    }
    triage = dataclasses.replace(triage, new=new, moved={})
    return dataclasses.replace(taken, triage=triage, looks=taken.looks | seen)


def recognised(model: Trained, images: Sequence[ImageRef]) -> dict[ImageRef, bytes]:
    """Returns those that the model has learned, as files or as pixels, with its digest of each."""
    learned, by_pixels = ledger.learned_as(model), ledger.by_pixels(model)
    others = [image for image in images if image.digest not in learned] if by_pixels else []
    found = look_at(others, Decoding.of(model.recipe()))
    alike = {i: by_pixels.get(look.pixel_digest) for i, look in zip(others, found, strict=True)}
    digests = {image: alike.get(image) or image.digest for image in images}
    return {image: digest for image, digest in digests.items() if digest in learned}


def _decoding(model: Trained | None, recipe: ConfigDict) -> Decoding:
    decoding = Decoding.of(recipe)
    if (
        not model and decoding.pixel_range == pixel_ranges.BY_TYPE
    ):  # It has no earlier reading to keep.
        decoding = dataclasses.replace(decoding, pixel_range=pixel_ranges.AUTO)
    return image_summary.measuring(decoding)
