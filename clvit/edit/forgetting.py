"""Takes images out of a model, and says what is left of them."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np

from clvit.classifier import backfill, features, ledger, locations, markers, rows
from clvit.classifier.calibration import refitted
from clvit.classifier.rows import Mask, Rows
from clvit.classifier.saved import Trained
from clvit.data.examples import rank_in_class
from clvit.data.image_summary import look_at, pixel_digest
from clvit.data.images.decoder import Decoding
from clvit.data.labelled import ImageRef
from clvit.data.sources import archives, names, scan_cache, scans
from clvit.errors import UserError
from clvit.inference import feature_cache
from clvit.learners import memory
from clvit.storage import files

_FORGETTING = "forgetting images"  # The change that `forget` makes. It names nothing.
NOTHING_REMAINS = "The model is now as if it had never seen them."

Choice = Callable[[Rows], Mask]  # Picks rows of any entry by their "digests" or their "labels".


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

    def __str__(self) -> str:
        if not self.images:
            return "The model holds none of these images any more, so none was withdrawn."
        counts = names.listed((f"{name} ({count:,})" for name, count in self.images.items()), 10)
        lines = [f"Withdrew {sum(self.images.values()):,} image(s): {counts}."]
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
    model: Trained,
    given: Sequence[Path | ImageRef],
    purge: bool = False,
    earlier: Trained | None = None,
    is_interrupted: bool = False,
) -> tuple[Trained, Withdrawal]:
    """Withdraws images from the model and from this machine's caches. Saving it must then erase.

    Args:
        model: The model.
        given: Files, folders, paths that are gone, and images in memory.
        purge: Whether the images lose their markers too. If there is no telling which markers are
            meant, all of them go.
        earlier: The version that undo would bring back, whose images are recognised too.
        is_interrupted: Whether an unfinished `learn` may hold images that neither version has.
    """
    targets, marked = _read(model, given), markers.of(model)
    versions = [one.state["learned"] for one in (model, earlier) if one]
    matches = [_matches(learned, targets) for learned in versions]
    # After an erasure nothing can show that a path was ever learned, and repeating it must work.
    may_be_erased = purge and bool(marked or is_interrupted or model.change == _FORGETTING)
    purges_all = purge and not targets
    for target, *found in zip(targets, *matches, strict=True):
        if not any(found) and not markers.is_marked(marked, *target.digests):
            if not may_be_erased or _is_doubtful(model, target):
                raise _not_learned(model, target.given, bool(marked) or is_interrupted)
            purges_all |= not target.images
    meant = {key for found in matches for own in found for key in own}
    choice = by_digest(meant)
    rest, withdrawal = _withdrawn(model, choice, targets)
    digests = {own for target in targets for own in target.digests}
    for learned in versions:
        images = rows.chosen(learned, choice(learned))
        rest, digests = markers.added(rest, images), digests | markers.digests_of(images)
    if purge:
        rest = rest.with_entries(withdrawn=None) if purges_all else markers.removed(rest, digests)
    if earlier:  # Its other images go with it, as after an undo or a rebuild.
        digests |= markers.digests_of(versions[1]) - markers.digests_of(versions[0])
    uncache(digests)
    return dataclasses.replace(rest, change=_FORGETTING), withdrawal


def _withdrawn(
    model: Trained, choice: Choice, targets: Sequence[_Target]
) -> tuple[Trained, Withdrawal]:
    is_leaving = choice(model.state["learned"])
    if not is_leaving.any():
        return model, Withdrawal({}, [], [])
    if is_leaving.all():
        raise UserError("Those are all of its images. To be rid of a model, delete its folder.")
    learned = {key: key for key in ledger.learned_as(model)} | ledger.by_pixels(model)
    images = (pair for target in targets for pair in target.images.items())
    present = {
        learned[own]: image for image, digests in images for own in digests if own in learned
    }
    model = backfill.completed(model, present, present)
    lost = (str(model.names[label]) for label in model.state["learned"]["labels"][is_leaving])
    rest = without(model, choice)
    removed = sorted({*model.classes} - {*rest.classes})
    withdrawal = Withdrawal(dict(collections.Counter(lost)), removed, remains(model, choice))
    return refitted(rest), withdrawal


def by_digest(digests: Collection[bytes]) -> Choice:
    """Chooses these images."""
    return lambda entry: rows.are_among(entry["digests"], rows.as_digests(digests))


def of_classes(model: Trained, classes: Collection[str]) -> Choice:
    """Chooses the images of these classes."""
    is_chosen = np.array([name in classes for name in model.names])
    return lambda entry: is_chosen[entry["labels"]]


def without(model: Trained, choice: Choice, spared: Collection[str] = ()) -> Trained:
    """Takes out the chosen images, and each class that they empty and that is not `spared`.

    The model needs calibrating then.
    """
    learned, kept, head = model.state["learned"], model.state.get("features"), model.head()
    is_leaving = choice(learned)
    staying = {
        *spared,
        *(model.names[label] for label in np.unique(learned["labels"][~is_leaving])),
    }
    emptied = [k for k in model.live_columns if model.names[k] not in staying]
    statistics = None  # Those of a run's other heads go.
    if head.can("add"):
        own = model.state["statistics"][head.name]
        if kept and head.is_closed_form and (leaving := rows.chosen(kept, choice(kept))):
            own = head.remove(own, leaving["embeddings"], leaving["labels"])
        statistics = {head.name: functools.reduce(head.drop, emptied, own)}
    rest = dataclasses.replace(
        model,
        names=[name if name in staying else None for name in model.names],
        former_names={old: k for old, k in model.former_names.items() if model.names[k] in staying},
    )
    return rest.with_entries(
        statistics=statistics,
        learned=rows.chosen(learned, ~is_leaving),
        features=kept and rows.chosen(kept, ~choice(kept)),
        memory=_exemplars_left(model, is_leaving, emptied),
        gallery=None,  # It may show images of an emptied class.
    )


def uncache(digests: Collection[bytes]) -> None:
    """Deletes what runs have cached of these images on this machine, and what kills have left."""
    feature_cache.purge(digests)
    scan_cache.purge(digests)
    files.remove_abandoned_scratch()


def remains(model: Trained, choice: Choice) -> list[str]:
    """Says what `without` cannot take out."""
    head, lines = model.head(), []
    if model.has_trained:
        lines.append(
            "The backbone has not unlearned what it was trained on. `clvit rebuild` trains a new "
            "one on the images that are left, and `forget --purge` then erases the old one."
        )
    if not head.is_closed_form:
        lines.append(f"The {head.name} head was trained, and keeps what they taught it.")
    elif count := (choice(model.state["learned"]) & ~features.are_kept(model)).sum():
        lines.append(
            f"The model had no features of {count:,} of them, so their share of the head's "
            "statistics stays. `clvit rebuild` clears it."
        )
    return lines


def _exemplars_left(model: Trained, is_leaving: Mask, emptied: list[int]) -> Rows | None:
    if not (stored := model.state.get("memory")):
        return None
    learned, exemplars, labels = (
        model.state["learned"],
        memory.examples_of(stored),
        stored["labels"],
    )
    if "pixel_digests" in learned:
        own = rows.as_digests(pixel_digest(exemplars.read(k)) for k in range(len(exemplars)))
        is_gone = rows.are_among(own, learned["pixel_digests"][is_leaving])
        shards = [shard[~is_gone[shard]] for shard in stored["shards"]]
        # All shards must hold as many of a class.
        least = np.min([np.bincount(labels[one], minlength=len(model.names)) for one in shards], 0)
        shards = [one[rank_in_class(labels[one]) < least[labels[one]]] for one in shards]
        stored = stored | {"shards": np.stack(shards)}
    return memory.without(stored, np.array(emptied, int))[0]


def _read(model: Trained, given: Sequence[Path | ImageRef]) -> list[_Target]:
    paths = iter(archives.enter_all(one for one in given if not isinstance(one, ImageRef)))
    given = [one if isinstance(one, ImageRef) else next(paths) for one in given]
    learned, stamps = ledger.learned_as(model), locations.stamps(model)
    contents = [_contents(one, stamps) for one in given]
    others = [image for own in contents for image in own if image.digest not in learned]
    looks = look_at(others, Decoding.of(model.recipe()))
    pixels = {image: {look.pixel_digest} for image, look in zip(others, looks, strict=True)}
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


def _matches(learned: Rows, targets: Sequence[_Target]) -> list[set[bytes]]:
    """Returns, for each target, the digests of the learned images that it means."""
    keys = rows.keys(learned["digests"])
    pixels = rows.keys(learned.get("pixel_digests", learned["digests"]))
    known = dict(zip([*keys, *pixels], [*keys, *keys], strict=True))
    paths = (one.given for one in targets if not isinstance(one.given, ImageRef))
    by_place, found = locations.learned_from(learned, {*map(locations.absolute, paths)}), []
    for target in targets:
        own, given = {known[key] for key in target.digests if key in known}, target.given
        # A file that holds a learned image means that one, whatever once had its name.
        if not isinstance(given, ImageRef) and (given.is_dir() or not own):
            own |= by_place[locations.absolute(given)]
        found.append(own)
    return found


def _namesakes(model: Trained, path: Path) -> list[str]:
    paths = locations.paths(model.state["learned"])
    return [own for own in paths if os.path.split(own)[1] == path.name]


def _is_doubtful(model: Trained, target: _Target) -> bool:
    """Whether a path that holds no image may mean one that the model still has."""
    if isinstance(target.given, ImageRef) or target.images:
        return not target.images
    # Files of one name in several classes are common, so only the same class and name count.
    ending = os.path.join(os.sep, target.given.parent.name, target.given.name)  # noqa: PTH118
    paths = locations.paths(model.state["learned"])
    return not all(paths) or any(path.endswith(ending) for path in paths)


def _not_learned(model: Trained, target: Path | ImageRef, may_need_purge: bool) -> UserError:
    advice = ""
    if isinstance(target, ImageRef) or target.exists():
        name = target.name if isinstance(target, ImageRef) else target
        cause = f"The model has learned no image in {name}, so nothing was forgotten."
    else:
        cause = (
            f"{target} does not exist, and the model knows of no image that was there. Nothing was "
            "forgotten."
        )
        if alike := _namesakes(model, target):
            advice += f" It learned one from {names.listed(alike, 3)}."
        if not all(locations.paths(model.state["learned"])):
            advice += (
                "\nIt lacks the paths of some images. Give a copy of the file, under any name."
            )
    if may_need_purge:
        advice += (
            "\nTo erase what an earlier change left of it, run `clvit forget MODEL_DIR --purge`."
        )
    return UserError(cause + advice)
