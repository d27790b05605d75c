"""The one reader of labelled images, for `learn`, `evaluate` and benchmark runs.

`source_at` and `source_in_memory` work out where the labels come from, without opening an image.
`announce` tells the user, and `list_images` then checks the images of one split.
"""

import dataclasses
import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from clvit.data.labelled import Classes, ImageRef, Source, Split
from clvit.data.sources import (
    archives,
    discovery,
    label_files,
    names,
    placeholders,
    rows,
    scans,
    sheets,
    twins,
)
from clvit.data.sources.formats.folders import EXPECTED
from clvit.data.sources.hints import Hints
from clvit.data.sources.in_memory import source_in_memory
from clvit.data.sources.twins import refuse_twins
from clvit.errors import UserError
from clvit.storage import files

__all__ = ["refuse_twins", "source_in_memory"]  # These come from other modules.

log = logging.getLogger(__name__)

MAX_CLASSES = 25_000

_MASK = "(mask|seg|segmentation|trimap|gt|label|depth)s?"
_MASK_AFFIX = re.compile(rf"[-_. ]{_MASK}[-_]?\d*$|^{_MASK}[-_]", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Listing:
    """The images of a split that decode, by class in the order of the names, and how many don't."""

    classes: Classes
    skipped: int


def source_at(path: Path, hints: Hints, known: Collection[str] = ()) -> Source:
    """Reads a folder, an archive or a table. A model's `known` classes help to settle a layout."""
    path = archives.enter(path, hints.encoding)
    try:
        source = _read(path, hints, known)
    except UserError:
        archives.refuse_legacy_names(path)  # Garbled names are then the likely cause.
        raise
    if not hints.label and not all(map(str.isascii, source.train.classes)):
        archives.refuse_legacy_names(path)
    return twins.with_one_spacing(dataclasses.replace(source, name=str(path)), known)


def _read(path: Path, hints: Hints, known: Collection[str]) -> Source:
    if not path.exists():
        raise UserError(f"{path} does not exist. {EXPECTED}")
    if hints.label:
        images: Path | ImageRef = path if path.is_dir() else scans.reference(path)
        split = Split(str(path), {names.class_name(hints.label): [images]})
        return Source(str(path), f"{path} as the class {hints.label}", split, layout="")
    if path.is_dir():
        return discovery.read_folder(path, hints, known)
    if scans.is_named_as_image(path):
        raise UserError(f"{path} is one image. To learn it, name its class with --label=NAME.")
    if problem := path.is_file() and label_files.foreign(path):
        raise problem
    if not path.is_file() or not (
        is_named_as_source(path) or not path.suffix or hints.is_for_table
    ):
        kinds = ", ".join(sheets.SUFFIXES)
        raise UserError(
            f"{path} is not a folder, a zip or tar file, or a table ({kinds}). {EXPECTED}"
        )
    if hints.layout not in ("auto", "table"):
        raise UserError(f"{path} is a table, and the layout {hints.layout} is for a folder.")
    return discovery.read_file(path, hints)


def pooled(sources: Sequence[Source]) -> Source:
    """Joins several sources into one. Classes of the same name are merged."""
    if len(sources) == 1:
        return sources[0]
    name, tests = names.few(one.name for one in sources), [one.test for one in sources if one.test]
    return Source(
        name,
        names.few(one.reading for one in sources),
        rows.joined(name, [one.train for one in sources]),
        rows.joined(names.few(one.name for one in tests), tests) if tests else None,
        tuple(warning for one in sources for warning in one.warnings),
    )


def is_named_as_source(path: Path) -> bool:
    """Whether `path` ends as an archive or a table does."""
    is_table = path.suffix.lower() in sheets.SUFFIXES + sheets.LOOSE_SUFFIXES
    return is_table or archives.is_named_as_archive(path)


def refuse_among_classes(target: Path, source: Source) -> None:
    """Raises if a new folder at `target` would be read as a class, or as a part of one."""
    places = (
        p for own in source.train.classes.values() for p in own if not isinstance(p, ImageRef)
    )
    for parent in {place.parent if source.layout else place for place in places}:
        if files.resolved(target).is_relative_to(files.resolved(parent)):
            raise UserError(f"{target} would pass for a class of {parent}. Keep it outside.")


def announce(source: Source) -> None:
    """Logs how the source is read, and what that leaves out."""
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
    classes = {k: v for k, v in source.train.classes.items() if not placeholders.is_placeholder(k)}
    warnings = source.warnings
    if unnamed := names.listed(sorted(filter(placeholders.is_placeholder, source.train.classes))):
        reason = "clvit gives such names to images without a class. Rename a folder to use it."
        if not classes:
            raise UserError(f"{source.name} holds only {unnamed}, and {reason}")
        warnings += (f"Left out {unnamed}: {reason}",)
    train = rows.renamed(dataclasses.replace(source.train, classes=classes), meant)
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
    candidates = {
        name: [i for p in own for i in ([p] if isinstance(p, ImageRef) else scans.files_under(p))]
        for name, own in sorted(split.classes.items())
        if not only or name in only
    }
    masks = {image: None for own in candidates.values() for image in _masks(own)}
    found = [(name, i) for name, own in candidates.items() for i in own if i not in masks]
    outcomes = scans.scan([image for _, image in found], stamps, examine)
    # A folder's files may be notes, but a single image that fails is always named.
    single = {one for own in split.classes.values() for one in own if isinstance(one, ImageRef)}
    classes: Classes = {name: [] for name in sorted(split.classes)}
    failures = []
    for (name, image), outcome in zip(found, outcomes, strict=True):
        if isinstance(outcome, ImageRef):
            classes[name].append(outcome)
        elif image in single or scans.is_named_as_image(Path(image.name)):
            failures.append(outcome)
    skipped = split.skipped + len(masks) + scans.readable(failures)[1]
    paged = [image for own in classes.values() for image in own if image.pages > 1]
    for notice, images in (
        ("Skipped %d mask(s) of other images, such as %s.", [*masks]),
        ("%d TIFF file(s) have several pages, and only the first is read: %s.", paged),
    ):
        if images:
            log.warning(notice, len(images), names.few(image.name for image in images))
    empty = []
    for name in (name for name in candidates if not classes[name]):
        folders = [one for one in split.classes[name] if not isinstance(one, ImageRef)]
        empty.append(folders[0] if folders else f"The class {name} of {split.name}")
        del classes[name]
    if empty and not (for_scoring and any(classes.values())):
        raise UserError(f"{empty[0]} holds no images. {EXPECTED}")
    if empty:
        log.warning("Not scored, for lack of images: %s.", names.listed(empty, 10))
    return Listing(classes, skipped)


def _masks(images: Sequence[ImageRef]) -> list[ImageRef]:
    """Returns the masks among one class's images: x_mask.png or masks/x.png, beside x.jpg."""
    paths = {i: Path(i.name) for i in images if scans.is_named_as_image(Path(i.name))}
    photos = {path.stem for path in paths.values() if not names.is_annotation(path.parent.name)}
    stems = {path.stem for path in paths.values()}

    def is_mask(path: Path) -> bool:
        if path.stem in photos and names.is_annotation(path.parent.name):
            return True
        return (stem := _MASK_AFFIX.sub("", path.stem)) != path.stem and stem in stems

    return [image for image, path in paths.items() if is_mask(path)]
