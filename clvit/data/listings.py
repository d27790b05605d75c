"""Reads a data set whose split is given by two lists of files, as ARCL's authors publish them.

A line is a path under the root, whose folder names the class, and may end in a numeric label.
"""

import gzip
import re
from pathlib import Path

from clvit.data import folders, images
from clvit.data.examples import Dataset
from clvit.errors import UserError


def load(root: Path, train_list: Path, test_list: Path, decoding: images.Decoding) -> Dataset:
    """Returns the listed images. Classes stand in the order of their labels, or else by name."""
    (train, labels), (test, _) = (_read(root, path) for path in (train_list, test_list))
    if unknown := sorted(set(test) - set(train)):
        raise UserError(
            f"{test_list} has classes that {train_list} lacks: {', '.join(unknown[:5])}."
        )
    if shared := {path for paths in train.values() for path in paths}.intersection(
        path for paths in test.values() for path in paths
    ):
        raise UserError(f"{min(shared)} is in both lists. A test image must not be trained on.")
    names = tuple(sorted(train, key=lambda name: (labels[name], name)))
    return Dataset(names, *(folders.as_examples(files, names, decoding) for files in (train, test)))


def _read(root: Path, listing: Path) -> tuple[dict[str, dict[Path, None]], dict[str, int]]:
    try:
        content = listing.read_bytes()
        text = (gzip.decompress(content) if listing.suffix == ".gz" else content).decode(
            "utf-8-sig"
        )
    except (OSError, EOFError, UnicodeError) as error:
        raise UserError(f"Cannot read the file list {listing}: {error}.") from error
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    files: dict[str, list[Path]] = {}
    labels = {}
    for line in lines:
        labelled = re.fullmatch(r"(.+?)\s+(\d+)", line)
        path = root / (labelled[1] if labelled else line)
        files.setdefault(path.parent.name, []).append(path)
        labels[path.parent.name] = int(labelled[2]) if labelled else 0
    if not files:
        raise UserError(
            f"The file list {listing} is empty. It should have one image's path a line."
        )
    if missing := [path for paths in files.values() for path in paths if not path.is_file()]:
        raise UserError(
            f"{len(missing):,} of the {len(lines):,} files in {listing} are missing, such as "
            f"{missing[0]}.\nSet data.source to the folder that its paths start from."
        )
    return {name: dict.fromkeys(sorted(paths)) for name, paths in files.items()}, labels
