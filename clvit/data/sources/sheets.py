"""Parses a table or a list into rows of text: CSV, TSV, JSON, JSON Lines, xlsx or plain text."""

import collections
import csv
import dataclasses
import gzip
import io
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from clvit.data.labelled import ImageRef
from clvit.data.sources import text
from clvit.data.sources.rows import NoLabels
from clvit.errors import UserError

MAX_ROWS = 2_000_000
MAX_COLUMNS = 4_000
MAX_BYTES = 500 * 10**6

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx", ".parquet")
LOOSE_SUFFIXES = (".txt", ".json", ".lst", ".list")  # These are more often notes than tables.

_DELIMITERS = "\t;,|"  # A tie goes to the one that is rarer inside a cell.
# A list's line is a path, which may hold spaces, or an id. A label may follow.
_LINE = re.compile(r'"?(.+?\.[A-Za-z]\w{2,3}|[^\s,;"]+)"?(?:[\s,;]+"?(.*?)"?)?')


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The rows that are not blank, by their numbers in an editor, and any images within them."""

    title: str
    rows: dict[int, list[str]]
    embedded: Mapping[str, ImageRef] = dataclasses.field(default_factory=dict)


def read(path: Path, encoding: str, as_list: bool = False) -> list[Sheet]:
    """Returns a workbook's sheets, or any other table as one. It may be gzipped."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        with path.open("rb") as file:
            _check(path, size=file.seek(0, io.SEEK_END))
            file.seek(0)
            content = (gzip.GzipFile(fileobj=file) if path.suffix == ".gz" else file).read(
                MAX_BYTES + 1
            )
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise NoLabels(f"Cannot read {path}: {reason}.") from error
    if suffix == ".xlsx":
        return _worksheets(path, content)
    # The rows are counted before they are parsed, which takes far more time and memory.
    is_array = "json" in suffix and content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
    ends = len(re.findall(rb"[]}]\s*,\s*[\[{]", content)) + 1 if is_array else 0
    breaks = max(map(content.rstrip(b"\r\n\0").count, (b"\n", b"\r")))
    _check(path, len(content), ends or breaks + ("json" in suffix))  # JSON Lines has no header.
    if (decoded := text.decode(content, encoding)) is None:
        raise NoLabels(f"{path} is not {encoding or 'Unicode'} text. {text.ADVICE}")
    if "json" in suffix:
        return [Sheet("", kept(path, _records(path, decoded)))]
    return [Sheet("", kept(path, _lines(path, decoded, suffix not in SUFFIXES, as_list)))]


def kept(path: Path, rows: Iterable[tuple[int, Iterable[Any]]]) -> dict[int, list[str]]:
    """Returns the numbered rows that are not blank, with their cells as stripped text."""
    found = {}
    for number, row in rows:
        _check(path, rows=number - 1)
        if any(cells := [*map(_text, row)]):
            found[number] = cells
    return found


def _lines(
    path: Path, content: str, may_be_list: bool, as_list: bool
) -> Iterator[tuple[int, list[str]]]:
    lines = [line.rstrip(" \r\n") + "\n" for line in io.StringIO(content, newline=None)]
    if may_be_list:  # Lists have comments.
        lines = [line if line[0] != "#" or re.match(r"#\S+\.\w", line) else "\n" for line in lines]
    top = [*itertools.islice(filter(str.strip, lines), 100)]

    def agreeing_lines(delimiter: str) -> int:
        counts = (re.sub(r'".*?"', "", line).count(delimiter) for line in top)
        return max(collections.Counter(filter(None, counts)).values(), default=0)

    delimiter = max(_DELIMITERS, key=agreeing_lines)
    if as_list or (may_be_list and 2 * agreeing_lines(delimiter) < len(top)):
        for number, line in enumerate(map(str.strip, lines), start=1):
            image, rest = match.groups("") if (match := _LINE.fullmatch(line)) else (line, "")
            yield number, [image, *(rest.split() if re.fullmatch(r"[-\d.\s]*", rest) else [rest])]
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


def _records(path: Path, content: str) -> Iterator[tuple[int, list[Any]]]:
    """Yields the keys as a header, and then each object's values."""
    is_array, records = content.lstrip().startswith("["), dict[int, Any]()
    expected = 'Expected an object like {"file_name": ..., "label": ...} for each image.'
    for number, line in enumerate([content] if is_array else io.StringIO(content, None), start=1):
        try:
            records |= {number: json.loads(line)} if line.strip() else {}
        except (ValueError, RecursionError) as error:
            place = number + getattr(error, "lineno", 1) - 1 if is_array else number
            raise NoLabels(f"{path}, row {place}, is not JSON. {expected}") from error
    records = dict(enumerate(records[1], start=1)) if is_array else records
    if odd := [number for number, record in records.items() if not isinstance(record, dict)]:
        raise NoLabels(f"{path}, row {odd[0]}, is no object. {expected}")
    keys = [*dict.fromkeys(itertools.chain.from_iterable(records.values()))]
    _check(path, columns=len(keys))
    yield 0, keys
    yield from ((number, [*map(record.get, keys)]) for number, record in records.items())


def _worksheets(path: Path, content: bytes) -> list[Sheet]:
    import openpyxl  # It is slow to import.

    def trimmed(row: tuple[Any, ...]) -> tuple[Any, ...]:
        """Cuts off the empty cells that a formatted row has up to the sheet's edge."""
        _check(path, columns=len(row) if any(row[MAX_COLUMNS:]) else 0)
        filled = len(row) - row.count(None)
        places = (place for place, cell in enumerate(row, start=1) if cell is not None)
        return row[: max(itertools.islice(places, filled), default=0)]

    try:
        _check(path, sum(one.file_size for one in zipfile.ZipFile(io.BytesIO(content)).infolist()))
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        sheets = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs record too small a size, which hides rows.
            rows = (trimmed(tuple(row)) for row in sheet.values)
            sheets.append(Sheet(sheet.title, kept(path, enumerate(rows, start=1))))
    except UserError:
        raise
    except Exception as error:  # The zip and the XML inside it each fail in their own ways.
        raise NoLabels(f"{path} is damaged, or no xlsx workbook. Save it as CSV.") from error
    return sheets


def _text(value: Any) -> str:
    if isinstance(value, list) and len(value) <= 1:
        value = next(iter(value), None)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value).strip().strip("\0")


def _check(path: Path, size: int = 0, rows: int = 0, columns: int = 0) -> None:
    if size > MAX_BYTES or rows > MAX_ROWS or columns > MAX_COLUMNS:
        shape = f"{MAX_ROWS:,} rows" if rows else f"{MAX_COLUMNS:,} columns"
        limit = f"{MAX_BYTES / 1e6:g} MB" if size > MAX_BYTES else shape
        raise NoLabels(f"{path} is above the limit of {limit}. Make it smaller.")
