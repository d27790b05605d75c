"""Prints each image's class and its probability, as CSV."""

import argparse
import csv
import json
import sys

from clvit.commands import options
from clvit.reports.formats import csv_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `predict`."""
    options.add_model(parser, takes_exports=True)
    options.add_images(parser)
    options.add_pixel_range(parser)
    parser.add_argument(
        "--top-k", type=options.count, default=1, metavar="K", help="give the K likeliest classes"
    )
    parser.add_argument(
        "--format", choices=("csv", "jsonl"), default="csv", help="jsonl has one object an image"
    )


def run(arguments: argparse.Namespace) -> None:
    """Streams the answers to stdout."""
    from clvit.lifecycle import serving

    serving.require_paths(arguments.paths)
    predictor = serving.open_model(arguments.model)[0].with_pixel_range(arguments.pixel_range)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    if arguments.format == "csv":
        writer.writerow(["path", "label", "probability"])
    for path, embedding in serving.embeddings(predictor, arguments.paths):
        ranking = predictor.ranking(embedding, arguments.top_k).items()
        if arguments.format == "csv":
            writer.writerows(
                (csv_text(str(path)), csv_text(name), f"{p:.4f}") for name, p in ranking
            )
        else:
            top = [{"label": name, "probability": round(p, 6)} for name, p in ranking]
            print(json.dumps({"path": str(path), **top[0], **({"top": top} if top[1:] else {})}))
