"""Makes a model from labelled images, or adds those that are new to it."""

import argparse

from clvit.commands import accelerators, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `learn`."""
    options.add_model(parser)
    parser.add_argument(
        "sources",
        nargs="+",
        type=options.path,
        metavar="SOURCE",
        help="a folder or archive of class folders, or a table",
    )
    parser.add_argument(
        "--label", metavar="NAME", help="the class of all SOURCEs, which may be single images"
    )
    options.add_config(
        parser,
        "how to learn: auto, best, frozen, recommended, arcl, hc2d or a file "
        "(default: the model's own, or auto)",
    )
    parser.add_argument(
        "--relabel",
        action="store_true",
        help="change the label of each learned image that is in another class now",
    )
    parser.add_argument(
        "--relearn", action="store_true", help="also learn images that were forgotten or removed"
    )
    options.add_hints(parser)
    options.add_twins(parser)
    options.add_pixel_range(parser)
    parser.add_argument(
        "--slim",
        action=argparse.BooleanOptionalAction,
        help="save space by downloading the pretrained network when needed, and not storing it",
    )


def run(arguments: argparse.Namespace) -> None:
    """Learns, saves, and prints what was learned."""
    from clvit.classifier import saved, serialization, slim_models
    from clvit.data.sources import reader
    from clvit.errors import UserError
    from clvit.export import safetensors_export
    from clvit.learn import pipeline, recipes
    from clvit.storage import attempts, workdir

    target, scratch = arguments.model, arguments.model / attempts.FOLDER
    if safetensors_export.is_export(target):
        raise UserError(
            f"{target} is a file or an export. MODEL_DIR is a model's folder, or a new one."
        )
    if models := [*filter(workdir.has_save, arguments.sources)]:
        raise UserError(f"{models[0]} is a model. It comes first: clvit learn MODEL_DIR SOURCE")
    known = saved.load(target, only=()).columns if workdir.has_save(target) else {}
    hints = options.hints(arguments)
    sources = [reader.source_at(path, hints, known) for path in arguments.sources]
    for source in sources:
        reader.refuse_among_classes(target, source)
    accelerators.warn_if_unused()
    with workdir.claim(target), attempts.tidying(scratch):
        before = saved.load(target) if workdir.has_save(target) else None
        recipe = recipes.choose(
            before, arguments.config, arguments.overrides, arguments.pixel_range
        )
        if arguments.slim:  # A refusal must come before the work.
            slim_models.public_name((before and before.network.weights) or recipe.model.weights)
        model, lesson = pipeline.learn(
            before,
            recipe,
            sources,
            scratch,
            relabel=arguments.relabel,
            relearn=arguments.relearn,
            twins=hints.twins,
        )
        flips_slim = before and arguments.slim not in (None, saved.is_slim(target))
        if model is not before or flips_slim:
            # New paths alone are not worth a version, which would take the place of the undo.
            is_only_moved = before and serialization.to_json(model) == serialization.to_json(before)
            saved.save(
                model,
                target,
                started_from=before.commit if before else "",
                history="amend" if is_only_moved and not flips_slim else "add",
                slim=arguments.slim,
            )
    lesson.log_warnings()
    print(lesson)
    print(f"{target} knows {len(model.classes)} class(es).")
