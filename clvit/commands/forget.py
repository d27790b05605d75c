"""Erases learned images from a model for good, whether or not their files still exist."""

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
        help="also erase the markers that keep `learn` from learning them again. Without a PATH, "
        "erase all markers and the version before",
    )


def run(arguments: argparse.Namespace) -> None:
    """Erases the images, and says what remains of them."""
    from clvit.classifier import saved
    from clvit.edit import forgetting
    from clvit.storage import attempts, store, workdir

    folder, paths, purge = arguments.model, arguments.paths, arguments.purge
    if not paths and not purge:
        raise UserError("Name the images to forget: clvit forget MODEL_DIR PATH...")
    saved.require(folder)
    with workdir.claim(folder):
        store.Store(folder).finish()  # An erasure that was killed ends here, whatever follows.
        before, earlier = saved.load(folder), saved.load_previous(folder, ["learned"])
        is_interrupted = attempts.exist(folder / attempts.FOLDER)
        model, withdrawal = forgetting.forget(before, paths, purge, earlier, is_interrupted)
        saved.save(model, folder, started_from=before.commit, history="erase")
    if paths:
        print(withdrawal)
    print(f"{folder} keeps no earlier version, so this cannot be undone.")
    if not purge:
        print("A hash of each image stays, so that `learn` leaves it out. --purge erases that too.")
    else:
        which = "them" if model.withdrawn else "any withdrawn image"
        print(
            f"It keeps no marker of {which}, so `learn` will learn those that a source still has."
        )
