"""Reads a data set whose split is given by two lists of files, as ARCL's authors publish them.

A line is a path under the root, whose folder names the class, and may end in a numeric label.
A list may also be any table of images and labels.
"""

import collections
import contextlib
import logging
from pathlib import Path
from typing import NamedTuple

from clvit.data import image_summary
from clvit.data.examples import Dataset
from clvit.data.images import decoder
from clvit.data.labelled import Classes, as_examples
from clvit.data.sources import names, rows, scans, sheets
from clvit.data.sources.formats import tables
from clvit.data.sources.hints import Hints
from clvit.data.sources.lookup import Lookup
from clvit.errors import UserError

log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    name: str
    number: int | None = None


_Entries = dict[Path, _Entry]


def load(
    root: Path, train_list: Path, test_list: Path, hints: Hints, decoding: decoder.Decoding
) -> Dataset:
    """Returns the listed images. Classes stand in the order of their labels, or else by name."""
    train, test = (_read(root, path, hints) for path in (train_list, test_list))
    if _numbers_disagree(train, train_list) or _numbers_disagree(test, test_list):
        train, test = _named_by_number(train, train_list), _named_by_number(test, test_list)
    numbers = {entry.name: entry.number or 0 for entry in train.values()}
    if unknown := sorted({entry.name for entry in test.values()} - set(numbers)):
        raise UserError(
            f"{test_list} has classes that {train_list} lacks: {names.listed(unknown)}."
        )
    if shared := train.keys() & test.keys():
        raise UserError(
            f"{min(map(str, shared))} is in both lists. A test image must not be trained on."
        )
    order = tuple(sorted(numbers, key=lambda name: (numbers[name], name)))
    decoding = image_summary.checked_for_run(_classes(train), decoding)
    return Dataset(order, *(as_examples(_classes(own), order, decoding) for own in (train, test)))


def _read(root: Path, listing: Path, hints: Hints) -> _Entries:
    if hints.is_for_table or listing.suffix.lower() in (".xlsx", ".jsonl", ".ndjson", ".json"):
        return _table(root, listing, hints)
    lookup, entries, missing = Lookup(root), _Entries(), []
    lines = [*sheets.read(listing, hints.encoding, as_list=True)[0].rows.values()]
    for place, (cell, *rest) in enumerate(lines):
        if len(rest) > 1 or not all(map(str.isdecimal, rest)) or not (paths := lookup.at(cell)):
            is_heading = cell.startswith("#") or (not place and "." not in cell)
            missing += [] if is_heading else [root / cell]
            continue
        entry = _Entry(names.class_name(paths[0].parent.name), *map(int, rest))
        if entries.setdefault(paths[0], entry) != entry:
            raise UserError(f"{listing} gives {paths[0]} two labels. Keep one of its lines.")
    if not lines:
        raise UserError(f"The file list {listing} is empty. Write one image's path on each line.")
    if not entries:
        with contextlib.suppress(rows.NoLabels):
            return _table(root, listing, hints)
    if missing or not entries:
        raise UserError(
            f"{len(missing):,} of the {len(missing) + len(entries):,} files in {listing} are "
            f"missing, such as {names.few(missing)}.\n"
            "Set data.source to the folder that its paths start from."
        )
    return entries


def _table(root: Path, listing: Path, hints: Hints) -> _Entries:
    source = rows.source_of(tables.read(listing, Lookup(root), hints))
    for warning in (*source.warnings, *source.train.warnings):
        log.warning("%s", warning)
    classes = source.train.classes.items()
    return {image.origin: _Entry(name) for name, own in classes for image in own}  # type: ignore


def _numbers_disagree(entries: _Entries, listing: Path) -> bool:
    """Whether a folder has several labels, as when all images lie in one."""
    labelled = {entry for entry in entries.values() if entry.number is not None}
    by_folder = collections.Counter(entry.name for entry in labelled)
    if mixed := [name for name, count in by_folder.items() if count > 1]:
        log.warning(
            "%s gives the folder %s several labels, so its numbers are the classes.",
            listing,
            min(mixed),
        )
    elif len({entry.number for entry in labelled}) < len(labelled):
        log.warning("%s gives several folders one label. Each folder stays a class.", listing)
    return bool(mixed)


def _named_by_number(entries: _Entries, listing: Path) -> _Entries:
    if bare := [path for path, entry in entries.items() if entry.number is None]:
        raise UserError(f"{listing} gives {bare[0]} no number. End each line in its label.")
    return {path: _Entry(str(entry.number), entry.number) for path, entry in entries.items()}


def _classes(entries: _Entries) -> Classes:
    classes = collections.defaultdict(list)
    for path in sorted(entries, key=lambda path: str(path).split("/")):
        classes[entries[path].name].append(scans.reference(path))
    return dict(classes)
