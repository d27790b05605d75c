"""Tells which of a folder's subfolders are for training, and which for testing."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

from clvit.data.sources import names, scans

# Of several test folders, the first that has labels is scored on.
_TEST_ORDER = ("test", "testing", "val", "valid", "validation")
_TRAIN_ORDER = ("train", "training")
_PLACEHOLDERS = (["unknown"], ["none"], ["nolabel"], ["dummy"])


@dataclasses.dataclass(frozen=True)
class Splits:
    """Folders by their purpose.

    Attributes:
        train: Those to learn. There are several only if one split comes in parts.
        tests: Those that could be scored on, the most fitting first.
        unlabelled: Those whose name says that they have no labels.
        others: The rest, as far as they hold images.
    """

    train: list[Path]
    tests: list[Path]
    unlabelled: list[Path]
    others: list[Path]


def by_name(root: Path) -> Splits | None:
    """Returns the splits in `root`, if its subfolders' names and contents leave no doubt.

    A word alone settles nothing: "train" is a class in CIFAR-100, and "test_tube" in ImageNet.
    """
    folders = scans.subfolders(root)
    kinds = {folder: names.split_of(folder.name) for folder in folders}

    def named(*wanted: str | None) -> list[Path]:
        return [folder for kind in wanted for folder in folders if kinds[folder] == kind]

    train, tests = named(names.TRAIN), named(names.TEST, names.VALIDATION)
    tests.sort(key=lambda folder: _rank(folder, _TEST_ORDER))
    if not train and len(tests) > 1:  # What is left of a data set, to evaluate on.
        tests.sort(key=lambda folder: not scans.branches(folder))
        train, tests = tests[:1], []
    if not train:
        return None
    first = min(train, key=lambda folder: _rank(folder, _TRAIN_ORDER))
    is_plain = first.name.lower() in _TRAIN_ORDER
    subject, classes = names.subject(first.name), _class_names(first)

    def belongs(folder: Path) -> bool:
        return names.subject(folder.name) == subject or bool(classes & _class_names(folder))

    train = [first] if is_plain else [f for f in train if names.subject(f.name) == subject]
    tests, unlabelled = [*filter(belongs, tests)], [*filter(belongs, named(names.UNLABELLED))]
    rest = [folder for folder in folders if folder not in (*train, *tests, *unlabelled)]
    found = Splits(train, tests, unlabelled, [*filter(scans.holds_images, rest)])
    if is_plain and tests and tests[0].name.lower() in _TEST_ORDER:
        return found
    if any(kinds[folder] is None for folder in found.others):  # They could all be classes.
        is_sure = not subject and any(classes & _class_names(folder) for folder in tests)
    else:
        is_sure = bool(tests or unlabelled or (classes and not subject and len(folders) > 1))
    return found if is_sure else None


def kinds(root: Path) -> dict[Path, str | None]:
    """Returns the split that each of the split folders in `root` stands for."""
    found = by_name(root)
    folders = (*found.train, *found.tests, *found.unlabelled) if found else ()
    return {folder: names.split_of(folder.name) for folder in folders}


def by_size(root: Path) -> Splits | None:
    """Takes the subfolders for splits whatever their names: the largest is for training."""
    folders = [f for f in scans.subfolders(root) if scans.branches(f) and scans.holds_images(f)]
    if len(folders) < 2:
        return None
    folders.sort(key=lambda folder: -sum(1 for _ in scans.walk(folder, quietly=True)))
    folders.sort(key=lambda folder: names.split_of(folder.name) != names.TRAIN)
    return Splits(folders[:1], folders[1:], [], [])


def is_placeholder(test_classes: Collection[str], train_classes: Collection[str]) -> bool:
    """Whether a test folder's only subfolder, such as unknown/, is there just to please loaders."""
    name = next(iter(test_classes))
    is_nameless = names.words(name) in _PLACEHOLDERS or names.is_generic(name)
    return len(test_classes) == 1 and name not in train_classes and is_nameless


def _class_names(folder: Path) -> set[str]:
    return {names.likeness(inner.name) for inner in scans.branches(folder)}


def _rank(folder: Path, order: tuple[str, ...]) -> int:
    name = folder.name.lower()
    return order.index(name) if name in order else len(order)
