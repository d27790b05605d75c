"""A table's Markdown, CSV and LaTeX forms. Text is escaped for each format."""

import csv
import dataclasses
import io
import re
import statistics
from collections.abc import Callable, Mapping, Sequence

from clvit.classifier.tables import Cell, Number, Table
from clvit.classifier.tables import as_text as as_text

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # They would be arguments of \\.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def mean(values: Sequence[float], style: str = ".1f") -> Number:
    """Returns the mean and, of more than one value, the sample standard deviation."""
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return Number(statistics.fmean(values), deviation, style)


def mark_best(rows: Sequence[dict[str, Cell]], choices: Mapping[str, Callable[..., float]]) -> None:
    """Marks the `min` or `max` of each column in `choices`, and all that round to the same."""
    for column, choose in choices.items():
        numbers = [(row, cell) for row in rows if isinstance(cell := row.get(column), Number)]
        best = choose((cell.value for _, cell in numbers), default=0)
        for row, cell in numbers if len(numbers) > 1 else ():
            is_best = format(cell.value, cell.style) == format(best, cell.style)
            row[column] = dataclasses.replace(cell, is_best=is_best)


def as_markdown(table: Table) -> str:
    """Returns a pipe table, and its caption."""
    headings, *rows = table.lines(_markdown_text, "**{}**")
    rule = ["---:" if is_numeric else "---" for is_numeric in table.numeric]
    lines = "".join(f"| {' | '.join(line)} |\n" for line in (headings, rule, *rows))
    return f"{lines}\n{_markdown_text(table.caption)}\n"


def as_latex(table: Table) -> str:
    """Returns a booktabs tabular."""
    lines = table.lines(_latex_text, r"\textbf{{{}}}")
    headings, *rows = (f"{' & '.join(line)} \\\\" for line in lines)
    alignment = "".join("r" if is_numeric else "l" for is_numeric in table.numeric)
    top = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", headings, r"\midrule"]
    return "\n".join([*top, *rows, r"\bottomrule", r"\end{tabular}", ""])


def as_csv(table: Table) -> str:
    """Returns unrounded numbers, with each deviation in a column of its own."""
    rows: list[dict[str, Cell]] = []
    for row in table.rows:
        rows.append({})
        for column in table.columns:
            cell = row.get(column)
            rows[-1][column] = cell
            deviation = cell.deviation if isinstance(cell, Number) else None
            rows[-1][f"{column} deviation"] = None if deviation is None else Number(deviation)
    columns, text = Table(table.name, table.caption, rows).columns, io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(csv_text, columns))
    for row in rows:
        cells = map(row.get, columns)
        writer.writerow(c.value if isinstance(c, Number) else csv_text(c or "") for c in cells)
    return text.getvalue()


def csv_text(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text)


def _latex_text(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))
