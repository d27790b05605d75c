"""Turns finished runs into one HTML page, with its tables and figures as files."""

import argparse

from clvit.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `report`."""
    parser.add_argument(
        "paths",
        nargs="+",
        type=options.path,
        metavar="WORKDIR",
        help="a workdir, a results file, or a folder with either under it",
    )
    parser.add_argument("--out", required=True, type=options.path, metavar="DIR")
    parser.add_argument(
        "--baseline",
        default="",
        metavar="LABEL",
        help="the row to hold the others against (default: compare every two)",
    )


def run(arguments: argparse.Namespace) -> None:
    """Writes the report, and prints where it is."""
    from clvit.runs.reports import page, runs

    index = page.write_report(runs.find(arguments.paths), arguments.out, arguments.baseline)
    print(f"The report is {index}. Its tables and figures are in the folders beside it.")
