"""Works out a table's header, and which columns hold the images, the labels and the splits."""

import collections
import dataclasses
import re
import shlex
import unicodedata
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from clvit.data.sources import names, scans
from clvit.data.sources.hints import Hints
from clvit.data.sources.lookup import Lookup
from clvit.data.sources.rows import ONE_LABEL, Ambiguous, NoLabels
from clvit.data.sources.sheets import Sheet
from clvit.errors import did_you_mean

# Headings, without case, spaces or punctuation. An earlier pattern wins.
_PATH_HEADINGS = (
    "(image|img|file|photo|picture)(file)?(name|path|id)?s?|fname|(rel|relative|full)?path",
    "id|idcode|name",
)
_LABEL_HEADINGS = (
    "(label|class)(name|id|index|idx)?s?|classes",
    "(category|target|species|breed|diagnosis|tag|type)(name|id)?s?|categories|dx|(ground)?truth",
    "y",
    ".+(label|class|category|species|kind)(name)?",
)
_SPLIT_HEADINGS = (
    "(data|train|traintest)?split|partition|is(train|test|val|valid)(ing|ation)?(img|image|set)?",
    "set|subset|dataset|usage|phase",  # These may also mean something else.
)
_MARKS = {"": False, "0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_INDEX_HEADING = r"|unnamed\d+|index|id|no|row"  # Row numbers, such as pandas adds.
_CAPTION_HEADING = "captions?|text|description|prompt"
_MOST_ABOVE_HEADER = 20
_SAMPLE = 200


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
            # After file_name, a heading may be a class's number that is also an image's.
            is_headed = re.fullmatch("(image|file)(name|path|id)", _key(row[0]))
            names_image = not is_headed and any(map(lookup.like, filter(None, row)))
            if names_image or not could_be_header(number):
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


def split_column(table: Table, taken: Collection[int]) -> int | None:
    """Returns the column that puts rows into train, test or validation, if there is one."""
    rest = [k for k in range(table.width) if k not in taken]
    for place in (k for k in rest if k not in table.headed(_LABEL_HEADINGS[:2], rest)):
        cells = {*table.column(place)} - {""}
        if len(cells) > _SAMPLE or not cells:
            continue
        unknown = sorted(cell for cell in cells if not names.split_of(cell))
        is_headed = table.headed(_SPLIT_HEADINGS[: 1 + (len(unknown) < len(cells))], [place])
        kinds = {names.split_of(cell) for cell in cells if not names.subject(cell)} - {None}
        if unknown and (is_headed or (len(rest) > 1 and len(kinds) > 1)):
            raise Ambiguous(
                f"{table.path}: the column {table.title(place)} has {names.few(unknown)}, which "
                "is no split that clvit knows. Write train, val or test there. If the column "
                "holds no splits, give it another heading."
            )
        if is_headed or (len(rest) > 1 and not unknown and not any(map(names.subject, cells))):
            return place
    return None


def labels(table: Table, taken: Collection[int | None], hints: Hints) -> list[int]:
    """Returns the column of the labels, or one column for each class, or none."""
    if hints.label_column:
        return [table.place(hints.label_column)]
    rest = [k for k in range(table.width) if k not in taken]
    named, rest = table.headed(_LABEL_HEADINGS, rest), [k for k in rest if any(table.column(k))]
    numbering = table.headed([_INDEX_HEADING], rest)
    captions = [k for k in table.headed([_CAPTION_HEADING], rest) if _is_varied(table.column(k))]
    rest = [k for k in rest if k not in captions and (k not in numbering or len(rest) == 1)]
    if one_hot := _one_hot_columns(table, rest, named):
        return one_hot
    # If the named columns are empty, as in a table of test images, no other stands in for them.
    found = [k for k in named if any(table.column(k))]
    if not named:  # Remarks fill only a few rows.
        found = [k for k in rest if 2 * _filled(table.column(k)) > len(table.rows)] or rest
    if not table.header:  # As in Tiny-ImageNet's, where a box follows the label.
        found = [k for k in found if not _is_numeric(table.column(k))] or found
    if not found:
        return []
    values = [table.column(place) for place in found]
    sizes, combinations = [len({*own}) for own in values], len({*zip(*values, strict=True)})
    # The columns may all say the same, as a class's number and its name do. In a benchmark's list,
    # coarser groups may follow the class, as the species follows the breed.
    if combinations != (min(sizes) if table.header else sizes[0]):
        raise _choose("could be the labels", "--label-column", table, found)
    found = [k for k, size in zip(found, sizes, strict=True) if size == combinations]
    place = min(found, key=lambda k: _is_numeric(table.column(k)))
    _refuse_what_are_no_classes(table, place)
    return [place]


def marked(table: Table, places: Sequence[int]) -> list[list[str]]:
    """Returns, for each row, the headings of the columns in which it has a 1."""
    return [
        [table.title(k) for k, cell in zip(places, row, strict=True) if _MARKS[cell.lower()]]
        for row in zip(*map(table.column, places), strict=True)
    ]


def refuse_tag_lists(table: Table, place: int, is_given: bool) -> None:
    """Raises if the cells are lists of tags, each combination of which would become a class."""
    cells, title = sorted({*table.column(place)} - {""}), table.title(place)
    tags = {cell: frozenset(re.split(r"[\s,;|]+", cell)) for cell in cells}
    sets, counts = {*tags.values()}, collections.Counter(t for own in tags.values() for t in own)
    longer = [cell for cell, own in tags.items() if any(own - {tag} in sets for tag in own)]
    sharing = [c for c, own in tags.items() if len(own) > 1 and any(counts[t] > 1 for t in own)]
    lists = [cell for cell in cells if re.search(r"""^\[(["']|\d+[, ])|^\{|[\0-\x1f]""", cell)]
    lists += [cell for cell in sharing if re.search("[;|]", cell) or _key(title) == "tags"]
    if not lists and not is_given:  # Spaces and commas also occur within one name.
        lists = [cell for cell in longer if all(frozenset([tag]) in sets for tag in tags[cell])]
        lists += longer if len(longer) >= max(2, len(cells) / 3) else []
        advice = (
            f" If each cell is one class's name, say so with --label-column={shlex.quote(title)}."
        )
    else:
        advice = ""
    if lists:
        number = [*table.rows][table.column(place).index(lists[0])]
        raise Ambiguous(
            f"{table.path}, row {number}, has several labels for one image: {lists[0][:60]!r}. "
            f"{ONE_LABEL}{advice}"
        )


def _one_hot_columns(table: Table, places: Sequence[int], named: Sequence[int]) -> list[int]:
    """Returns the columns of 0 and 1 that the classes head. A class may be called Y or Species."""
    binary = [k for k in places if {*map(str.lower, table.column(k))} <= _MARKS.keys()]
    is_labelled = table.headed(_LABEL_HEADINGS[:1], named) or not {*named} <= {*binary}
    if len(binary) < 2 or not table.header or is_labelled or not (named or binary == places):
        return []
    is_one_hot = sum(len(own) == 1 for own in marked(table, binary)) >= 0.8 * len(table.rows)
    is_unnamed = binary == places and not table.headed(_LABEL_HEADINGS[:2], named)
    return binary if is_one_hot or is_unnamed else []


def _refuse_what_are_no_classes(table: Table, place: int) -> None:
    cells = [*filter(None, table.column(place))]
    is_named = table.headed(_LABEL_HEADINGS, [place])
    if not is_named and _is_varied(cells):
        problem = "has another value in almost every row"
    elif _is_numeric(cells) and not all(float(cell).is_integer() for cell in set(cells)):
        problem = "holds fractions"
    else:
        return
    raise Ambiguous(
        f"{table.path}: the column {table.title(place)} {problem}, so it hardly names classes. "
        f"If it does, say so with --label-column={shlex.quote(table.title(place))}."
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
        f"Choose one, as in {flag}={shlex.quote(titles[0])}."
    )


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading).casefold())


def _sample(cells: list[str]) -> set[str]:
    return set(cells[:: max(1, len(cells) // _SAMPLE)]) - {""}


def _is_varied(cells: Sequence[str]) -> bool:
    return len(set(cells)) > max(3, 0.95 * len(cells))  # Captions and boxes may recur by chance.


def _is_numeric(cells: Sequence[str]) -> bool:
    return all(re.fullmatch(r"(-?\d+(\.\d*)?([eE][+-]\d+)?)?", cell) for cell in set(cells))


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _length(row: Sequence[str]) -> int:
    return max(place + 1 for place, cell in enumerate(row) if cell)
