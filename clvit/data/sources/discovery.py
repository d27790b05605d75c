"""Finds, among a folder's files, the tables that label its images."""

import contextlib
import dataclasses
import shlex
from collections.abc import Collection, Iterable
from pathlib import Path

from clvit.data.labelled import Source, Split
from clvit.data.sources import archives, names, scans, sheets, splits, tables
from clvit.data.sources.columns import Ambiguous
from clvit.data.sources.hints import Hints
from clvit.data.sources.lookup import Lookup
from clvit.data.sources.sheets import NoLabels
from clvit.errors import UserError
from clvit.storage import files

_MOST_TRIED = 20  # More are one file for each image, such as captions or boxes.


def lookup_for(folder: Path, hints: Hints) -> Lookup:
    """Returns where to look for the images of a table in `folder`."""
    if not hints.images:
        return Lookup(folder)
    given = files.as_path(hints.images)
    for root in (given, folder / hints.images):
        if (root := archives.enter(root)).is_dir():
            return Lookup(root)
    raise UserError(f"{given} is not a folder or an archive. --images says where the images are.")


def source(root: Path, hints: Hints) -> Source | None:
    """Reads `root` by its tables, if the user asks for that or its folders name no classes."""
    if not hints.is_for_table and (hints.layout != "auto" or not _names_no_classes(root)):
        return None
    lookup = lookup_for(root, hints)
    by_split, problems = _usable(_tables_of(root, lookup, hints), hints)
    if not by_split:
        has_class_folders = any(map(scans.branches, scans.subfolders(root)))
        if problems and (hints.is_for_table or not has_class_folders):
            raise problems[0]
        return None
    tests = [*by_split.get(names.TEST, []), *by_split.get(names.VALIDATION, [])]
    learned = by_split.get(names.TRAIN) or by_split.get(None)
    if not learned and (unclear := [p for p in problems if isinstance(p, Ambiguous)]):
        raise unclear[0]  # Or else a test table would be learned in its place.
    learned = learned or tests[:1]
    if not learned:
        return None
    if any(_labels(other) != _labels(learned[0]) for other in learned[1:]):
        raise UserError(
            f"{root} holds several tables of labels: {names.listed(one.name for one in learned)}. "
            "Give the one to use in its place."
        )
    found = learned[0]
    if not found.test and (test := _test(root, found, tests)):
        reading = f"{found.reading}; {test.name} is for scoring"
        found = dataclasses.replace(found, reading=reading, test=test)
    used = {found.name, found.test and found.test.name}
    notes = [
        f"{one.name} is not used"
        for own in by_split.values()
        for one in own
        if one.name not in used
    ]
    if not found.test and (folders := splits.by_name(root)):
        covered = set(_labels(found))
        notes += [
            f"{folder} has no labels"
            for folder in (*folders.tests, *folders.unlabelled)
            if covered.isdisjoint(map(str, scans.walk(folder, quietly=True)))
        ]
    return dataclasses.replace(found, reading="; ".join([found.reading, *notes]))


def split_for(folder: Path, root: Path, classes: Collection[str]) -> Split | None:
    """Returns the labels that a table in or beside a test `folder` gives it, of these `classes`."""
    kind = names.split_of(folder.name)
    beside = [path for path in _tables_in(root) if names.split_of(path.stem) == kind]
    lookup = Lookup(folder)
    for path in (*_tables_in(folder), *beside):
        with contextlib.suppress(NoLabels, Ambiguous):
            found = tables.read(path, lookup, Hints())
            if not set(classes).isdisjoint(found.train.classes):
                warnings = (*found.warnings, *found.train.warnings)
                return dataclasses.replace(found.train, warnings=warnings)
    return None


def has_labels(folder: Path, hints: Hints) -> bool:
    """Whether a table labels the images in `folder`, which is then no class."""
    by_split, problems = _usable(_tables_of(folder, Lookup(folder), hints), hints)
    own = {names.class_name(folder.name)}
    return any(isinstance(problem, Ambiguous) for problem in problems) or any(
        set(one.train.classes) != own for found in by_split.values() for one in found
    )


def unused(root: Path) -> list[str]:
    """Returns a warning for each table that would give other classes than the folders in `root`."""
    lookup, warnings = Lookup(root), []
    for path in _tables_in(root, sheets.SUFFIXES):
        with contextlib.suppress(NoLabels):
            with contextlib.suppress(Ambiguous):
                depth, labels = len(Path(root).parts), _labels(tables.read(path, lookup, Hints()))
                folders = {name: Path(name).parts[depth:][:1] for name in labels}
                pairs = {(folders[name], label) for name, label in labels.items()}
                if len(pairs) == len({*folders.values()}) == len({*labels.values()}):
                    continue  # It groups the images as the folders do.
            warnings.append(
                f"{path} labels these images otherwise, and is not used. To use it, give "
                f"{shlex.quote(str(path))} in place of the folder, or add --layout=table. "
                "--layout=classes keeps the folders' names."
            )
    return warnings


def no_table(root: Path) -> UserError:
    """Returns the error for a folder that was said to hold a table."""
    return UserError(
        f"{root} holds no table of labels. Give the table itself, which may be "
        f"{', '.join(sheets.SUFFIXES)}, and the images' folder with --images."
    )


def _names_no_classes(root: Path) -> bool:
    folders = filter(scans.holds_images, scans.subfolders(root))
    return all(names.is_generic(folder.name) for folder in folders) or bool(splits.by_name(root))


def _tables_in(
    folder: Path, suffixes: Collection[str] = sheets.SUFFIXES + sheets.LOOSE_SUFFIXES
) -> list[Path]:
    """Leaves out Kaggle's sample_submission.csv, whose labels are made up, and Excel's locks."""
    found = [
        path
        for path in scans.children(folder)
        if path.suffix.lower() in suffixes
        and "submission" not in path.name.lower()
        and not path.name.startswith("~$")
        and path.is_file()
    ]
    if len(found) > _MOST_TRIED:
        found = [path for path in found if path.suffix.lower() in sheets.SUFFIXES]
    return found[:_MOST_TRIED]


def _tables_of(root: Path, lookup: Lookup, hints: Hints) -> list[tuple[Path, str | None, Lookup]]:
    """Returns the tables in `root` and in its splits' folders, each with its split and images."""
    found = [(path, names.split_of(path.stem), lookup) for path in _tables_in(root)]
    for folder in scans.subfolders(root):
        split = names.split_of(folder.name)
        if split and (hints.is_for_table or splits.by_name(root)):
            own = lookup if hints.images else Lookup(folder)
            found += [(path, split, own) for path in _tables_in(folder)]
    return found


def _usable(
    candidates: Iterable[tuple[Path, str | None, Lookup]], hints: Hints
) -> tuple[dict[str | None, list[Source]], list[UserError]]:
    """Reads the tables. Returns them by split, and what is wrong with the others, worst first."""
    by_split: dict[str | None, list[Source]] = {}
    problems: list[UserError] = []
    for path, split, lookup in sorted(candidates, key=lambda one: one[1] != names.TRAIN):
        try:
            found = tables.read(path, lookup, hints)
        except (NoLabels, Ambiguous) as problem:
            is_table = path.suffix.lower() in sheets.SUFFIXES or hints.is_for_table
            if split == names.TRAIN and is_table and names.TRAIN not in by_split:
                problem = Ambiguous(str(problem))  # Its name says that it is the one to learn.
            if is_table or isinstance(problem, Ambiguous):
                problems.append(problem)
        else:
            by_split.setdefault(split, []).append(found)
    return by_split, sorted(problems, key=lambda problem: isinstance(problem, NoLabels))


def _test(root: Path, learned: Source, tests: Iterable[Source]) -> Split | None:
    """Returns the first test table's images, or else those of a test folder's class folders."""
    for other in tests:
        if other is not learned:
            warnings = (*other.warnings, *other.train.warnings)
            return dataclasses.replace(other.train, warnings=warnings)
    for folder in found.tests if (found := splits.by_name(root)) else ():
        classes = {names.class_name(own.name): [own] for own in scans.branches(folder)}
        if not set(classes).isdisjoint(learned.train.classes):
            return Split(str(folder), classes)
    return None


def _labels(found: Source) -> dict[str, str]:
    """Returns each image's class, by the image's path."""
    return {image.name: label for label, own in found.train.classes.items() for image in own}
