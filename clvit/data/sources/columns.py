"""Works out a table's header, and which columns hold the images, the labels and the splits."""

import collections
import dataclasses
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from clvit.data.sources import names, scans
from clvit.data.sources.hints import Hints
from clvit.data.sources.lookup import Lookup
from clvit.data.sources.sheets import NoLabels, Sheet
from clvit.errors import UserError, did_you_mean

# Headings, without case, spaces or punctuation. An earlier pattern wins.
_PATH_HEADINGS = (
    "(image|img|file|photo|picture)(file)?(name|path|id)?s?|fname|(rel|relative|full)?path",
    "id|idcode|name",
)
_LABEL_HEADINGS = (
    "(label|class)(name|id|index|idx)?s?|classes",
    "(category|target|species|breed|diagnosis|tag|type)(name|id)?s?|categories|dx|y|(ground)?truth",
    ".+(label|class|category|species|kind)(name)?",
)
_SPLIT_HEADING = "split|set|subset|dataset|partition|usage|phase"
_INDEX_HEADING = r"|unnamed\d+|index|id|no|row"  # Row numbers, such as pandas adds.
_MOST_ABOVE_HEADER = 20
_SAMPLE = 200


class Ambiguous(UserError):
    """A table of images that can be read in several ways."""


@dataclasses.dataclass(frozen=True)
class Table:
    """A sheet's `header`, which may be empty, and the `rows` below it by their numbers."""

    path: Path
    header: list[str]
    rows: dict[int, list[str]]

    @property
    def width(self) -> int:
        return len(self.header) or max(map(len, self.rows.values()))

    def column(self, place: int) -> list[str]:
        """Returns each row's cell, or "" where a row is too short."""
        return [row[place] if place < len(row) else "" for row in self.rows.values()]

    def title(self, place: int) -> str:
        """Returns the column's heading, or else its number from 1."""
        return (self.header[place] if self.header else "") or str(place + 1)

    def headed(self, patterns: Sequence[str], among: Collection[int]) -> list[int]:
        """Returns the columns `among` those given that the first fitting pattern names."""
        keys = {place: _key(self.header[place]) for place in among if self.header}
        found = ([k for k, key in keys.items() if re.fullmatch(one, key)] for one in patterns)
        return next(filter(None, found), [])

    def place(self, given: str) -> int:
        """Returns the column that the user has named."""
        titles = [*map(self.title, range(self.width))]
        for spell in (str, _key):
            if spell(given) in (spelled := [*map(spell, titles)]):
                return spelled.index(spell(given))
        if given.isdecimal() and 1 <= int(given) <= self.width:
            return int(given) - 1
        raise NoLabels(
            f"{self.path} has no column {given}.{did_you_mean(given, titles)} "
            f"Its columns are {names.listed(titles, 12)}."
        )


def table_of(path: Path, sheet: Sheet, lookup: Lookup, hints: Hints) -> Table:
    """Cuts off the header, and any title above it."""
    top = dict([*sheet.rows.items()][:_MOST_ABOVE_HEADER])
    patterns = "|".join((*_PATH_HEADINGS, *_LABEL_HEADINGS))
    given = {_key(name) for name in (hints.path_column, hints.label_column) if not name.isdecimal()}

    def known_headings(number: int) -> int:
        keys = filter(None, map(_key, top[number]))
        return sum(key in given or bool(re.fullmatch(patterns, key)) for key in keys)

    def could_be_header(number: int) -> bool:
        return not any(scans.is_named_as_image(Path(cell)) for cell in top[number])

    header = next((k for k in top if known_headings(k) > 1 and could_be_header(k)), None)
    if header is None:  # The widest row above the first image, if that is not the first row.
        above = []
        for number, row in top.items():
            if not could_be_header(number) or any(map(lookup.like, filter(None, row))):
                break
            above.append(number)
        else:
            above = above[:1]
        header = max(above, key=lambda k: (known_headings(k), _filled(top[k]), k), default=None)
    rows = {k: row for k, row in sheet.rows.items() if header is None or k > header}
    if not rows:
        raise NoLabels(f"{path} has no rows of images. Expected an image and its label in each.")
    table = Table(path, [] if header is None else top[header], rows)
    if table.header and _filled(table.header) < 2 and min(map(_filled, rows.values())) > 1:
        is_heading = len(table.header) > 1 and table.header[1]  # As above pandas's row numbers.
        table = table if is_heading else Table(path, [], rows)  # It was a title.
    _refuse_long_rows(table)
    return table


def path_column(table: Table, lookup: Lookup, hints: Hints) -> int:
    """Returns the column whose cells name images."""
    if hints.path_column:
        return table.place(hints.path_column)
    places = set(range(table.width))
    places -= {table.place(hints.label_column)} if hints.label_column else set()
    places -= set(table.headed(_LABEL_HEADINGS, places))
    samples = {place: _sample(table.column(place)) for place in sorted(places)}

    def most_found(find: Callable[[str], list[Path]]) -> list[int]:
        counts = {k: sum(bool(find(cell)) for cell in cells) for k, cells in samples.items()}
        return [k for k, count in counts.items() if 2 * count > max(counts.values())]

    named = table.headed(_PATH_HEADINGS, places)
    found = most_found(lookup.at) or most_found(lookup.like) or named[:1]
    # Row numbers would pass for the ids of 0.jpg, 1.jpg, ..., so a surer column goes first.
    with_ending = [k for k in found if any(scans.is_named_as_image(Path(c)) for c in samples[k])]
    found = with_ending or found
    found = table.headed(_PATH_HEADINGS, found) or found
    if not found:
        raise NoLabels(
            f"No column of {table.path} names images under {lookup.root}. "
            "Give their folder with --images, and the column with --path-column."
        )
    first = table.column(found[0])[:_SAMPLE]
    for other in found[1:]:  # A name beside its own path is no conflict.
        if [*map(lookup.like, first)] != [*map(lookup.like, table.column(other)[:_SAMPLE])]:
            raise _choose("name images", "--path-column", table, found)
    return found[0]


def split_column(table: Table) -> int | None:
    """Returns the column that puts rows into train, test or validation, if there is one."""
    for place in table.headed([_SPLIT_HEADING], range(table.width)):
        if names.TRAIN in map(names.split_of, set(table.column(place))):
            return place
    return None


def labels(table: Table, taken: Collection[int | None], hints: Hints) -> tuple[list[str], str]:
    """Returns each row's label, and in words where it stands. The `taken` columns hold none."""
    if hints.label_column:
        found = [table.place(hints.label_column)]
        if found[0] in taken:
            raise Ambiguous(f"{table.path}: {hints.label_column} cannot be the labels' column too.")
        return table.column(found[0]), f"the column {table.title(found[0])}"
    rest = [k for k in range(table.width) if k not in taken]
    found = table.headed(_LABEL_HEADINGS, rest)
    if found:  # If these are empty, as in a table of test images, no other column stands in.
        found = [k for k in found if any(table.column(k))]
    else:
        rest = [k for k in rest if any(table.column(k))]
        numbering = table.headed([_INDEX_HEADING], rest)
        found = [k for k in rest if k not in numbering or len(rest) == 1]
        if table.header and (marked := _one_hot(table, found)):
            return marked, "a column for each class"
        # Remarks fill only a few rows.
        found = [k for k in found if 2 * _filled(table.column(k)) > len(table.rows)] or found
        if not table.header:  # As in Tiny-ImageNet's, where a box follows the label.
            found = [k for k in found if not _is_numeric(table.column(k))] or found
    if not found:
        raise NoLabels(f"{table.path} has no labels. Add a column of them, headed label.")
    values = [table.column(place) for place in found]
    if len(set(zip(*values, strict=True))) != min(len(set(own)) for own in values):
        raise _choose("could be the labels", "--label-column", table, found)
    # They all say the same, as a class's number and its name do.
    place = min(found, key=lambda k: _is_numeric(table.column(k)))
    _refuse_what_are_no_classes(table, place)
    return table.column(place), f"the column {table.title(place)}"


def _one_hot(table: Table, places: Sequence[int]) -> list[str] | None:
    """Reads columns that are headed by the classes, and hold a 1 for each image's own."""
    rows = [*zip(*map(table.column, places), strict=True)]
    if len(places) < 2 or not all(re.fullmatch(r"[01](\.0+)?", c) for row in rows for c in row):
        return None
    marked = [
        [table.title(k) for k, cell in zip(places, row, strict=True) if float(cell)] for row in rows
    ]
    return [own[0] if own else "" for own in marked] if max(map(len, marked)) == 1 else None


def _refuse_what_are_no_classes(table: Table, place: int) -> None:
    cells = [*filter(None, table.column(place))]
    is_named = table.headed(_LABEL_HEADINGS, [place])
    if not is_named and len(set(cells)) == len(cells) > 3:
        problem = "has another value in each row"
    elif _is_numeric(cells) and not all(float(cell).is_integer() for cell in set(cells)):
        problem = "holds fractions"
    else:
        return
    raise Ambiguous(
        f"{table.path}: the column {table.title(place)} {problem}, so it hardly names classes. "
        f"If it does, say so with --label-column={table.title(place)}."
    )


def _refuse_long_rows(table: Table) -> None:
    """A comma that is not in quotes would cut a label short, or shift it."""
    lengths = collections.Counter(map(_length, table.rows.values()))
    width = len(table.header) or lengths.most_common(1)[0][0]
    for number, row in table.rows.items():
        if _length(row) > width:
            raise NoLabels(
                f"{table.path}, row {number}, has {_length(row)} cells and not {width}. "
                "Put a cell that holds the separator in quotes."
            )


def _choose(what: str, flag: str, table: Table, places: Sequence[int]) -> Ambiguous:
    titles = [*map(table.title, places)]
    return Ambiguous(
        f"Several columns of {table.path} {what}: {names.listed(titles, 12)}. "
        f"Choose one, as in {flag}={titles[0]}."
    )


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading).casefold())


def _sample(cells: list[str]) -> set[str]:
    return set(cells[:: max(1, len(cells) // _SAMPLE)]) - {""}


def _is_numeric(cells: Sequence[str]) -> bool:
    return all(re.fullmatch(r"(-?\d+(\.\d*)?([eE][+-]\d+)?)?", cell) for cell in set(cells))


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _length(row: Sequence[str]) -> int:
    return max(place + 1 for place, cell in enumerate(row) if cell)
