"""Learns a model's images again from the start, under another backbone, head or method."""

import collections
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from clvit.data import names, ranges, reading
from clvit.data.labelled import ImageRef, Source, Split
from clvit.errors import UserError
from clvit.lifecycle import framing, intake, ledger, lessons, recipes
from clvit.lifecycle.lessons import Lesson
from clvit.lifecycle.saved import Trained

log = logging.getLogger(__name__)


def recipe_for(
    model: Trained,
    given: str | ConfigDict | None,
    overrides: Mapping[str, str],
    pixel_range: str | Sequence[float] | None = None,
) -> ConfigDict:
    """Returns the `given` config, or else the model's own, with `overrides` of any key."""
    if pixel_range is None and "pixels.range" not in overrides:
        pixel_range = ranges.parse(model.recipe().pixels.range)  # It is a fact of the images.
    if not given:
        own = recipes.own(model)
        given = framing.reopened(own) if own.pixels.auto_crop else own
    return recipes.choose(None, given, overrides, pixel_range)


def rebuild(
    model: Trained, recipe: ConfigDict, sources: Sequence[Source], scratch: Path
) -> tuple[Trained, Lesson]:
    """Finds the model's images in `sources`, and learns them under the labels that it has.

    So renames, merges and corrections stay, and nothing that was withdrawn comes back.
    """
    images = []
    for source in sources:
        reading.announce(source)
        images += [one for own in reading.list_images(source.train).classes.values() for one in own]
    digest_of = intake.recognised(model, images)
    present = {key: image for image, key in reversed(digest_of.items())}
    classes = _by_class(model, present)
    if others := len(images) - len(digest_of):
        log.info("Left out %s image(s) that it has not learned. `learn` adds them.", f"{others:,}")
    name = ", ".join(source.name for source in sources)
    known = Source(name, "the images that the model has learned", Split(name, classes))
    rebuilt, lesson = lessons.teach_listed(
        None, recipe, known, reading.Listing(classes, 0), scratch
    )
    columns, once = rebuilt.columns, ledger.present_names(model)
    former = {old: columns[now] for old, now in once.items() if old != now and now in columns}
    rebuilt = dataclasses.replace(rebuilt, former_names=former, change="rebuilding")
    if (
        rebuilt.classes == model.classes
        and rebuilt.head().is_closed_form
        and not rebuilt.has_trained
    ):
        rebuilt = dataclasses.replace(rebuilt, task_sizes=[*map(len, model.additions)])
    return rebuilt, lesson


def _by_class(model: Trained, present: Mapping[bytes, ImageRef]) -> dict[str, list[ImageRef]]:
    classes, missing = collections.defaultdict(list), collections.Counter[str]()
    learned = ledger.learned_as(model)
    for key, name in learned.items():
        if key in present:
            classes[name].append(present[key])
        else:
            missing[name] += 1
    if absent := [name for name in model.classes if name not in classes]:
        raise UserError(
            f"None of the images that the model learned as {names.listed(absent)} are there.\n"
            "Give all its sources, or first run `clvit classes MODEL_DIR remove` on such a class."
        )
    if missing:
        log.warning(
            "%s learned image(s) are not there, and the new model will lack them: %s.",
            f"{missing.total():,}",
            names.listed((f"{name} ({count:,})" for name, count in missing.items()), 10),
        )
    return {name: classes[name] for name in model.classes}
