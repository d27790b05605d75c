"""Learns a model's images again from the start, under another backbone, head or method."""

import collections
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from clvit.classifier.model import SavedModel
from clvit.config import loading
from clvit.data.images import pixel_ranges
from clvit.data.labelled import ImageRef, Source
from clvit.data.sources import names, reader, scans
from clvit.errors import UserError
from clvit.learn import cropping, intake, pipeline, recipes
from clvit.learn.lesson import Lesson

log = logging.getLogger(__name__)


def recipe_for(
    model: SavedModel,
    given: str | ConfigDict | None,
    overrides: Mapping[str, str],
    pixel_range: str | Sequence[float] | None = None,
) -> ConfigDict:
    """Returns the `given` config, or else the model's own, with `overrides` of any key."""
    if pixel_range is None and "pixels.range" not in overrides:
        pixel_range = pixel_ranges.parse(model.config.pixels.range)  # It is a fact of the images.
    if not given:
        own = loading.with_values(recipes.own(model), {"pixels.range": pixel_ranges.AUTO})
        if "model.weights" in overrides:  # Its normalisation was that of the old backbone.
            own.model.update(mean=(), std=())
        given = cropping.reopened(own) if own.pixels.auto_crop else own
    return recipes.choose(None, given, overrides, pixel_range)


def rebuild(
    model: SavedModel,
    recipe: ConfigDict,
    sources: Sequence[Source],
    scratch: Path | None = None,
    *,
    drop_missing: bool = False,
) -> tuple[SavedModel, Lesson]:
    """Finds the model's images in `sources`, and learns them under the labels that it has.

    So renames, merges and corrections stay, and nothing that was withdrawn comes back. It raises
    if any image is missing, unless it may `drop_missing`. The rest is as in `pipeline.learn`.
    """
    images, learned = [], model.class_of_image
    for source in sources:
        reader.announce(source)
        listing = reader.list_images(
            source.train,
            stamps=model.images.stamps,
            examine=lambda image: None if image.digest in learned else scans.probe(image),
        )
        images += [one for own in listing.classes.values() for one in own]
    digest_of = intake.recognised(model, images)
    groups = model.images.group_of
    present = {
        key: dataclasses.replace(image, group=image.group or groups.get(key, b""))
        for image, key in reversed(digest_of.items())
    }
    classes = _by_class(model, present, drop_missing)
    if others := len(images) - len(digest_of):
        log.info("Left out %s image(s) that it has not learned. `learn` adds them.", f"{others:,}")
    decoded, paths = intake.decode(None, recipe, classes), [source.name for source in sources]
    rebuilt, lesson = pipeline.learn_decoded(None, decoded, paths, None, scratch)
    columns, once = rebuilt.columns, model.present_names
    former = {old: columns[now] for old, now in once.items() if old != now and now in columns}
    rebuilt = rebuilt.replace(former_names=former, history=model.history)
    rebuilt = rebuilt.with_markers(model.withdrawn).with_change("learn", "rebuilding")
    if rebuilt.classes == model.classes and rebuilt.head.can("solve") and not rebuilt.has_trained:
        rebuilt = rebuilt.replace(task_sizes=[*map(len, model.additions)])
    return rebuilt, lesson


def _by_class(
    model: SavedModel, present: Mapping[bytes, ImageRef], drop_missing: bool
) -> dict[str, list[ImageRef]]:
    classes, missing = collections.defaultdict(list), collections.Counter[str]()
    learned = model.class_of_image
    for key, name in learned.items():
        if key in present:
            classes[name].append(present[key])
        else:
            missing[name] += 1
    if not classes:
        raise UserError("None of the model's images are there. Give the sources that it learned.")
    counts = names.listed((f"{name} ({count:,})" for name, count in missing.items()), 10)
    if missing and not drop_missing:
        raise UserError(
            f"{missing.total():,} of the model's {len(learned):,} images are not there: {counts}.\n"
            "Give all its sources, or add --drop-missing to rebuild it without them."
        )
    if missing:
        log.warning("Dropped %s missing image(s): %s.", f"{missing.total():,}", counts)
    return {name: classes[name] for name in model.classes if name in classes}
