"""Draws the patches that spoke for each image's class, and the nearest learned images."""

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
    from clvit.api.loading import open_model
    from clvit.classifier import image_files, saved
    from clvit.review import explanations

    image_files.require_paths(arguments.paths)
    predictor, model = open_model(arguments.model, saved.FOR_REVIEW)
    predictor = predictor.with_pixel_range(arguments.pixel_range)
    explainer, taken = explanations.Explainer(predictor, model), set[str]()
    for path, embedding in image_files.embeddings(predictor, arguments.paths):
        if path.name.endswith(explanations.ENDING):  # --out may be among the paths.
            continue
        explanation = explainer.explain(path.name, predictor.backbone.pixels(path), embedding)
        print(explanations.write(explanation.png, path, arguments.out, taken))
