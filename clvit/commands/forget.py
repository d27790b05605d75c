"""Withdraws learned images from a model, whether or not their files still exist."""

import argparse

from clvit.commands import options
from clvit.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `forget`."""
    options.add_model(parser)
    parser.add_argument(
        "paths",
        nargs="*",
        type=options.path,
        metavar="PATH",
        help="an image or a copy of it, a folder or an archive of them, or where one was",
    )
    parser.add_argument(
        "--purge",
        action="store_true",
        help="delete the version before too, so that undo cannot bring them back. It needs no PATH",
    )


def run(arguments: argparse.Namespace) -> None:
    """Withdraws the images, and says what remains of them."""
    from clvit import workdir
    from clvit.lifecycle import attempts, saved, withdrawing

    folder, paths = arguments.model, arguments.paths
    if not paths and not arguments.purge:
        raise UserError("Name the images to forget: clvit forget MODEL_DIR PATH...")
    saved.require(folder)
    with workdir.claim(folder), attempts.tidying(folder / "learning"):
        model = saved.load(folder)
        model, withdrawal = withdrawing.forget(model, paths) if paths else (model, None)
        saved.save(model, folder, arguments.purge)
    if withdrawal:
        print(withdrawal)
    if any(path.exists() for path in paths):
        print("`learn` would learn them again, so take them out of its source.")
    print(
        f"{folder} keeps no earlier version." if arguments.purge else saved.advice_to_purge(folder)
    )
