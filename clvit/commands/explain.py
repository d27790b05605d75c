"""Draws the last block's attention over each image."""

import argparse

from clvit.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `explain`."""
    options.add_model(parser, takes_exports=True)
    options.add_images(parser)
    options.add_pixel_range(parser)
    parser.add_argument(
        "--out", required=True, type=options.path, metavar="DIR", help="takes a PNG for each image"
    )


def run(arguments: argparse.Namespace) -> None:
    """Writes the pictures, and prints each one's path."""
    from clvit.lifecycle import explanations, serving

    serving.require_paths(arguments.paths)
    predictor = serving.open_model(arguments.model)[0].with_pixel_range(arguments.pixel_range)
    taken: set[str] = set()
    for path, embedding in serving.embeddings(predictor, arguments.paths):
        if path.name.endswith(explanations.ENDING):  # --out may be among the paths.
            continue
        picture = explanations.draw(predictor, path, embedding)
        print(explanations.write(picture, path, arguments.out, taken))
