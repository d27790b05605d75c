"""Takes images out of a model, and says what is left of them."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np

from clvit.data import archives, names, scans
from clvit.data.examples import rank_in_class
from clvit.data.labelled import ImageRef
from clvit.data.looks import pixel_digest
from clvit.errors import UserError
from clvit.inference import feature_cache
from clvit.learners import memory
from clvit.lifecycle import catching_up, features, intake, ledger, rows
from clvit.lifecycle.calibration import calibrated
from clvit.lifecycle.rows import Mask, Rows
from clvit.lifecycle.saved import Trained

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
        counts = names.listed((f"{name} ({count:,})" for name, count in self.images.items()), 10)
        lines = [f"Withdrew {sum(self.images.values()):,} image(s): {counts}."]
        if self.removed_classes:
            lines.append(f"Classes that are gone: {names.listed(self.removed_classes, 10)}.")
        return "\n".join([*lines, *(self.remains or [NOTHING_REMAINS])])


def forget(model: Trained, targets: Sequence[Path | ImageRef]) -> tuple[Trained, Withdrawal]:
    """Withdraws the learned images among `targets`: files, folders, or paths that are gone."""
    if not targets:
        raise UserError("There is no image to forget. Give at least one.")
    present, digests = _identified(model, targets)
    model, choice = catching_up.completed(model, present, present), by_digest(digests)
    is_leaving = choice(model.state["learned"])
    if is_leaving.all():
        raise UserError("Those are all of its images. To be rid of a model, delete its folder.")
    lost = (str(model.names[label]) for label in model.state["learned"]["labels"][is_leaving])
    rest = without(model, choice)
    uncache(model, choice)
    removed = sorted({*model.classes} - {*rest.classes})
    change = f"forgetting {is_leaving.sum():,} image(s)"
    return (
        dataclasses.replace(calibrated(rest)[0], change=change),
        Withdrawal(dict(collections.Counter(lost)), removed, remains(model, choice)),
    )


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


def uncache(model: Trained, choice: Choice) -> None:
    """Deletes the chosen images' features from this machine's cache. Undo does not need them."""
    learned = model.state["learned"]
    feature_cache.purge({*rows.keys(learned["digests"][choice(learned)])})


def remains(model: Trained, choice: Choice) -> list[str]:
    """Says what `without` cannot take out."""
    head, lines = model.head(), []
    if model.has_trained:
        lines.append(
            "The backbone has not unlearned what it was trained on. `clvit rebuild` trains a new "
            "one, on the images that are left."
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


def _identified(
    model: Trained, targets: Sequence[Path | ImageRef]
) -> tuple[dict[bytes, ImageRef], set[bytes]]:
    """Returns the learned images that are at hand, and the digests of all that are meant."""
    paths = iter(archives.enter_all(one for one in targets if not isinstance(one, ImageRef)))
    targets = [one if isinstance(one, ImageRef) else next(paths) for one in targets]
    contents = [*map(_contents, targets)]
    digest_of = intake.recognised(model, [image for own in contents for image in own])
    by_place: dict[str, set[bytes]] = collections.defaultdict(set)
    places = {ledger.absolute(one) for one in targets if not isinstance(one, ImageRef)}
    for key, path in zip(
        rows.keys(model.state["learned"]["digests"]), ledger.paths(model), strict=True
    ):
        for place in places.intersection(ledger.lineage(path)):
            by_place[place].add(key)
    meant: set[bytes] = set()
    for target, images in zip(targets, contents, strict=True):
        own = {digest_of[image] for image in images if image in digest_of}
        # A file that holds a learned image means that one, whatever once had its name.
        if not isinstance(target, ImageRef) and (target.is_dir() or not own):
            own |= by_place[ledger.absolute(target)]
        if not own:
            raise _not_learned(model, target)
        meant |= own
    return {key: image for image, key in digest_of.items()}, meant


def _contents(target: Path | ImageRef) -> list[ImageRef]:
    if isinstance(target, ImageRef):
        return scans.scan([target], "forget")[0]
    if target.is_dir():
        return scans.scan_folder(target)[0]
    return _contents(ImageRef(str(target), target)) if target.is_file() else []


def _not_learned(model: Trained, target: Path | ImageRef) -> UserError:
    if isinstance(target, ImageRef) or target.exists():
        name = target.name if isinstance(target, ImageRef) else target
        return UserError(f"The model has learned no image in {name}, so nothing was forgotten.")
    paths = ledger.paths(model)
    alike = [path for path in paths if os.path.split(path)[1] == target.name]
    advice = f" It learned one from {names.listed(alike, 3)}." if alike else ""
    if not all(paths):
        advice += "\nIt lacks the paths of some images. Give a copy of the file, under any name."
    return UserError(
        f"{target} does not exist, and the model knows of no image that was there. Nothing was "
        f"forgotten.{advice}"
    )
