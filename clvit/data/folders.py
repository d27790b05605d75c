"""Reads a folder of class folders, with or without `train/` and `test/`."""

import dataclasses
import logging
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from clvit.data import images, scans
from clvit.data.examples import Dataset, Examples, digest, with_seeded_test_split
from clvit.errors import UserError

log = logging.getLogger(__name__)

# Each class's files with their digests, by the class's name.
Classes = dict[str, dict[Path, bytes]]

_TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")
_LAYOUT = (
    "Expected FOLDER/<class>/<image>, "
    "or FOLDER/train/<class>/<image> beside FOLDER/test/<class>/<image>."
)


@dataclasses.dataclass(frozen=True)
class Listing:
    """The images in a folder of class folders, and how many others could not be read."""

    classes: Classes
    skipped: int


def class_name(text: str) -> str:
    """Returns the one spelling of a name that macOS and Linux would store differently."""
    return unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode())


def splits(root: Path) -> tuple[Path, Path | None]:
    """Returns the folder that holds the classes to learn, and the one to test on, if any."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. {_LAYOUT}")
    folders = {folder.name.lower(): folder for folder in _subfolders(root)}
    tests = [folders[name] for name in _TEST_FOLDERS if name in folders]
    tests.sort(key=lambda folder: not _subfolders(folder))  # ImageNet's test/ has no labels.
    # "train" is a class in CIFAR-100 and DomainNet, so that folder alone does not mean a split.
    train = folders.get("train") or folders.get("training")
    if train and (tests or (len(folders) == 1 and _subfolders(train))):
        return train, tests[0] if tests else None
    return root, None


def list_classes(root: Path, only: Collection[str] = ()) -> Listing:
    """Lists the class folders in `root`. If `only` names some, the others are left empty."""
    classes: Classes = {}
    skipped = 0
    for folder in _subfolders(root):
        files = classes.setdefault(name := class_name(folder.name), {})
        if not only or name in only:
            found, broken = scans.scan(folder)
            if not found:
                raise UserError(f"{folder} holds no images. {_LAYOUT}")
            files |= found
            skipped += broken
    if not classes:
        raise UserError(f"{root} holds no class folders. {_LAYOUT}")
    if stray := [
        path for path in scans.children(root) if scans.is_named_as_image(path) and not path.is_dir()
    ]:
        log.warning("Skipped %d image(s) in no class folder, such as %s.", len(stray), stray[0])
    return Listing(dict(sorted(classes.items())), skipped + len(stray))


def load(root: Path, decoding: images.Decoding, only: Collection[str] = ()) -> Dataset:
    """Reads the images under `root`, making a test split if there is none."""
    train_folder, test_folder = splits(root)
    train = _counted(list_classes(train_folder, only))
    names = tuple(train)
    if not test_folder:
        return with_seeded_test_split(as_examples(train, names, decoding), names)
    test = _counted(list_classes(test_folder, only))
    if unknown := sorted(set(test) - set(train)):
        raise UserError(
            f"{test_folder} has classes that {train_folder} lacks: {', '.join(unknown)}. "
            "Give each a folder of the same name in both."
        )
    return Dataset(names, *(as_examples(split, names, decoding) for split in (train, test)))


def load_domains(root: Path, decoding: images.Decoding) -> Dataset:
    """Reads `root`/<domain>/<class>/<image>, as DomainNet is laid out, pooling the domains."""
    classes: Classes = {}
    for domain in _subfolders(root):
        for name, files in _counted(list_classes(domain)).items():
            classes.setdefault(name, {}).update(files)
    if not classes:
        raise UserError(
            f"{root} holds no domain folders. Expected FOLDER/<domain>/<class>/<image>."
        )
    names = sorted(classes)
    return with_seeded_test_split(as_examples(classes, names, decoding), names)


def as_examples(
    files: Mapping[str, Mapping[Path, bytes | None]],
    class_names: Sequence[str | None],
    decoding: images.Decoding,
) -> Examples:
    """Makes examples of each class's files, which are decoded when they are read."""
    by_label = [files.get(name or "", {}) for name in class_names]
    found = [pair for own in by_label for pair in own.items()]
    return Examples(
        lambda i: images.decode(found[i][0], decoding, str(found[i][0])),
        np.repeat(np.arange(len(class_names), dtype=np.int32), [len(own) for own in by_label]),
        lambda i: found[i][1] or digest(found[i][0].read_bytes()),
    )


def _subfolders(root: Path) -> list[Path]:
    return [path for path in scans.children(root) if path.is_dir()]


def _counted(listing: Listing) -> Classes:
    if listing.skipped:
        log.warning("%d file(s) were skipped.", listing.skipped)
    return listing.classes
