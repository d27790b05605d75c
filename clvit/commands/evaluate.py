"""Gives accuracy, precision, recall and F1 on labelled images, or on their test split."""

import argparse
import dataclasses
import json

from clvit.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `evaluate`."""
    options.add_model(parser, takes_exports=True)
    options.add_source(parser)
    parser.add_argument(
        "--format",
        choices=("text", "json"),
        default="text",
        help="json has the same figures, unrounded, in one object",
    )
    options.add_report(parser)
    options.add_rates(parser, "also score short lists of likely classes, made to")
    options.add_hints(parser)
    options.add_pixel_range(parser)
    options.add_fast(parser)


def run(arguments: argparse.Namespace) -> None:
    """Prints the scores in all, by class and by addition, and the commonest confusions."""
    from clvit.api.loading import open_model
    from clvit.classifier import evaluation, saved
    from clvit.data.sources import reader
    from clvit.review import mistakes

    hints = options.hints(arguments)
    predictor, model = open_model(
        arguments.model, (*saved.FOR_PREDICTING, "learned"), needs_thresholds=True
    )
    source = reader.source_at(arguments.folder, hints, evaluation.known_names(predictor, model))
    predictor = predictor.with_pixel_range(arguments.pixel_range).fast(arguments.fast)
    result = mistakes.evaluate(
        predictor, source, model, arguments.unknown_rate, arguments.coverage, arguments.report
    )
    print(json.dumps(dataclasses.asdict(result)) if arguments.format == "json" else result)
