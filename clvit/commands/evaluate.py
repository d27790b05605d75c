"""Scores a model on labelled images, or on their test split if they have one."""

import argparse
import dataclasses
import json
from collections.abc import Mapping

from clvit.commands import options
from clvit.runs.reports.formats import Cell, Number, Table, as_text

_CONFUSIONS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `evaluate`."""
    options.add_model(parser, takes_exports=True)
    options.add_source(parser)
    parser.add_argument(
        "--format", choices=("text", "json"), default="text", help="json has one object"
    )
    options.add_report(parser)
    options.add_rates(parser, "score sets of candidates that are to")
    options.add_hints(parser)
    options.add_pixel_range(parser)
    options.add_fast(parser)


def run(arguments: argparse.Namespace) -> None:
    """Prints the accuracy in all, by class and by addition, and the commonest confusions."""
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
    if arguments.format == "json":
        print(json.dumps(dataclasses.asdict(result)))
        return
    print(
        f"Accuracy is {result.accuracy:.1f}% and the calibration error "
        f"{result.calibration_error:.1f} points, on {result.images:,} images."
    )
    if result.learned:
        print(f"Another {result.learned:,} were left out: it has learned them, or copies of them.")
    if unknown := result.unknown:
        print(
            f"It caught {unknown.caught:.1f}% of {unknown.images:,} images of unknown classes. "
            f"The AUROC of novelty is {unknown.auroc:.1f}."
        )
    if result.known_rejected is not None:
        print(f"It called {result.known_rejected:.1f}% of the known images unknown.")
    if result.coverage is not None:
        print(
            f"The right class was a candidate for {result.coverage:.1f}% of the known images, "
            f"which had {result.candidates:.2f} candidates on average."
        )
    unknowns: list[dict[str, Cell]] = [
        {
            "Unknown class": name,
            "Images": _count(one["images"]),
            "Caught": Number(one["caught"]),
            "Else mostly taken for": one["taken_for"],
        }
        for name, one in (unknown.by_class if unknown else {}).items()
    ]
    confusions: list[dict[str, Cell]] = [
        {"Class": one["label"], "Taken for": one["taken_for"], "Images": _count(one["images"])}
        for one in result.confusions[:_CONFUSIONS]
    ]
    by_class = _rows("Class", result.images_by_class, result.by_class)
    by_addition = _rows("Addition", result.images_by_addition, result.by_addition)
    for table in filter(None, (by_class, by_addition, unknowns, confusions)):
        print(f"\n{as_text(Table('', '', table))}")


def _rows(
    heading: str, images: Mapping[str, int], accuracies: Mapping[str, float]
) -> list[dict[str, Cell]]:
    return [
        {heading: name, "Images": _count(images[name]), "Accuracy": Number(accuracy)}
        for name, accuracy in accuracies.items()
    ]


def _count(images: int) -> Number:
    return Number(images, style=",d")
