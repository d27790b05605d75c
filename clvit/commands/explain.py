"""Shows which parts of an image led to its label, and the learned images most like it."""

import argparse

from clvit.commands import options

_EPILOG = """\
It writes DIR/NAME.attention.png for each image, and prints that path. The picture shows:
  the parts that spoke for the label in red, and those that spoke against it in blue
  where the model looked, which is the same whatever the label
  the three learned images that are most like it, with their labels"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `explain`."""
    parser.epilog = _EPILOG
    options.add_model(parser, takes_exports=True)
    options.add_images(parser)
    options.add_pixel_range(parser)
    parser.add_argument(
        "--out", required=True, type=options.path, metavar="DIR", help="the folder for the pictures"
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
