"""Learns a model's images again with other settings. Your corrections are kept."""

import argparse

from clvit.commands import accelerators, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `rebuild`."""
    options.add_model(parser)
    parser.add_argument(
        "sources", nargs="+", type=options.path, metavar="SOURCE", help="what it learned from"
    )
    options.add_config(parser, "as for learn (default: the model's own). best picks a network")
    parser.add_argument(
        "--drop-missing", action="store_true", help="go on without the images that no SOURCE has"
    )
    options.add_hints(parser)
    options.add_pixel_range(parser)


def run(arguments: argparse.Namespace) -> None:
    """Rebuilds, saves, and prints what was learned."""
    from clvit.classifier import saved
    from clvit.data.sources import reader
    from clvit.learn import rebuilding
    from clvit.storage import attempts, workdir

    folder, scratch = arguments.model, arguments.model / attempts.FOLDER
    saved.require(folder)
    accelerators.warn_if_unused()
    with workdir.claim(folder), attempts.tidying(scratch):
        before, hints = saved.load(folder, ["learned", "withdrawn"]), options.hints(arguments)
        recipe = rebuilding.recipe_for(
            before, arguments.config, arguments.overrides, arguments.pixel_range
        )
        sources = [reader.source_at(path, hints, before.columns) for path in arguments.sources]
        model, lesson = rebuilding.rebuild(
            before,
            recipe,
            sources,
            scratch,
            drop_missing=arguments.drop_missing,
        )
        saved.save(model, folder, started_from=before.commit)
    lesson.log_warnings()
    print(lesson)
    print(
        f"{folder} knows {len(model.classes)} class(es). `clvit classes MODEL_DIR undo` goes back."
    )
