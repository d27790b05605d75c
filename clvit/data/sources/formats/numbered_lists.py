"""Reads the lists of CUB-200 and NABirds, which refer to each image by an id from images.txt."""

from pathlib import Path

from clvit.data.sources import names, scans, sheets
from clvit.data.sources.hints import Hints
from clvit.data.sources.lookup import Lookup
from clvit.data.sources.rows import Ambiguous, Labels, Row

_LISTS = ("images.txt", "image_class_labels.txt", "train_test_split.txt", "classes.txt")
_SPLITS = {"1": names.TRAIN, "0": names.TEST, "": ""}


def read(lookup: Lookup, hints: Hints) -> list[Labels]:
    """Returns the labels of each folder that holds such lists."""
    found = []
    for folder in (path.parent for path in lookup.files if path.name == _LISTS[0]):
        paths = [folder / name for name in _LISTS]
        if not (paths[1].is_file() or paths[2].is_file()):
            continue
        images, labels, splits, classes = (_by_id(path, hints) for path in paths)
        if unknown := sorted({*splits.values()} - {*_SPLITS}):
            raise Ambiguous(f"{paths[2]} has {unknown[0]}. Write 1 for train, and 0 for test.")
        rows = []
        for key, cell in images.items():
            matches, label = lookup.like(cell), labels.get(key, "")
            image = scans.reference(matches[0]) if len(matches) == 1 else None
            split = _SPLITS[splits.get(key, "")] if splits else None
            rows.append(Row(image, names.class_name(classes.get(label, label)), split, "", key))
        if not any(row.image for row in rows):
            raise Ambiguous(f"{paths[0]} names no image under {lookup.root}. Unpack them there.")
        reading = f"{paths[0]}, with the lists beside it"
        found.append(Labels(paths[0], reading, rows, others=(*paths[1:],)))
    return found


def _by_id(path: Path, hints: Hints) -> dict[str, str]:
    lines = sheets.read(path, hints.encoding)[0].rows.values() if path.is_file() else ()
    return dict(" ".join(cells).strip().partition(" ")[::2] for cells in lines)
