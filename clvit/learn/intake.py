"""Decodes the images of a source, and decides which of them a model is to learn."""

import collections
import dataclasses
from collections.abc import Sequence

from ml_collections import ConfigDict

from clvit.classifier.image_table import ImageTable
from clvit.classifier.markers import Markers
from clvit.classifier.model import SavedModel
from clvit.config import loading
from clvit.data.image_summary import Inspector, Summary, measuring, summarise
from clvit.data.images import pixel_ranges
from clvit.data.images.decoder import Decoding
from clvit.data.labelled import Classes, ImageRef, Split
from clvit.data.sources import reader
from clvit.learn import cropping


@dataclasses.dataclass(frozen=True)
class Decoded:
    """The readable images of a source.

    Attributes:
        recipe: The config, with the pixel range and the crop that these images settled.
        classes: The images. Files with the same pixels have one digest, the model's if it has one.
        summaries: Those of the images that the model has not learned, by file digest.
        broken: How many files gave no picture, or had no label.
        withdrawn: How many were left out because the model has forgotten or removed them.
    """

    recipe: ConfigDict
    classes: Classes
    summaries: dict[bytes, Summary]
    broken: int
    withdrawn: int


@dataclasses.dataclass(frozen=True)
class Decision:
    """What a model is to do with each of those images.

    Attributes:
        new: The images to learn, by the model's name for their class.
        present: The images that it has learned, by digest.
        known: How many images it has learned under the same class, or are copies of a new one.
        moved: The images that it has learned under another class, with their class now.
        doubled: The file names of each image that is in several classes.
    """

    new: Classes
    present: dict[bytes, ImageRef]
    known: int
    moved: dict[ImageRef, str]
    doubled: list[list[str]]

    @property
    def readable(self) -> dict[bytes, ImageRef]:
        """The present and the new images, by digest."""
        return self.present | {image.digest: image for own in self.new.values() for image in own}


def decode(
    model: SavedModel | None, recipe: ConfigDict, given: Split | Classes, relearn: bool = False
) -> Decoded:
    """Decodes each image that `model` has not learned, once.

    Args:
        model: The model so far.
        recipe: Its config.
        given: A split to read, or images that have their digests, whose order the classes keep.
        relearn: Whether withdrawn images count as new.
    """
    table = model.images if model else ImageTable()
    learned, markers = {*table.keys}, model.withdrawn if model and not relearn else Markers()
    inspector = Inspector(measuring(Decoding.of(recipe)))

    def is_unseen(image: ImageRef) -> bool:
        return image.digest not in learned and not markers.match(image.digest)

    def examine(image: ImageRef) -> object:
        return is_unseen(image) and inspector.inspect(image)

    if isinstance(given, Split):
        listing = reader.list_images(given, stamps=table.stamps, examine=examine)
    else:
        listing = reader.Listing(given, 0)
    images = [image for own in listing.classes.values() for image in own]
    unseen = {image.digest: image for image in images if is_unseen(image)}
    found = zip(unseen, inspector.summaries([*unseen.values()]), strict=True)
    summaries = {key: one for key, one in found if not markers.match(one.pixel_digest)}

    if (pixel_range := inspector.decoding.pixel_range) != pixel_ranges.MEASURE:
        recipe = loading.overridden(recipe, {"pixels.range": pixel_range})
    aspects = {
        name: [summaries[image.digest].aspect for image in own if image.digest in summaries]
        for name, own in listing.classes.items()
    }
    if recipe.pixels.auto_crop and model:
        cropping.refuse_cropping(recipe, aspects)
    elif recipe.pixels.auto_crop:
        recipe = cropping.for_new_model(recipe, aspects)

    by_pixels = dict(zip(table.pixel_keys, table.keys, strict=True))
    first = {key: by_pixels.setdefault(one.pixel_digest, key) for key, one in summaries.items()}
    classes = {
        name: [
            dataclasses.replace(inspector.with_pixels(i), digest=first.get(i.digest, i.digest))
            for i in own
            if i.digest in learned or i.digest in summaries
        ]
        for name, own in listing.classes.items()
    }
    withdrawn = len(images) - sum(map(len, classes.values()))
    return Decoded(recipe, classes, summaries, listing.skipped, withdrawn)


def decide(model: SavedModel | None, classes: Classes) -> Decision:
    """Sorts the images into those to learn and those to leave."""
    learned, names = (model.class_of_image, model.present_names) if model else ({}, {})
    copies: dict[bytes, list[tuple[ImageRef, str]]] = collections.defaultdict(list)
    for given, images in classes.items():
        for image in images:
            copies[image.digest].append((image, names.get(given, given)))
    new: Classes = {}
    known, moved, doubled = 0, {}, []
    for digest, own in copies.items():
        image, name = own[0]
        if any(other != name for _, other in own):
            doubled.append([copy.name for copy, _ in own])
        elif digest not in learned:
            new.setdefault(name, []).append(image)
            known += len(own) - 1
        elif learned[digest] == name:
            known += len(own)
        else:
            groups = model.images.group_of if model else {}
            moved[dataclasses.replace(image, group=image.group or groups.get(digest, b""))] = name
    present = {digest: own[0][0] for digest, own in copies.items() if digest in learned}
    return Decision(new, present, known, moved, doubled)


def with_moved_as_new(decoded: Decoded, decision: Decision) -> tuple[Decoded, Decision]:
    """Decodes the images that have moved, and counts them as new images of their class now."""
    inspector, moved = Inspector(measuring(Decoding.of(decoded.recipe))), [*decision.moved]
    found = {i.digest: one for i, one in zip(moved, inspector.summaries(moved), strict=True)}
    names = sorted({*decision.new, *decision.moved.values()})
    new = {name: [*decision.new.get(name, ())] for name in names}
    for image, name in decision.moved.items():
        new[name].append(inspector.with_pixels(image))
    decoded = dataclasses.replace(decoded, summaries=decoded.summaries | found)
    return decoded, dataclasses.replace(decision, new=new, moved={})


def recognised(model: SavedModel, images: Sequence[ImageRef]) -> dict[ImageRef, bytes]:
    """Returns those that the model has learned, as files or as pixels, with its digest of each."""
    table, keys = model.images, {image: image.digest for image in images}
    others = [image for image in images if table.summaries and image.digest not in table.row_of]
    for image, summary in zip(others, summarise(others, Decoding.of(model.config)), strict=True):
        keys[image] = summary.pixel_digest
    return {i: table.keys[table.row_of[key]] for i, key in keys.items() if key in table.row_of}
