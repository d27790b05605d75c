"""Reads the table that the pages of `audit` and `discover` save.

Its form is known, so nothing is guessed: a class may be called "null", "1.0" or "a; b". Its paths
are absolute, and may lead into archives and buckets.
"""

import re
from pathlib import Path

from clvit.data.sources import archives, names, scans
from clvit.data.sources.hints import Hints
from clvit.data.sources.lookup import Lookup
from clvit.data.sources.rows import Labels, NoLabels, Row
from clvit.data.sources.sheets import Sheet
from clvit.storage import files

HEADER = ["path", "clvit_label", "split"]

_FORMULA_GUARD = re.compile(r"^'(?='*[=+@-])")  # The page adds it for the sake of spreadsheets.
_LOST_IN_A_CELL = re.compile(r"[\r\n\ud800-\udfff]|\s$")


def can_name(path: str) -> bool:
    """Whether a cell with this path would be read back as it is."""
    return not _LOST_IN_A_CELL.search(path)


def read(path: Path, sheet: Sheet, lookup: Lookup, hints: Hints) -> Labels | None:
    """Returns the rows, or None if the sheet is not such a table."""
    header, *body = [*sheet.rows.values()] or [[]]
    is_ours = header == HEADER and body and all(len(row) == len(HEADER) for row in body)
    if not is_ours or hints.group_column:
        return None
    cells = [row[0] for row in body]
    if hints.images:  # The images have moved since the page was made.
        images = [found[0] if len(found) == 1 else None for found in map(lookup.like, cells)]
    else:
        entered = archives.enter_all(map(files.as_path, cells), hints.encoding)
        images = [one if one.is_file() else None for one in entered]
    if not any(images):
        raise NoLabels(
            f"None of the images in {path} was found, such as {cells[0]}. If they have moved, give "
            "their folder or archive with --images."
        )
    rows = [
        Row(
            scans.reference(image) if image else None,
            names.class_name(_FORMULA_GUARD.sub("", label)),
            names.split_of(split) or "",
            place=f"{number} ({cell})",
        )
        for number, image, (cell, label, split) in zip([*sheet.rows][1:], images, body, strict=True)
    ]
    return Labels(path, f"{path}, as it was saved from a review page", rows)
