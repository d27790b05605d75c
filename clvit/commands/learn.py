"""Makes a model from labelled images, or adds those that are new to it."""

import argparse

from clvit.commands import accelerators, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `learn`."""
    options.add_model(parser)
    options.add_source(parser)
    options.add_config(
        parser,
        "auto, frozen, recommended, arcl, hc2d or a config file (default: the model's own, or "
        "auto, which takes frozen or recommended by the device and the number of images)",
    )
    parser.add_argument(
        "--relabel",
        action="store_true",
        help="give each learned image that has moved its new class, and name those that are gone",
    )
    parser.add_argument(
        "--relearn", action="store_true", help="also learn images that were forgotten or removed"
    )
    options.add_hints(parser)
    options.add_pixel_range(parser)
    parser.add_argument(
        "--slim",
        action=argparse.BooleanOptionalAction,
        help="from now on, name the public backbone and do not hold its weights",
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
    known = saved.load(target, only=()).columns if workdir.has_save(target) else {}
    source = reader.source_at(arguments.folder, options.hints(arguments), known)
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
            source,
            scratch,
            relabel=arguments.relabel,
            relearn=arguments.relearn,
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
