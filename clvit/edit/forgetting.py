"""Takes images out of a model, and says what is left of them."""

import collections
import dataclasses
import functools
import os
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from clvit.classifier import backfill, locations
from clvit.classifier.calibration import refitted
from clvit.classifier.image_table import ImageTable, Mask
from clvit.classifier.markers import Markers
from clvit.classifier.model import SavedModel
from clvit.data.examples import rank_in_class
from clvit.data.image_summary import pixel_digest, summarise
from clvit.data.images.decoder import Decoding
from clvit.data.labelled import ImageRef
from clvit.data.sources import archives, names, scan_cache, scans
from clvit.errors import UserError
from clvit.inference import feature_cache
from clvit.learners import memory
from clvit.storage import files
from clvit.storage.store import Arrays

NOTHING_REMAINS = "The model is now as if it had never seen them."


@dataclasses.dataclass(frozen=True)
class Withdrawal:
    """What `forget` did. Printing it gives a few lines.

    Attributes:
        images: How many each class lost.
        removed_classes: Those that lost all, and are gone.
        remains: What is left of the images, in sentences. If that is nothing, the model is what it
            would be had it never seen them.
    """

    images: dict[str, int]
    removed_classes: list[str]
    remains: list[str]

    def __repr__(self) -> str:
        if not self.images:
            return "The model holds none of these images any more, so none was forgotten."
        counts = names.listed((f"{name} ({count:,})" for name, count in self.images.items()), 10)
        lines = [f"Forgot {sum(self.images.values()):,} image(s): {counts}."]
        if self.removed_classes:
            lines.append(f"Classes that are gone: {names.listed(self.removed_classes, 10)}.")
        return "\n".join([*lines, *(self.remains or [NOTHING_REMAINS])])


@dataclasses.dataclass(frozen=True)
class _Target:
    """What one argument of `forget` holds now: each image, and the digests that it is known by."""

    given: Path | ImageRef
    images: dict[ImageRef, set[bytes]]

    @property
    def digests(self) -> set[bytes]:
        return {own for digests in self.images.values() for own in digests}


def forget(
    model: SavedModel,
    given: Sequence[Path | ImageRef],
    purge: bool = False,
    earlier: SavedModel | None = None,
    is_interrupted: bool = False,
) -> tuple[SavedModel, Withdrawal]:
    """Withdraws images from the model and from this machine's caches. Saving it must then erase.

    Args:
        model: The model.
        given: Files, folders, paths that are gone, and images in memory.
        purge: Whether the images lose their markers too. If there is no telling which markers are
            meant, all of them go.
        earlier: The version that undo would bring back, whose images are recognised too.
        is_interrupted: Whether an unfinished `learn` may hold images that neither version has.
    """
    targets, marked = _read(model, given), model.withdrawn
    versions = [one.images for one in (model, earlier) if one]
    matches = [_matches(images, targets) for images in versions]
    # After an erasure nothing can show that a path was ever learned, and repeating it must work.
    has_forgotten = any(one.operation == "forget" for one in model.history[-1:])
    may_be_erased = purge and bool(marked or is_interrupted or has_forgotten)
    purges_all = purge and not targets
    for target, *found in zip(targets, *matches, strict=True):
        if not any(found) and not marked.match(*target.digests):
            if not may_be_erased or _is_doubtful(model, target):
                raise _not_learned(model, target.given, bool(marked) or is_interrupted)
            purges_all |= not target.images
    meant = {key for found in matches for own in found for key in own}
    rest, withdrawal = _withdrawn(model, model.images.among(meant), targets)
    digests = {own for target in targets for own in target.digests}
    for images in versions:
        leaving = images.take(images.among(meant))
        rest, digests = rest.with_markers(Markers.of(leaving)), digests | {*leaving.row_of}
    if purge:
        rest = rest.replace(withdrawn=Markers() if purges_all else rest.withdrawn.without(digests))
    if earlier:  # Its other images go with it, as after an undo or a rebuild.
        digests |= earlier.images.row_of.keys() - model.images.row_of.keys()
    uncache(digests)
    return rest.without_past_names().with_change("forget", "forgetting images"), withdrawal


def _withdrawn(
    model: SavedModel, is_leaving: Mask, targets: Sequence[_Target]
) -> tuple[SavedModel, Withdrawal]:
    if not is_leaving.any():
        return model, Withdrawal({}, [], [])
    if is_leaving.all():
        raise UserError("Those are all of its images. To be rid of a model, delete its folder.")
    table, given = model.images, (pair for target in targets for pair in target.images.items())
    present = {
        table.keys[table.row_of[key]]: image
        for image, digests in given
        for key in digests & table.row_of.keys()
    }
    model = backfill.completed(model, present, present)
    lost = collections.Counter(str(model.names[label]) for label in table.labels[is_leaving])
    rest = without(model, is_leaving)
    removed = sorted({*model.classes} - {*rest.classes})
    return refitted(rest), Withdrawal(dict(lost), removed, remains(model, is_leaving))


def of_classes(model: SavedModel, classes: Collection[str]) -> Mask:
    """Returns which of the model's images are of these classes."""
    return np.array([name in classes for name in model.names])[model.images.labels]


def without(model: SavedModel, is_leaving: Mask, spared: Collection[str] = ()) -> SavedModel:
    """Takes out those images, and each class that they empty and that is not `spared`.

    The model then needs calibrating.
    """
    images, head, stats = model.images, model.head, model.head_stats
    staying = {*spared, *(model.names[label] for label in np.unique(images.labels[~is_leaving]))}
    emptied = [k for k in model.live_columns if model.names[k] not in staying]
    if head.can("remove") and (gone := images.features.take(is_leaving[images.features.rows])):
        stats = head.remove(stats, gone.embeddings, images.labels[gone.rows])
    # A run's gallery may show images of an emptied class.
    state = {k: entry for k, entry in model.learner_state.items() if k not in ("memory", "gallery")}
    if exemplars := _exemplars_left(model, is_leaving, emptied):
        state["memory"] = exemplars
    return model.with_head_stats(functools.reduce(head.drop, emptied, stats)).replace(
        names=[name if name in staying else None for name in model.names],
        former_names={old: k for old, k in model.former_names.items() if model.names[k] in staying},
        images=images.take(~is_leaving),
        learner_state=state,
    )


def uncache(digests: Collection[bytes]) -> None:
    """Deletes what runs have cached of these images on this machine, and what kills have left."""
    feature_cache.purge(digests)
    scan_cache.purge(digests)
    files.remove_abandoned_scratch()


def remains(model: SavedModel, is_leaving: Mask) -> list[str]:
    """Says what `without` cannot take out."""
    head, lines = model.head, []
    if model.has_trained:
        lines.append(
            "The backbone has not unlearned what it was trained on. `clvit rebuild` trains a new "
            "one on the images that are left, and `forget --purge` then erases the old one."
        )
    if not head.can("remove"):
        lines.append(f"The {head.name} head was trained, and keeps what they taught it.")
    elif count := (is_leaving & ~model.images.has(model.images.features)).sum():
        lines.append(
            f"The model had no features of {count:,} of them, so their share of the head's "
            "statistics stays. `clvit rebuild` clears it."
        )
    return lines


def _exemplars_left(model: SavedModel, is_leaving: Mask, emptied: list[int]) -> Arrays | None:
    if not (stored := model.learner_state.get("memory")):
        return None
    if model.images.summaries:
        exemplars, labels = memory.examples_of(stored), stored["labels"]
        gone = {*model.images.take(is_leaving).pixel_keys}
        is_gone = np.array([pixel_digest(exemplars.read(k)) in gone for k in range(len(exemplars))])
        shards = [shard[~is_gone[shard]] for shard in stored["shards"]]
        # All shards must hold as many of a class.
        least = np.min([np.bincount(labels[one], minlength=len(model.names)) for one in shards], 0)
        shards = [one[rank_in_class(labels[one]) < least[labels[one]]] for one in shards]
        stored = stored | {"shards": np.stack(shards)}
    return memory.without(stored, np.array(emptied, int))[0]


def _read(model: SavedModel, given: Sequence[Path | ImageRef]) -> list[_Target]:
    paths = iter(archives.enter_all(one for one in given if not isinstance(one, ImageRef)))
    given = [one if isinstance(one, ImageRef) else next(paths) for one in given]
    stamps = model.images.stamps
    contents = [_contents(one, stamps) for one in given]
    others = [image for own in contents for image in own if image.digest not in model.images.row_of]
    found = summarise(others, Decoding.of(model.config))
    pixels = {image: {one.pixel_digest} for image, one in zip(others, found, strict=True)}
    return [
        _Target(one, {image: {image.digest, *pixels.get(image, ())} for image in own})
        for one, own in zip(given, contents, strict=True)
    ]


def _contents(target: Path | ImageRef, stamps: scans.Stamps) -> list[ImageRef]:
    if isinstance(target, ImageRef):
        return scans.readable(scans.scan([target], stamps))[0]
    if target.is_dir():
        return scans.readable(scans.scan(scans.files_under(target), stamps), may_be_notes=True)[0]
    return _contents(ImageRef(str(target), target), stamps) if target.is_file() else []


def _matches(images: ImageTable, targets: Sequence[_Target]) -> list[set[bytes]]:
    """Returns, for each target, the digests of the learned images that it means."""
    paths = (one.given for one in targets if not isinstance(one.given, ImageRef))
    by_place, found = locations.learned_from(images, {*map(locations.absolute, paths)}), []
    for target in targets:
        rows = (images.row_of[key] for key in target.digests if key in images.row_of)
        own, given = {images.keys[row] for row in rows}, target.given
        # A file that holds a learned image means that one, whatever once had its name.
        if not isinstance(given, ImageRef) and (given.is_dir() or not own):
            own |= by_place[locations.absolute(given)]
        found.append(own)
    return found


def _is_doubtful(model: SavedModel, target: _Target) -> bool:
    """Whether a path that holds no image may mean one that the model still has."""
    if isinstance(target.given, ImageRef) or target.images:
        return not target.images
    # Files of one name in several classes are common, so only the same class and name count.
    ending = os.path.join(os.sep, target.given.parent.name, target.given.name)  # noqa: PTH118
    paths = model.images.paths
    return not all(paths) or any(path.endswith(ending) for path in paths)


def _not_learned(model: SavedModel, target: Path | ImageRef, may_need_purge: bool) -> UserError:
    advice = ""
    if isinstance(target, ImageRef) or target.exists():
        name = target.name if isinstance(target, ImageRef) else target
        cause = f"The model has learned no image in {name}, so nothing was forgotten."
    else:
        cause = (
            f"{target} does not exist, and the model knows of no image that was there. Nothing was "
            "forgotten."
        )
        if alike := [own for own in model.images.paths if os.path.split(own)[1] == target.name]:
            advice += f" It learned one from {names.listed(alike, 3)}."
        if not all(model.images.paths):
            advice += (
                "\nIt lacks the paths of some images. Give a copy of the file, under any name."
            )
    if may_need_purge:
        advice += (
            "\nIf it was learned and then removed, `clvit forget MODEL_DIR --purge` erases what is "
            "left of it. After that, `classes undo` cannot take back the last change."
        )
    return UserError(cause + advice)
