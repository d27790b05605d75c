"""Reads a folder of class folders, with or without `train/` and `test/`."""

import logging
import os
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from clvit.data import images
from clvit.data.examples import Dataset, Examples, digest, with_seeded_test_split
from clvit.errors import UserError

log = logging.getLogger(__name__)

_TEST_FOLDERS = ("test", "val", "valid", "validation")
_LAYOUT = (
    "Expected FOLDER/<class>/<image>, "
    "or FOLDER/train/<class>/<image> beside FOLDER/test/<class>/<image>."
)


def load(root: Path, short_side: int, only: Collection[str] = ()) -> Dataset:
    """Reads the images under `root`, making a test split if there is none.

    If `only` names classes, the others' folders are not opened, and they have no examples.
    """
    folders = {folder.name.lower(): folder for folder in _subfolders(root)}
    tests = [folders[name] for name in _TEST_FOLDERS if name in folders]
    tests.sort(key=lambda folder: not _subfolders(folder))  # ImageNet's test/ has no labels.
    # "train" is a class in CIFAR-100 and DomainNet, so that folder alone does not mean a split.
    is_split = "train" in folders and (bool(tests) or len(folders) == 1)
    train = _list_classes(folders["train"] if is_split else root, only)
    names = tuple(train)
    if not (is_split and tests):
        return with_seeded_test_split(as_examples(train, names, short_side), names)
    test = _list_classes(tests[0], only)
    if unknown := sorted(set(test) - set(train)):
        raise UserError(
            f"{tests[0]} has classes that {folders['train']} lacks: {', '.join(unknown)}. "
            "Give each a folder of the same name in both."
        )
    return Dataset(
        names, as_examples(train, names, short_side), as_examples(test, names, short_side)
    )


def load_domains(root: Path, short_side: int) -> Dataset:
    """Reads `root`/<domain>/<class>/<image>, as DomainNet is laid out, pooling the domains."""
    classes: dict[str, list[Path]] = {}
    for domain in _subfolders(root):
        for name, files in _list_classes(domain).items():
            classes.setdefault(name, []).extend(files)
    if not classes:
        raise UserError(
            f"{root} holds no domain folders. Expected FOLDER/<domain>/<class>/<image>."
        )
    names = sorted(classes)
    return with_seeded_test_split(as_examples(classes, names, short_side), names)


def as_examples(
    files: Mapping[str, Sequence[Path]], class_names: Sequence[str], short_side: int
) -> Examples:
    """Makes examples of each class's files, which are decoded when they are read."""
    paths = [path for name in class_names for path in files.get(name, ())]
    sizes = [len(files.get(name, ())) for name in class_names]
    labels = np.repeat(np.arange(len(class_names)), sizes)
    return Examples(
        lambda i: images.decode(paths[i], short_side, str(paths[i])),
        labels,
        lambda i: digest(paths[i].read_bytes()),
    )


def _list_classes(root: Path, only: Collection[str] = ()) -> dict[str, list[Path]]:
    classes: dict[str, list[Path]] = {}
    for folder in _subfolders(root):
        name = unicodedata.normalize("NFC", folder.name)
        files = classes.setdefault(name, [])
        if not only or name in only:
            files += _list_images(folder)
            if not files:
                raise UserError(f"{folder} holds no images. {_LAYOUT}")
    if not classes:
        raise UserError(f"{root} holds no class folders. {_LAYOUT}")
    return dict(sorted(classes.items()))


def _subfolders(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.is_dir() and _is_visible(path.name))


def _list_images(folder: Path) -> list[Path]:
    files: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = filter(_is_visible, folders)
        files += (Path(parent, name) for name in names if _is_visible(name))
    return [path for path in sorted(files) if _opens(path)]


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db")


def _opens(path: Path) -> bool:
    try:
        Image.open(path).close()
    except images.UNREADABLE as error:
        log.warning("Skipped %s: %s", path, error)
        return False
    return True
