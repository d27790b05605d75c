"""The list that `predict` and `similar` return, which a notebook shows as a table."""

import dataclasses
from typing import Any, TypeVar

from clvit.classifier import tables
from clvit.classifier.answers import Prediction
from clvit.classifier.tables import Cell, Number, Table
from clvit.data.sources import names

_Result = TypeVar("_Result")


class Results(list[_Result]):
    """A list of results of one kind. It differs from a plain list only in how it is shown."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Results(found) if isinstance(index, slice) else found

    def __repr__(self) -> str:
        return tables.text_of(self._table()) if self._is_table() else super().__repr__()

    def _repr_html_(self) -> str | None:
        return tables.html_of(self._table()) if self._is_table() else None  # None shows the repr.

    def _is_table(self) -> bool:
        """Whether it has results, all of one kind. A user may have added other things."""
        return len({*map(type, self)}) == 1 and dataclasses.is_dataclass(self[0])

    def _table(self) -> Table:
        caption = f"{len(self):,} {type(self[0]).__name__.lower()}(s)."
        if failed := sum(isinstance(one, Prediction) and bool(one.error) for one in self):
            caption += f" {failed:,} image(s) could not be read."
        rows = [
            {"": Number(place, style="d")} | {name: _cell(v) for name, v in _fields(one).items()}
            for place, one in enumerate(self[: tables.MOST_ROWS])
        ]
        return tables.shortened(Table("", caption, rows), len(self))


def _fields(result: Any) -> dict[str, Any]:
    """Returns what a result's row shows, by the names of its attributes."""
    if not isinstance(result, Prediction):
        return vars(result)
    top = [f"{name} {probability:.3f}" for name, probability in result.top.items()]
    changed = {
        "label": result.label or ("(unreadable)" if result.error else "(unknown)"),
        "probability": None if result.error else result.probability,
        "top": top if top[1:] else None,
    }
    return {"path": result.path} | vars(result) | changed


def _cell(value: Any) -> Cell:
    match value:
        case None:
            return None
        case float():
            return Number(value, style=".3f")
        case list():
            return names.listed(value)
    return str(value)
