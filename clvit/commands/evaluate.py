"""Scores a model on labelled images, or on their test split if they have one."""

import argparse
import dataclasses
import json
from collections.abc import Mapping

from clvit.commands import options
from clvit.reports.formats import Cell, Number, Table, as_text

_CONFUSIONS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `evaluate`."""
    options.add_model(parser, takes_exports=True)
    options.add_source(parser)
    parser.add_argument(
        "--format", choices=("text", "json"), default="text", help="json has one object"
    )
    options.add_hints(parser)
    options.add_pixel_range(parser)


def run(arguments: argparse.Namespace) -> None:
    """Prints the accuracy in all, by class and by addition, and the commonest confusions."""
    from clvit.data import reading
    from clvit.lifecycle import evaluation, serving
    from clvit.lifecycle.predictor import ENTRIES

    hints = options.hints(arguments)
    predictor, model = serving.open_model(arguments.model, (*ENTRIES, "learned"))
    source = reading.source_at(arguments.folder, hints, evaluation.known_names(predictor, model))
    result = evaluation.evaluate(predictor.with_pixel_range(arguments.pixel_range), source, model)
    if arguments.format == "json":
        print(json.dumps(dataclasses.asdict(result)))
        return
    print(
        f"Accuracy is {result.accuracy:.1f}% and the calibration error "
        f"{result.calibration_error:.1f} points, on {result.images:,} images."
    )
    confusions: list[dict[str, Cell]] = [
        {"Class": one["label"], "Taken for": one["taken_for"], "Images": _count(one["images"])}
        for one in result.confusions[:_CONFUSIONS]
    ]
    by_class = _rows("Class", result.images_by_class, result.by_class)
    by_addition = _rows("Addition", result.images_by_addition, result.by_addition)
    for table in filter(None, (by_class, by_addition, confusions)):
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
