"""Turns a CSV, TSV, JSON Lines, xlsx or text file into rows of text."""

import collections
import csv
import dataclasses
import io
import itertools
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from clvit.errors import UserError

MAX_ROWS = 2_000_000
MAX_BYTES = 500 * 10**6

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx")
# These are tables at times, but more often notes.
LOOSE_SUFFIXES = (".txt", ".json")

# Those that Excel writes. The first that fits is taken, since on a few short names a guess by
# language is often wrong, even about UTF-8.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_DELIMITERS = "\t;,|"  # A tie goes to the one that is rarer inside a cell.


class NoLabels(UserError):
    """A file that is no table of images and labels. A folder may well hold such files."""


@dataclasses.dataclass(frozen=True)
class Sheet:
    """A table's cells, stripped, by the number that an editor shows for their row.

    Attributes:
        title: A worksheet's name, or empty.
        rows: Those that are not blank.
        warnings: What the user should check, if the table comes to be used.
    """

    title: str
    rows: dict[int, list[str]]
    warnings: tuple[str, ...] = ()


def is_named_as_table(path: Path) -> bool:
    """Whether `path` has an ending that `read` takes."""
    return path.suffix.lower() in SUFFIXES + LOOSE_SUFFIXES


def read(path: Path) -> list[Sheet]:
    """Returns a workbook's sheets, or any other table as one."""
    content, suffix = read_bytes(path), path.suffix.lower()
    if suffix == ".xlsx":
        return _worksheets(path, content)
    text, warnings = decode(path, content)
    rows = _records(path, text) if "json" in suffix else _delimited(path, text)
    return [Sheet("", _kept(path, rows), warnings)]


def read_bytes(path: Path) -> bytes:
    """Returns a table's or a list's content, within the limit."""
    try:
        with path.open("rb") as file:
            _refuse_size(path, file.seek(0, io.SEEK_END))
            file.seek(0)
            return file.read()
    except OSError as error:
        raise NoLabels(f"Cannot read {path}: {error.strerror or error}.") from error


def decode(path: Path, content: bytes) -> tuple[str, tuple[str, ...]]:
    """Returns the text, and a warning unless the encoding is certain."""
    _refuse_size(path, len(content))
    _refuse_rows(path, content.count(b"\n") - 1)
    fitting = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=9)
    match = min(fitting, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None:
        raise NoLabels(f"{path} is not text in a known encoding. Save it as UTF-8.")
    if match.encoding != "cp1252" or content.isascii():
        return str(match), ()
    return str(match), (
        f"{path} is not in Unicode, and was read as Western European text. "
        "If names look wrong, save it as UTF-8.",
    )


def whole_number(cell: str) -> str:
    """Returns the digits of a whole number that pandas or NumPy wrote as a float, or else ""."""
    if re.fullmatch(r"-?[0-9]+", cell):
        return cell  # Its leading zeros may be meant.
    is_float = re.fullmatch(r"-?\d+(\.\d+)?([eE][+-]\d\d?)?", cell)
    return str(int(float(cell))) if is_float and float(cell).is_integer() else ""


def _delimited(path: Path, text: str) -> Iterator[tuple[int, list[str]]]:
    lines = [line.rstrip(" \r\n") + "\n" for line in io.StringIO(text, newline=None)]

    def agreeing_lines(delimiter: str) -> int:
        counts = (re.sub(r'".*?"', "", line).count(delimiter) for line in lines[:100])
        return max(collections.Counter(filter(None, counts)).values(), default=0)

    delimiter = max(_DELIMITERS, key=agreeing_lines)
    spaced = [re.fullmatch(r"(.+?\.[A-Za-z]\w{1,4}|\S+) +(.+)\n", line) for line in lines[:100]]
    if path.suffix.lower() == ".txt" and 2 * agreeing_lines(delimiter) < sum(map(bool, spaced)):
        # "PATH LABEL", where either may hold spaces.
        for number, line in enumerate(lines, start=1):
            yield number, re.split(r"(?<=\.[A-Za-z]{3}) +|(?<=\.[A-Za-z]{4}) +", line, maxsplit=1)
        return
    # Without `strict`, a quote that is never closed swallows all later rows.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = 1
    try:
        for row in reader:
            yield start, row
            start = reader.line_num + 1
    except csv.Error as error:
        raise NoLabels(f"{path}, row {start}: {error}. Check the quotes there.") from error


def _records(path: Path, text: str) -> Iterator[tuple[int, list[Any]]]:
    """Yields the keys as a header, and then each object's values."""
    is_array = text.lstrip().startswith("[")
    records: dict[int, Any] = {}
    for number, line in enumerate([text] if is_array else io.StringIO(text, newline=None), start=1):
        try:
            records |= {number: json.loads(line)} if line.strip() else {}
        except (ValueError, RecursionError) as error:
            place = number + getattr(error, "lineno", 1) - 1 if is_array else number
            raise NoLabels(
                f"{path}, row {place}, is not JSON. Expected one object on each line."
            ) from error
    records = dict(enumerate(records[1], start=1)) if is_array else records
    if odd := [number for number, record in records.items() if not isinstance(record, dict)]:
        raise NoLabels(f'{path}, row {odd[0]}, is not like {{"file_name": ..., "label": ...}}.')
    keys = [*dict.fromkeys(itertools.chain.from_iterable(records.values()))]
    if len(keys) > 1000:
        raise NoLabels(f"{path} has {len(keys):,} keys. Expected one object for each image.")
    yield 0, keys
    yield from ((number, [*map(record.get, keys)]) for number, record in records.items())


def _worksheets(path: Path, content: bytes) -> list[Sheet]:
    import openpyxl  # It is slow to import.

    try:
        entries = zipfile.ZipFile(io.BytesIO(content)).infolist()
        _refuse_size(path, sum(entry.file_size for entry in entries))
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        sheets = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs record too small a size, which hides rows.
            sheets.append(Sheet(sheet.title, _kept(path, enumerate(sheet.values, start=1))))
    except UserError:
        raise
    except Exception as error:  # The zip and the XML inside it each fail in their own ways.
        raise NoLabels(f"{path} is damaged, or no xlsx workbook. Save it as CSV.") from error
    return sheets


def _kept(path: Path, rows: Iterable[tuple[int, Iterable[Any]]]) -> dict[int, list[str]]:
    kept = {}
    for number, row in rows:
        _refuse_rows(path, number - 1)
        if any(cells := [*map(_text, row)]):
            kept[number] = cells
    return kept


def _text(value: Any) -> str:
    if isinstance(value, list) and len(value) <= 1:
        value = next(iter(value), None)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value).strip().strip("\0")


def _refuse_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise NoLabels(f"{path} is above the limit of {MAX_BYTES / 1e6:g} MB. Split it up.")


def _refuse_rows(path: Path, count: int) -> None:
    if count > MAX_ROWS:
        raise NoLabels(f"{path} is above the limit of {MAX_ROWS:,} rows. Split it up.")
