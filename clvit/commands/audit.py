"""Lists the likely wrong labels, the copies and the outliers among labelled images, as CSV."""

import argparse

from clvit.commands import options
from clvit.commands.printing import print_csv
from clvit.runs.reports.formats import csv_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `audit`."""
    options.add_model(parser, takes_exports=True)
    options.add_source(parser)
    options.add_report(parser)
    options.add_hints(parser)
    options.add_pixel_range(parser)


def run(arguments: argparse.Namespace) -> None:
    """Prints the findings. Within each kind, the most suspect comes first."""
    from clvit.api.loading import open_model
    from clvit.classifier import evaluation, saved
    from clvit.data.sources import reader
    from clvit.review import audits

    hints = options.hints(arguments)
    predictor, model = open_model(arguments.model, saved.FOR_REVIEW)
    source = reader.source_at(arguments.folder, hints, evaluation.known_names(predictor, model))
    predictor = predictor.with_pixel_range(arguments.pixel_range)
    findings = audits.audit(predictor, source, model, arguments.report)
    print_csv([["path", "label", "problem", "suggestion", "score"]])
    for one in findings:
        texts = one.path, one.label, one.problem, one.suggestion
        print_csv([[*map(csv_text, texts), f"{one.score:.4f}"]])
