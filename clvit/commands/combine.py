"""Combines several models into one that knows all their classes. It needs no images."""

import argparse

from clvit.commands import options
from clvit.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `combine`."""
    parser.add_argument(
        "out",
        type=options.path,
        metavar="OUT",
        help="a new folder, or one of the models to replace",
    )
    parser.add_argument(
        "models", nargs="+", type=options.path, metavar="MODEL_DIR", help="two or more models"
    )


def run(arguments: argparse.Namespace) -> None:
    """Combines, saves, and says what the model knows."""
    from clvit.classifier import saved
    from clvit.edit import combining
    from clvit.export import safetensors_export
    from clvit.storage import files, workdir

    out, folders = arguments.out, arguments.models
    if safetensors_export.is_export(out) or (
        workdir.has_save(out) and files.resolved(out) not in map(files.resolved, folders)
    ):
        raise UserError(
            f"{out} already exists, and would be replaced. Name a new folder first: "
            "clvit combine OUT MODEL_DIR MODEL_DIR..."
        )
    with workdir.claim(out):
        models = [(str(folder), saved.load(folder)) for folder in folders]
        commits = {files.resolved(f): m.commit for f, (_, m) in zip(folders, models, strict=True)}
        model, account = combining.combine(models, str(out))
        saved.save(model, out, started_from=commits.get(files.resolved(out), ""))
    images = len(model.images)
    print(f"{out} knows {len(model.classes)} class(es), from {images:,} images.")
    print(account)
