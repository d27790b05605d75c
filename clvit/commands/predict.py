"""Prints each image's class and its probability, as CSV."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from clvit.commands import options
from clvit.commands.printing import print_csv
from clvit.runs.reports.formats import csv_text

if TYPE_CHECKING:
    from clvit.classifier.answers import Prediction


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `predict`."""
    options.add_model(parser, takes_exports=True)
    options.add_images(parser)
    options.add_pixel_range(parser)
    options.add_fast(parser)
    parser.add_argument(
        "--top-k", type=options.count, default=1, metavar="K", help="give the K likeliest classes"
    )
    parser.add_argument(
        "--format", choices=("csv", "jsonl"), default="csv", help="jsonl has one object an image"
    )
    parser.add_argument(
        "--unknown",
        action="store_true",
        help="leave the label empty for an image of no known class, and add a novelty column, "
        "which is higher for stranger images",
    )
    options.add_rates(parser, "add a column of candidates: short lists of classes that")
    parser.add_argument(
        "--sort-into", type=options.path, metavar="DIR", help="copy each image to DIR/<label>/"
    )
    parser.add_argument("--link", action="store_true", help="link them there, and copy none")


def run(arguments: argparse.Namespace) -> None:
    """Streams the answers to stdout."""
    from clvit.api.loading import open_model
    from clvit.classifier import answers, image_files
    from clvit.review import sorting

    image_files.require_paths(arguments.paths)
    rate = answers.unknown_rate(arguments.unknown, arguments.unknown_rate)
    asked = {"novelty": rate, "candidates": arguments.coverage}
    extras = [column for column, value in asked.items() if value is not None]
    predictor, _ = open_model(arguments.model, needs_thresholds=bool(extras))
    predictor = predictor.with_pixel_range(arguments.pixel_range).fast(arguments.fast)
    answer = answers.answerer(predictor, arguments.top_k, rate, arguments.coverage)
    sorter = sorting.Sorter(arguments.sort_into, arguments.paths, arguments.link)
    if arguments.format == "csv":
        print_csv([["path", "label", "probability", *extras]])
    for path, embedding in image_files.embeddings(predictor, arguments.paths):
        prediction = answer(embedding)
        sorter.note(path, prediction.label)
        if arguments.format == "csv":
            print_csv(_rows(path, prediction))
        else:
            print(json.dumps(_object(path, prediction)))
    sorter.finish(predictor.classes)


def _rows(path: Path, prediction: "Prediction") -> list[list[str]]:
    """Returns a row for each of the top classes. An unknown image has one, with no label."""
    extras = [] if prediction.novelty is None else [f"{prediction.novelty:.4f}"]
    if prediction.candidates is not None:
        extras.append(json.dumps(prediction.candidates, ensure_ascii=False))
    top = prediction.top if prediction.label else {"": prediction.probability}
    return [[csv_text(str(path)), csv_text(name), f"{p:.4f}", *extras] for name, p in top.items()]


def _object(path: Path, prediction: "Prediction") -> dict[str, object]:
    top = [{"label": name, "probability": round(p, 6)} for name, p in prediction.top.items()]
    fields = {"path": str(path), **top[0], "label": prediction.label}
    fields |= {"top": top if top[1:] else None, "candidates": prediction.candidates}
    fields["novelty"] = prediction.novelty and round(prediction.novelty, 6)
    return {name: value for name, value in fields.items() if value is not None}
