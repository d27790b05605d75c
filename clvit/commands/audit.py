"""Lists the likely wrong labels, the copies and the outliers among labelled images, as CSV."""

import argparse

from clvit.commands import options
from clvit.commands.printing import print_csv
from clvit.reports.formats import csv_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `audit`."""
    options.add_model(parser, takes_exports=True)
    options.add_source(parser)
    options.add_report(parser)
    options.add_hints(parser)
    options.add_pixel_range(parser)


def run(arguments: argparse.Namespace) -> None:
    """Prints the findings. Within each kind, the most suspect comes first."""
    from clvit.data import reading
    from clvit.lifecycle import evaluation, serving
    from clvit.lifecycle.predictor import ENTRIES
    from clvit.review import audits, neighbours

    hints = options.hints(arguments)
    predictor, model = serving.open_model(arguments.model, (*ENTRIES, *neighbours.ENTRIES))
    source = reading.source_at(arguments.folder, hints, evaluation.known_names(predictor, model))
    predictor = predictor.with_pixel_range(arguments.pixel_range)
    findings = audits.audit(predictor, source, model, arguments.report)
    print_csv([["path", "label", "problem", "suggestion", "score"]])
    for one in findings:
        texts = one.path, one.label, one.problem, one.suggestion
        print_csv([[*map(csv_text, texts), f"{one.score:.4f}"]])
