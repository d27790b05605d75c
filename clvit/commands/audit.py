"""Finds likely wrong labels, copies and outliers, among a model's images or in a folder."""

import argparse

from clvit.commands import options
from clvit.commands.printing import print_csv
from clvit.data.sources.hints import Hints
from clvit.errors import UserError
from clvit.runs.reports.formats import csv_text

_EPILOG = """\
It changes nothing, and prints a CSV row for each finding, the most suspect first:
  problem    suggestion              score
  label      the likelier class      the odds against the label: 1 is 10 to 1, 2 is 100 to 1
  duplicate  the image it copies     3 if their labels differ, 2 if one is a test image, else 1
  outlier    none                    how unlike every class it is, from 3 upwards

To correct labels:
  clvit audit my_model --report=audit
  (open audit/index.html in a browser, change the labels, and save the table)
  clvit learn my_model ~/Downloads/clvit-labels.csv --relabel"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `audit`."""
    parser.epilog = _EPILOG
    options.add_model(parser, takes_exports=True)
    parser.add_argument(
        "folder",
        nargs="?",
        type=options.path,
        metavar="SOURCE",
        help="a folder or archive with a folder for each class, or a table of labels "
        "(default: all the images that the model has learned)",
    )
    parser.add_argument(
        "--report",
        type=options.path,
        metavar="DIR",
        help="write DIR/index.html, a page on which to see the images and correct their labels",
    )
    options.add_hints(parser)
    options.add_pixel_range(parser)


def run(arguments: argparse.Namespace) -> None:
    """Prints the findings. Within each kind, the most suspect comes first."""
    from clvit.api.loading import open_model
    from clvit.classifier import evaluation, saved
    from clvit.data.sources import reader
    from clvit.review import audits

    folder, hints = arguments.folder, options.hints(arguments)
    if not folder and hints != Hints():
        raise UserError("These options say how to read images, so name a SOURCE after the model.")
    predictor, model = open_model(arguments.model, saved.FOR_REVIEW)
    known = evaluation.known_names(predictor, model)
    source = reader.source_at(folder, hints, known) if folder else None
    predictor = predictor.with_pixel_range(arguments.pixel_range)
    model_dir = arguments.model if model else None  # An export cannot learn.
    findings = audits.audit(predictor, source, model, arguments.report, model_dir)
    print_csv([["path", "label", "problem", "suggestion", "score"]])
    for one in findings:
        texts = one.path, one.label, one.problem, one.suggestion
        print_csv([[*map(csv_text, texts), f"{one.score:.4f}"]])
