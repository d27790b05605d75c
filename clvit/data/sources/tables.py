"""Reads a table that gives each image's class."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from clvit.data.labelled import ImageRef, Source, Split
from clvit.data.sources import columns, names, scans, sheets
from clvit.data.sources.columns import Ambiguous
from clvit.data.sources.hints import Hints
from clvit.data.sources.lookup import Lookup
from clvit.data.sources.sheets import NoLabels

# How programs write a missing value. The second kind might also be a class.
_NO_LABEL = re.compile(r"|nan|NaN|N/A|n/a|null|NULL|#N/A|#[A-Z/0]+[!?]")
_PERHAPS_NO_LABEL = ("NA", "-1", "-", "?")


class _Row(NamedTuple):
    number: int
    image: str
    label: str
    split: str | None


def read(path: Path, lookup: Lookup, hints: Hints) -> Source:
    """Returns the table's images, which `lookup` finds. Rows may come in any order."""
    usable, problems = {}, []
    for sheet in sheets.read(path):
        try:
            usable[sheet.title] = _read_sheet(path, sheet, lookup, hints)
        except (NoLabels, Ambiguous) as problem:
            problems.append(problem)
    if not usable:
        raise min(problems, key=lambda problem: isinstance(problem, NoLabels))
    by_split = {names.split_of(title): title for title in reversed(usable)}
    used = [by_split.get(names.TRAIN, next(iter(usable)))]
    source, test = usable[used[0]], by_split.get(names.TEST) or by_split.get(names.VALIDATION)
    if test and test not in used:
        used.append(test)
        reading = f"{source.reading}; the sheet {test} is for scoring"
        source = Source(source.name, reading, source.train, usable[test].train, source.warnings)
    if left := [title for title in usable if title not in used]:
        warning = f"Left out of {path}: the sheets {names.listed(left)}. Put all rows on one."
        return dataclasses.replace(source, warnings=(*source.warnings, warning))
    return source


def _read_sheet(path: Path, sheet: sheets.Sheet, lookup: Lookup, hints: Hints) -> Source:
    table = columns.table_of(path, sheet, lookup, hints)
    images, splits = columns.path_column(table, lookup, hints), columns.split_column(table)
    if splits is not None and hints.label_column and table.place(hints.label_column) == splits:
        splits = None
    labels, where = columns.labels(table, (images, splits), hints)
    own_split = names.split_of(sheet.title) or names.split_of(path.stem)
    row_splits = (
        [own_split] * len(labels) if splits is None else map(names.split_of, table.column(splits))
    )
    rows = [*map(_Row, table.rows, table.column(images), _class_names(labels), row_splits)]
    reading = f"{path}, with images in the column {table.title(images)} and labels in {where}"
    name, warnings = str(path), sheet.warnings
    if splits is None:
        return Source(name, reading, _split(name, rows, lookup), None, warnings)

    def rows_of(split: str) -> list[_Row]:
        return [row for row in rows if row.split == split]

    train = rows_of(names.TRAIN)
    labelled = (
        own for own in map(rows_of, (names.TEST, names.VALIDATION)) if any(r.label for r in own)
    )
    test = next(labelled, [])
    if left := len(rows) - len(train) - len(test):
        used = "train" + (f" nor {test[0].split}" if test else "")
        warnings += (
            f"Left out {left:,} row(s) of {path} whose {table.title(splits)} is not {used}.",
        )
    return Source(
        name,
        f"{reading}, split by the column {table.title(splits)}",
        _split(name, train, lookup),
        _split(f"{name} ({test[0].split})", test, lookup) if test else None,
        warnings,
    )


def _class_names(labels: Sequence[str]) -> list[str]:
    """Blanks missing values. In a column of whole numbers, 3.0 is the class 3."""
    spelled = {label: names.class_name(label) for label in {*labels}}
    spelled = {label: name for label, name in spelled.items() if not _NO_LABEL.fullmatch(label)}
    if all(map(sheets.whole_number, spelled)):
        spelled = {label: sheets.whole_number(label) for label in spelled}
    return [spelled.get(label, "") for label in labels]


def _split(name: str, rows: Sequence[_Row], lookup: Lookup) -> Split:
    for row in rows:
        if row.label.startswith(('["', "['", "{")) or re.search(r"^\[\d+,|[\0-\x1f]", row.label):
            raise Ambiguous(
                f"{name}, row {row.number}, has the label {row.label[:60]!r}. "
                "Give each image one class, or choose another column with --label-column."
            )
    if not (labelled := [row for row in rows if row.label]):
        raise NoLabels(f"{name} has no labels. Fill its column of them.")
    found = _files(name, labelled, lookup)
    missing = [row for row in labelled if row not in found]
    folders = {path.parent for path in found.values()}
    beside = sum(map(scans.is_named_as_image, (p for f in folders for p in scans.children(f))))
    # A table may list more than was downloaded. But if it also lacks most images, it is another's.
    if 2 * len(found) < min(len(labelled), beside) or not found:
        raise NoLabels(
            f"{len(missing):,} of the {len(labelled):,} images in {name} are not under "
            f"{lookup.root}, such as {missing[0].image!r} in row {missing[0].number}. "
            "Give their folder or archive with --images."
        )
    by_file = collections.defaultdict(list)
    for row, path in found.items():
        by_file[path].append(row)
    classes, doubled = collections.defaultdict(list), []
    for path in sorted(by_file, key=scans.walking_order):
        if len({row.label for row in by_file[path]}) > 1:
            doubled += by_file[path]
        else:
            classes[by_file[path][0].label].append(ImageRef(str(path), path))
    skipped = {
        "that have no label": [row for row in rows if not row.label],
        f"whose image is not under {lookup.root}": missing,
        "that give one image several labels": doubled,
    }
    warnings = [
        f"Skipped {len(own):,} row(s) of {name} {reason}: "
        f"{names.listed(f'{row.number} ({row.image})' for row in own)}."
        for reason, own in skipped.items()
        if own
    ]
    if not classes:
        raise Ambiguous(f"{warnings[-1]} Give each image one class.")
    if (unlisted := beside - len(by_file) - len(rows) + len(labelled)) > 0 and not rows[0].split:
        warnings.append(f"{unlisted:,} image(s) beside those of {name} have no row in it.")
    warnings += _odd_labels(name, [*classes])
    return Split(name, dict(classes), tuple(warnings), sum(map(len, skipped.values())))


def _files(name: str, rows: Sequence[_Row], lookup: Lookup) -> dict[_Row, Path]:
    """Returns the file of each row that has one."""
    found = {row: lookup.like(row.image) for row in rows if row.image}
    if unclear := next((row for row, paths in found.items() if paths[1:]), None):
        # Kaggle numbers the images of train/ and of test/ alike. Only the rows' own split counts
        # then, so that an image that is missing there is not replaced by its namesake.
        wanted, depth = unclear.split or names.TRAIN, len(Path(lookup.root).parts)
        own = {
            row: [p for p in paths if wanted in map(names.split_of, Path(p).parts[depth:-1])]
            for row, paths in found.items()
        }
        if not own[unclear] or any(paths[1:] for paths in own.values()):
            raise Ambiguous(
                f"{name}, row {unclear.number}: {unclear.image} could be "
                f"{' or '.join(map(str, found[unclear][:3]))}. "
                "Give the right folder with --images, or whole paths in the table."
            )
        found = own
    return {row: paths[0] for row, paths in found.items() if paths}


def _odd_labels(name: str, labels: Sequence[str]) -> list[str]:
    warnings = [
        f"{name} has the label {label}, which is taken as a class. If it means none, empty it."
        for label in labels
        if label in _PERHAPS_NO_LABEL
    ]
    worded = [label for label in labels if not sheets.whole_number(label)]
    if 0 < 2 * len(worded) < len(labels) and not warnings:
        warnings.append(f"The labels in {name} are numbers, but for {names.listed(worded)}.")
    known = set(labels)
    parts = {label: re.split(r"[\s,;|]+", label) for label in labels}
    if joined := [label for label, own in parts.items() if own[1:] and known.issuperset(own)]:
        warnings.append(
            f"{name} has labels that join others, such as {joined[0]!r}. Each is taken as a class "
            "of its own, since an image has one class."
        )
    return warnings
