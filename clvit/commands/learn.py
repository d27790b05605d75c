"""Makes a model from a folder of class folders, or adds that folder's new images to it."""

import argparse

from clvit.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `learn`."""
    options.add_model(parser)
    parser.add_argument(
        "folder",
        type=options.path,
        metavar="FOLDER",
        help="holds a folder of images for each class",
    )
    options.add_config(
        parser,
        "auto, frozen, recommended, arcl, hc2d or a config file (default: the model's own, or "
        "auto, which takes one of the next two by the device and the number of images)",
    )


def run(arguments: argparse.Namespace) -> None:
    """Learns, saves, and prints what was learned."""
    from clvit import files, workdir
    from clvit.data import folders
    from clvit.errors import UserError
    from clvit.lifecycle import exports, lessons, recipes, saved

    target, scratch = arguments.model, arguments.model / "learning"
    classes, _ = folders.splits(arguments.folder)
    if exports.is_export(target):
        raise UserError(
            f"{target} is a file or an export. MODEL_DIR is a model's folder, or a new one."
        )
    if target.resolve().is_relative_to(classes.resolve()):
        raise UserError(f"{target} would pass for a class of {classes}. Keep it outside.")
    with workdir.claim(target):
        before = saved.load(target) if workdir.has_save(target) else None
        recipe = recipes.choose(before, arguments.config, arguments.overrides)
        model, lesson = lessons.teach(before, recipe, arguments.folder, scratch)
        if model is not before:
            saved.save(model, target)
        files.remove_tree(scratch)
    print(lesson)
    print(f"{target} knows {len(model.classes)} class(es).")
