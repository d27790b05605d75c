"""Groups the images of no known class into folders, to name and then learn."""

import argparse
import shlex

from clvit.commands import options
from clvit.runs.reports.formats import Cell, Number, Table, as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `discover`."""
    options.add_model(parser, takes_exports=True)
    options.add_images(parser)
    parser.add_argument(
        "--out", required=True, type=options.path, metavar="DIR", help="a new or empty folder"
    )
    parser.add_argument(
        "--groups", type=options.count, metavar="K", help="how many to look for, if you know"
    )
    options.add_unknown_rate(parser)
    parser.add_argument("--link", action="store_true", help="link the images, and copy none")
    options.add_pixel_range(parser)


def run(arguments: argparse.Namespace) -> None:
    """Writes the folders, and prints a line for each."""
    from clvit.api.loading import open_model
    from clvit.classifier import image_files
    from clvit.review import discovery, pages

    image_files.require_paths(arguments.paths)
    predictor, _ = open_model(arguments.model, needs_thresholds=True)
    predictor, out = predictor.with_pixel_range(arguments.pixel_range), arguments.out
    groups = discovery.discover(
        predictor, arguments.paths, out, arguments.groups, arguments.unknown_rate, arguments.link
    )
    if not groups:
        print("No group stands out as new. Try a higher --unknown-rate, or --groups=K.")
        return
    rows: list[dict[str, Cell]] = [
        {"Folder": one.name, "Images": Number(len(one.paths), style=",d"), "Nearest": one.nearest}
        for one in groups
    ]
    learn = shlex.join(["clvit", "learn", str(arguments.model), str(out)])
    print(as_text(Table("", "", rows)))
    print(f"{out / pages.NAME} shows them. Name the folders, weed them, and run: {learn}")
