"""Lists the learned images that are most like each image, as CSV. A copy scores 1."""

import argparse

from clvit.commands import options
from clvit.commands.printing import print_csv
from clvit.runs.reports.formats import csv_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `similar`."""
    options.add_model(parser)
    options.add_images(parser)
    parser.add_argument(
        "--top-k",
        type=options.count,
        default=5,
        metavar="K",
        help="how many to list for each image, the most alike first (default: 5)",
    )
    options.add_pixel_range(parser)


def run(arguments: argparse.Namespace) -> None:
    """Streams the neighbours to stdout."""
    from clvit.api import embedding
    from clvit.api.loading import open_model
    from clvit.classifier import image_files, saved

    paths = image_files.entered(arguments.paths)
    predictor, model = open_model(arguments.model, saved.FOR_REVIEW)
    predictor = predictor.with_pixel_range(arguments.pixel_range)
    neighbours = embedding.similar(predictor, model, paths, arguments.top_k)
    print_csv([["path", "neighbour", "label", "similarity"]])
    print_csv(
        [*map(csv_text, (one.path, one.neighbour, one.label)), f"{one.similarity:.4f}"]
        for one in neighbours
    )
