"""The one reader of labelled images, for `learn`, `evaluate` and benchmark runs.

`source_at` and `source_in_memory` work out where the labels come from, without opening an image.
`announce` tells the user, and `list_images` then checks the images of one split.
"""

import dataclasses
import itertools
import logging
from collections.abc import Collection
from pathlib import Path

from clvit.data.labelled import Classes, ImageRef, Source, Split
from clvit.data.sources import (
    archives,
    discovery,
    layouts,
    names,
    placeholders,
    scans,
    sheets,
    tables,
)
from clvit.data.sources.hints import Hints
from clvit.data.sources.in_memory import source_in_memory
from clvit.errors import UserError
from clvit.storage import files

__all__ = [
    "Listing",
    "announce",
    "is_named_as_source",
    "list_images",
    "refuse_among_classes",
    "source_at",
    "source_in_memory",
    "without_placeholders",
]

log = logging.getLogger(__name__)

MAX_CLASSES = 25_000


@dataclasses.dataclass(frozen=True)
class Listing:
    """The images of a split that decode, by class in the order of the names, and how many don't."""

    classes: Classes
    skipped: int


def source_at(path: Path, hints: Hints, known: Collection[str] = ()) -> Source:
    """Reads a folder, an archive or a table. A model's `known` classes help to settle a layout."""
    path = archives.enter(path)
    if path.is_dir():
        return layouts.read(path, hints, known)
    if not path.exists():
        raise UserError(f"{path} does not exist. {layouts.EXPECTED}")
    if not path.is_file() or not (sheets.is_named_as_table(path) or hints.is_for_table):
        raise UserError(
            f"{path} is not a folder, a zip or tar file, or a table "
            f"({', '.join(sheets.SUFFIXES)}). {layouts.EXPECTED}"
        )
    if hints.layout not in ("auto", "table"):
        raise UserError(f"{path} is a table, and the layout {hints.layout} is for a folder.")
    return tables.read(path, discovery.lookup_for(path.parent, hints), hints)


def is_named_as_source(path: Path) -> bool:
    """Whether `path` ends as an archive or a table does."""
    return archives.is_named_as_archive(path) or sheets.is_named_as_table(path)


def refuse_among_classes(target: Path, source: Source) -> None:
    """Raises if a new folder at `target` would be read as a class, or as a part of one."""
    places = (place for own in source.train.classes.values() for place in own)
    for parent in {place.parent for place in places if not isinstance(place, ImageRef)}:
        if files.resolved(target).is_relative_to(files.resolved(parent)):
            raise UserError(f"{target} would pass for a class of {parent}. Keep it outside.")


def announce(source: Source) -> None:
    """Logs how the source is read, and what is in doubt."""
    classes = sorted(source.train.classes)
    log.info("Reading %s. %d class(es): %s.", source.reading, len(classes), names.listed(classes))
    for warning in source.warnings:
        log.warning("%s", warning)


def without_placeholders(source: Source, known: Collection[str] = ()) -> Source:
    """Reads the folders that `predict --sort-into` and `discover` made as they were meant.

    Their folders of unknown images are left out, and a folder whose name had to be escaped is the
    `known` class that it was made for.
    """
    meant = {folder: name for name, folder in placeholders.folder_names(known).items() if name}
    meant |= {name: name for name in known}
    classes: dict[str, list[Path | ImageRef]] = {}
    for name, places in source.train.classes.items():
        if not placeholders.is_placeholder(name):
            classes.setdefault(meant.get(name, name), []).extend(places)
    warnings = source.warnings
    if unnamed := names.listed(sorted(filter(placeholders.is_placeholder, source.train.classes))):
        reason = "clvit gives such names to images without a class. Rename a folder to use it."
        if not classes:
            raise UserError(f"{source.name} holds only {unnamed}, and {reason}")
        warnings += (f"Left out {unnamed}: {reason}",)
    train = dataclasses.replace(source.train, classes=classes)
    return dataclasses.replace(source, train=train, warnings=warnings)


def list_images(
    split: Split,
    only: Collection[str] = (),
    for_scoring: bool = False,
    stamps: scans.Stamps | None = None,
    examine: scans.Examine = scans.probe,
) -> Listing:
    """Reads each image once, and names those that fail.

    If `only` names some classes, the others are left empty. A class with no image is an error,
    unless the split is `for_scoring`. The last two arguments are those of `scans.scan`.
    """
    if len(split.classes) > MAX_CLASSES:
        raise UserError(
            f"{split.name} has {len(split.classes):,} classes, and the limit is {MAX_CLASSES:,}. "
            "Check that its folders or labels name classes, and not single images."
        )
    for warning in split.warnings:
        log.warning("%s", warning)
    # Each class's files in folders, which may be notes, and its single images, which may not.
    candidates = {
        name: (
            [i for one in places if not isinstance(one, ImageRef) for i in scans.files_under(one)],
            [one for one in places if isinstance(one, ImageRef)],
        )
        for name, places in sorted(split.classes.items())
        if not only or name in only
    }
    together = [image for parts in candidates.values() for part in parts for image in part]
    outcomes = iter(scans.scan(together, stamps, examine))  # One pass, to keep all cores busy.
    classes: Classes = {name: [] for name in sorted(split.classes)}
    skipped, empty = split.skipped, []
    for name, parts in candidates.items():
        scanned = [
            scans.readable([*itertools.islice(outcomes, len(part))], may_be_notes)
            for part, may_be_notes in zip(parts, (True, False), strict=True)
        ]
        classes[name] = [image for found, _ in scanned for image in found]
        skipped += sum(broken for _, broken in scanned)
        if not classes[name]:
            folders = [one for one in split.classes[name] if not isinstance(one, ImageRef)]
            empty.append(folders[0] if folders else f"The class {name} of {split.name}")
            del classes[name]
    if empty and not (for_scoring and any(classes.values())):
        raise UserError(f"{empty[0]} holds no images. {layouts.EXPECTED}")
    if empty:
        log.warning("Not scored, for lack of images: %s.", names.listed(empty, 10))
    return Listing(classes, skipped)
