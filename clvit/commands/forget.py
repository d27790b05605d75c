"""Erases learned images from a model permanently. It does not delete your files."""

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
        help="an image, a folder or an archive, which need not exist any more",
    )
    parser.add_argument(
        "--purge",
        action="store_true",
        help="also erase the hashes by which `learn` skips these images. Without a PATH, erase "
        "all such hashes and the model's previous version",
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
        print("It keeps a hash of each image, so that `learn` skips it. --purge erases the hash.")
    else:
        which = "these images" if model.withdrawn else "forgotten or removed images"
        print(f"It keeps no hashes of {which}, so `learn` will no longer skip them.")
