"""Prints a command's answers to stdout."""

import csv
import io
from collections.abc import Iterable


def print_csv(rows: Iterable[Iterable[object]]) -> None:
    """Prints each row as one CSV record that ends in a line feed."""
    for row in rows:
        # `csv` quotes a carriage return in a cell only if its own line ending has one.
        csv.writer(record := io.StringIO(), lineterminator="\r\n").writerow(row)
        print(record.getvalue().removesuffix("\r\n"))
