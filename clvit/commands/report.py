"""Compares finished runs in an HTML page, and saves its tables and figures as files."""

import argparse

from clvit.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `report`."""
    parser.add_argument(
        "paths",
        nargs="+",
        type=options.path,
        metavar="WORKDIR",
        help="a run's folder, a results file, or a folder that contains several",
    )
    parser.add_argument(
        "--out", required=True, type=options.path, metavar="DIR", help="the folder to write to"
    )
    parser.add_argument(
        "--baseline",
        default="",
        metavar="LABEL",
        help="compare all rows with this one (default: compare every pair)",
    )


def run(arguments: argparse.Namespace) -> None:
    """Writes the report, and prints where it is."""
    from clvit.runs.reports import page, runs

    index = page.write_report(runs.find(arguments.paths), arguments.out, arguments.baseline)
    print(f"Open {index} to read the report. Its tables and figures are beside it.")
