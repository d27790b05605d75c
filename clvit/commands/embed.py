"""Turns each image into a vector of numbers, to search, cluster or build on."""

import argparse
import io
import os
import zipfile
from pathlib import Path

from clvit.commands import options
from clvit.errors import UserError
from clvit.storage import files

_ARRAYS = {"paths.npy", "embeddings.npy"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `embed`."""
    options.add_model(parser, takes_exports=True)
    options.add_images(parser)
    parser.add_argument(
        "--out",
        required=True,
        type=options.path,
        metavar="FILE.npz",
        help="a NumPy file to write: `paths`, and `embeddings` with a row for each path",
    )
    options.add_pixel_range(parser)


def run(arguments: argparse.Namespace) -> None:
    """Writes the file, and says what is in it."""
    import numpy as np
    from tqdm import tqdm

    from clvit.api.loading import open_model
    from clvit.classifier import image_files

    image_files.require_paths(arguments.paths)
    _check(out := arguments.out)
    predictor, _ = open_model(arguments.model)
    predictor = predictor.with_pixel_range(arguments.pixel_range)
    with files.writing_to(out.parent):  # A failure is better now than after all the work.
        if not files.is_remote(out) and not os.access(out.parent, os.W_OK):
            raise PermissionError("Permission denied")
    stream = image_files.embeddings(predictor, arguments.paths)
    shown = tqdm(stream, "Reading", unit=" images", delay=2, leave=False, disable=None)
    paths, rows = zip(*shown, strict=True)
    embeddings, content = np.array(rows, np.float32), io.BytesIO()
    np.savez(content, paths=np.array([*map(str, paths)]), embeddings=embeddings)
    with files.writing_to(out.parent):
        files.write_bytes(out, content.getvalue())
    print(
        f"Wrote {out}, with {embeddings.shape[1]:,} numbers for each of {len(paths):,} image(s). "
        "numpy.load reads its arrays `paths` and `embeddings`."
    )


def _check(out: Path) -> None:
    """Refuses to replace any file but one that this command could have written."""
    if out.suffix != ".npz":
        raise UserError(f"--out names a file that ends in .npz, such as embeddings.npz, not {out}.")
    if out.exists() and not _holds_embeddings(out):
        raise UserError(
            f"{out} exists, and is not a file of embeddings. Move it away, or choose another --out."
        )


def _holds_embeddings(path: Path) -> bool:
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as arrays:
            return {*arrays.namelist()} == _ARRAYS
    except (OSError, zipfile.BadZipFile):
        return False
