"""Finds groups of images that may be new classes, for you to name and then learn."""

import argparse
import shlex

from clvit.commands import options
from clvit.runs.reports.formats import Cell, Number, Table, as_text

_EPILOG = """\
It changes neither the model nor the images. To learn what it finds:
  clvit discover my_model inbox --out=found
  (open found/index.html in a browser, name the groups, and save the table)
  clvit learn my_model ~/Downloads/clvit-labels.csv --relabel
Or rename the folders found/group-01, found/group-02, ..., and run: clvit learn my_model found"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `discover`."""
    parser.epilog = _EPILOG
    options.add_model(parser, takes_exports=True)
    options.add_images(parser)
    parser.add_argument(
        "--out",
        required=True,
        type=options.path,
        metavar="DIR",
        help="a new or empty folder, which gets a folder for each group and a page of all images",
    )
    parser.add_argument(
        "--groups", type=options.count, metavar="K", help="how many groups to look for, if you know"
    )
    options.add_unknown_rate(parser)
    parser.add_argument(
        "--link", action="store_true", help="fill the folders with links, not with copies"
    )
    options.add_pixel_range(parser)


def run(arguments: argparse.Namespace) -> None:
    """Writes the folders, and prints a line for each."""
    from clvit.api.loading import open_model
    from clvit.classifier import image_files
    from clvit.review import discovery, pages

    image_files.require_paths(arguments.paths)
    predictor, model = open_model(arguments.model, needs_thresholds=True)
    predictor, out = predictor.with_pixel_range(arguments.pixel_range), arguments.out
    groups = discovery.discover(
        predictor,
        arguments.paths,
        out,
        arguments.groups,
        arguments.unknown_rate,
        arguments.link,
        arguments.model if model else None,
    )
    if not groups:
        print("No group stands out as new. Try a higher --unknown-rate, or --groups=K.")
        print(f"Open {out / pages.NAME} in a browser to see the images and label them.")
        return
    rows: list[dict[str, Cell]] = [
        {
            "Folder": one.name,
            "Images": Number(len(one.paths), style=",d"),
            "Nearest known class": one.nearest,
        }
        for one in groups
    ]
    learn = shlex.join(["clvit", "learn", str(arguments.model), str(out)])
    print(as_text(Table("", "", rows)))
    print(f"Open {out / pages.NAME} in a browser to see the groups and name them.")
    print(f"Or rename the folders, delete what does not belong, and run: {learn}")
