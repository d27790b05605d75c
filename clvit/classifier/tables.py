"""A table of results, as text for a terminal and as HTML for a notebook."""

import dataclasses
import html
from collections.abc import Callable

MOST_ROWS = 20  # In a preview.
# Jupyter would read a name with two dollar signs as a formula.
_NO_FORMULAS = "tex2jax_ignore mathjax_ignore"


@dataclasses.dataclass(frozen=True)
class Number:
    """A value, its standard deviation if it has one, and the format that shows both."""

    value: float
    deviation: float | None = None
    style: str = ".1f"
    is_best: bool = False  # The best figure of a column is set in bold.

    def __str__(self) -> str:
        spread = "" if self.deviation is None else f" ± {self.deviation:{self.style}}"
        return f"{self.value:{self.style}}{spread}"


Cell = str | Number | None


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows that map a column's heading to a cell. `name` is the stem of its files."""

    name: str
    caption: str
    rows: list[dict[str, Cell]]

    @property
    def columns(self) -> list[str]:
        """The headings under which some row has a cell."""
        headings = dict.fromkeys(heading for row in self.rows for heading in row)
        return [name for name in headings if any(row.get(name) is not None for row in self.rows)]

    @property
    def numeric(self) -> list[bool]:
        """Whether each column holds numbers, which are set to the right."""
        return [any(isinstance(row.get(key), Number) for row in self.rows) for key in self.columns]

    def lines(self, escape: Callable[[str], str] = str, bold: str = "{}") -> list[list[str]]:
        """Returns the headings and then each row, as text. The format `bold` wraps best figures."""

        def text(cell: Cell) -> str:
            plain = escape(" ".join(str(cell or "").split()))
            return bold.format(plain) if isinstance(cell, Number) and cell.is_best else plain

        columns = self.columns
        return [[*map(text, columns)], *([text(row.get(k)) for k in columns] for row in self.rows)]


def as_text(table: Table, has_bold: bool = False) -> str:
    """Returns aligned columns, for a terminal. `has_bold` allows its escape codes."""
    plain, numeric = table.lines(), table.numeric
    widths = [max(map(len, column)) for column in zip(*plain, strict=True)]

    def padded(text: str, shown: str, width: int, is_numeric: bool) -> str:
        gap = " " * (width - len(text))
        return gap + shown if is_numeric else shown + gap

    lines = zip(plain, table.lines(bold="\033[1m{}\033[0m") if has_bold else plain, strict=True)
    return "\n".join("  ".join(map(padded, *line, widths, numeric)).rstrip() for line in lines)


def shortened(table: Table, total: int = 0) -> Table:
    """Keeps the first rows, and says so. `total` is for a table that has only those already."""
    if (total := total or len(table.rows)) <= MOST_ROWS:
        return table
    caption = f"{table.caption} The first {MOST_ROWS} of {total:,} rows are shown."
    return Table(table.name, caption.strip(), table.rows[:MOST_ROWS])


def text_of(*parts: str | Table) -> str:
    """Returns paragraphs and captioned tables as plain text."""
    blocks = (
        part if isinstance(part, str) else f"{part.caption}\n{as_text(part)}".lstrip("\n")
        for part in parts
    )
    return _encodable("\n\n".join(blocks))


def html_of(*parts: str | Table) -> str:
    """Returns paragraphs and captioned tables as HTML, with all text escaped."""
    blocks = (_paragraph(part) if isinstance(part, str) else _html_table(part) for part in parts)
    return _encodable(f'<div class="{_NO_FORMULAS}">{"".join(blocks)}</div>')


def _paragraph(text: str) -> str:
    return f"<p>{'<br/>'.join(map(html.escape, text.splitlines()))}</p>" if text else ""


def _html_table(table: Table) -> str:
    sides = ["right" if is_numeric else "left" for is_numeric in table.numeric]

    def row(line: list[str], tag: str) -> str:
        pairs = zip(sides, line, strict=True)
        cells = (f'<{tag} style="text-align: {side}">{text}</{tag}>' for side, text in pairs)
        return f"<tr>{''.join(cells)}</tr>"

    headings, *lines = table.lines(html.escape)
    head, body = row(headings, "th"), "".join(row(line, "td") for line in lines)
    return f"{_paragraph(table.caption)}<table><thead>{head}</thead><tbody>{body}</tbody></table>"


def _encodable(text: str) -> str:
    """Spells out the bytes of a file's name that are not UTF-8, which a notebook cannot show."""
    return text.encode(errors="backslashreplace").decode()
