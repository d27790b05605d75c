"""Rewrites Label Studio's CSV, JSON-MIN and JSON exports as plain tables."""

import json
import re
from typing import Any
from urllib.parse import unquote

from clvit.data.sources.hints import Hints
from clvit.data.sources.lookup import Lookup
from clvit.data.sources.sheets import Sheet

_BOOKKEEPING = "annotation_id|annotator|agreement|(cre|upd)ated_at|id|lead_time"


def as_table(sheet: Sheet, lookup: Lookup, hints: Hints) -> Sheet | None:
    """Returns the sheet with plain file names and without bookkeeping, if it is such an export."""
    first, header = next(iter(sheet.rows.items()), (0, []))
    if not {"annotator", "annotations"} & {*header}:
        return None
    tasks = {k: dict(zip(header, row, strict=False)) for k, row in sheet.rows.items() if k != first}
    if {"data", "annotations"} <= {*header} and all(t["data"][:1] == "{" for t in tasks.values()):
        tasks = {number: _flattened(task) for number, task in tasks.items()}
        header = [*dict.fromkeys(key for task in tasks.values() for key in task)]
    elif not {"annotation_id", "annotator"} <= {*header}:
        return None
    given = hints.path_column, hints.label_column, hints.group_column
    hidden = {key for key in header if re.fullmatch(_BOOKKEEPING, key) and key not in given}
    rows = {
        number: ["" if key in hidden else _file(task.get(key, ""), lookup) for key in header]
        for number, task in tasks.items()
    }
    return Sheet(sheet.title, {first: header} | {k: row for k, row in rows.items() if any(row)})


def _flattened(task: dict[str, str]) -> dict[str, str]:
    """Returns a task's data, and under each question's name the choices that were made."""
    annotations: Any = json.loads(task["annotations"] or "[]")
    choices: dict[str, set[str]] = {}
    for annotation in annotations if isinstance(annotations, list) else [annotations]:
        for result in () if annotation.get("was_cancelled") else annotation.get("result", ()):
            own = choices.setdefault(result.get("from_name", "label"), set())
            own.update(result.get("value", {}).get("choices", ()))
    answers = {k: json.dumps(sorted(x)) if len(x) > 1 else "".join(x) for k, x in choices.items()}
    return {key: str(value) for key, value in json.loads(task["data"]).items()} | answers


def _file(cell: str, lookup: Lookup) -> str:
    """Turns an address into a file's name. An upload gets eight hexadecimal digits before it."""
    if not re.match(r"/data/|\w+://", cell):
        return cell
    path = unquote(cell.rpartition("?d=")[2].partition("?")[0])
    name = path.rpartition("/")[2]
    original = re.sub(r"^[0-9a-f]{8}-", "", name)
    return next((one for one in (path, name) if lookup.like(one)), original)
