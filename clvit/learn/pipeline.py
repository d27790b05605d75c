"""One call of `learn`: decode, decide, correct, fit, calibrate and score. The caller commits."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import jax
from ml_collections import ConfigDict

from clvit.classifier import backfill, calibration, calibration_set, evaluation, locations
from clvit.classifier.groups import Grouping
from clvit.classifier.model import SavedModel
from clvit.classifier.predictor import predictor_of
from clvit.classifier.scores import Scores
from clvit.config import loading
from clvit.data.labelled import Source, Split
from clvit.data.sources import names, reader
from clvit.errors import UserError
from clvit.learn import (
    backbone_search,
    corrections,
    intake,
    recipes,
    train_task,
    training_gate,
    warnings,
)
from clvit.learn.intake import Decision, Decoded
from clvit.learn.lesson import Lesson
from clvit.training import devices

log = logging.getLogger(__name__)


def learn(
    before: SavedModel | None,
    recipe: ConfigDict,
    sources: Sequence[Source],
    scratch: Path | None = None,
    *,
    relabel: bool = False,
    relearn: bool = False,
    twins: str = "",
) -> tuple[SavedModel, Lesson]:
    """Learns what is new in `sources` as one task. If nothing changes, it returns `before`.

    Training saves its checkpoints under `scratch`, if that is given. `twins` is as in `Hints`.
    """
    source = reader.without_placeholders(reader.pooled(sources), before.classes if before else ())
    source = reader.refuse_twins(source, before.columns if before else (), twins)
    reader.announce(source)
    decoded = intake.decode(before, recipe, source.train, relearn)
    paths = [one.name for one in sources]
    return learn_decoded(before, decoded, paths, source.test, scratch, relabel)


def learn_decoded(
    before: SavedModel | None,
    decoded: Decoded,
    sources: Sequence[str],
    test: Split | None,
    scratch: Path | None,
    relabel: bool = False,
) -> tuple[SavedModel, Lesson]:
    """Does the rest of `learn`, for images that came from the paths `sources`."""
    # Decide what is new, and bring what the model has already up to date.
    decision = intake.decide(before, decoded.classes)
    moves = len(decision.moved) if relabel else 0
    lesson, model = _lesson(before, decoded, decision, relabel), before
    if model:
        gone = locations.missing(model.images, decision.present, sources) if relabel else []
        model, notes = _corrected(model, decoded.recipe, decision, bool(moves))
        lesson = dataclasses.replace(lesson, relabelled=moves, gone=gone, notes=notes)
    if moves:
        decoded, decision = intake.with_moved_as_new(decoded, decision)
    known = model.columns if model else {}
    sizes = {name: len(own) for name, own in decision.new.items()}
    new_classes = {name: size for name, size in sizes.items() if name not in known}
    lesson = dataclasses.replace(lesson, new_classes=new_classes)
    if not decision.new:
        return _without_new_images(before, model, decision, sources, lesson)

    if decoded.recipe.model.candidates:
        recipe, trials = backbone_search.choose(decoded.recipe, decision.new, decoded.summaries)
        decoded = dataclasses.replace(decoded, recipe=recipe)
        lesson = dataclasses.replace(lesson, backbones=trials)

    # Embed the new images, train if the recipe does, and fit and calibrate the head.
    model, held_out, lesson = _fitted(model, decoded, decision, scratch, lesson)

    # Make the new version, and score it.
    origin = names.few(Path(name).resolve().name for name in sources)
    change = f"learning {sum(sizes.values()):,} images from {origin}"
    model = model.replace(config=loading.as_stored(decoded.recipe)).with_change("learn", change)
    model = calibration_set.trimmed(_with_paths(model, decision, sources))
    return model, _scored(model, lesson, decision, test, held_out)


def _lesson(
    model: SavedModel | None, decoded: Decoded, decision: Decision, relabel: bool
) -> Lesson:
    """Returns what can be said before anything is learned."""
    decision = dataclasses.replace(decision, moved={}) if relabel else decision
    new, known = decision.new, model.classes if model else ()
    return Lesson(
        new_classes={},
        improved_classes={name: len(new[name]) for name in known if name in new},
        known=decision.known,
        skipped=decoded.broken + len(decision.moved) + sum(map(len, decision.doubled)),
        withdrawn=decoded.withdrawn,
        warnings=warnings.of_images(model, decoded, decision),
    )


def _corrected(
    model: SavedModel, recipe: ConfigDict, decision: Decision, relabels: bool
) -> tuple[SavedModel, list[str]]:
    keeps_features, present = recipe.heads.keep_features, decision.present
    model, notes = corrections.with_features_as_asked(model, keeps_features, present)
    if not keeps_features and (decision.new or relabels):
        model = backfill.for_calibration(model, present)
    model, of_groups = corrections.with_groups(model, present)
    model, of_moves = corrections.without_moved(model, decision) if relabels else (model, [])
    return model, notes + of_groups + of_moves


def _without_new_images(
    before: SavedModel | None,
    model: SavedModel | None,
    decision: Decision,
    sources: Sequence[str],
    lesson: Lesson,
) -> tuple[SavedModel, Lesson]:
    if not model:
        raise UserError(
            f"Every image in {names.few(sources)} stands in two classes, such as "
            f"{' and '.join(decision.doubled[0])}. Keep each in one."
        )
    if model is not before:
        model = calibration.refitted(model).with_change("learn", "noting its images")
        return _with_paths(model, decision, sources), lesson
    if (moved := _with_paths(model, decision, sources)).images.paths == model.images.paths:
        return model, lesson
    return moved, dataclasses.replace(lesson, notes=["It has noted where its images are now."])


def _fitted(
    before: SavedModel | None,
    decoded: Decoded,
    decision: Decision,
    scratch: Path | None,
    lesson: Lesson,
) -> tuple[SavedModel, Scores | None, Lesson]:
    """Learns the new images. If the method "auto" trains, it keeps that only if it beats frozen."""
    readable = decision.readable
    config = recipes.for_addition(
        decoded.recipe,
        [*lesson.new_classes.values()],
        lambda: training_gate.unchecked(before, readable) if before else [],
    )
    _announce(config, sum(map(len, decision.new.values())))

    def fit(config: ConfigDict) -> tuple[SavedModel, Scores | None]:
        model = train_task.learn(before, config, decision.new, decoded.summaries, readable, scratch)
        return calibration.calibrated(model)

    (model, scores), notes = fit(config), lesson.notes
    if baseline := recipes.frozen_baseline(decoded.recipe, config):
        frozen, frozen_scores = fit(baseline)
        verdict = training_gate.judge(model, frozen)
        notes = [*notes, str(verdict)]
        if not verdict.has_helped:
            model, scores, config = frozen, frozen_scores, baseline
    method = loading.method_name(config)
    return model, scores, dataclasses.replace(lesson, method=method, notes=notes)


def _announce(config: ConfigDict, images: int) -> None:
    network = backbone_search.short_name(config.model.weights) or "a new network"
    where = "the CPU" if jax.default_backend() == "cpu" else devices.describe()
    method = loading.method_name(config)
    how = "" if method == "frozen" else f", training it by {method}"
    log.info("Learning %s images with %s on %s%s.", f"{images:,}", network, where, how)


def _with_paths(model: SavedModel, decision: Decision, sources: Sequence[str]) -> SavedModel:
    if not model.config.heads.keep_features:
        return model
    return model.replace(images=locations.updated(model.images, decision.readable, sources))


def _scored(
    model: SavedModel, lesson: Lesson, decision: Decision, test: Split | None, scores: Scores | None
) -> Lesson:
    """Adds the scores on the source's test images or, failing that, the held-out `scores`."""
    found, covered = [*lesson.warnings], len({*scores.truth.tolist()}) if scores else 0
    some = f" of {covered} of the {len(model.classes)} classes" * (covered < len(model.classes))
    images = f"images{some}, each tested as if it had not been learned"
    try:
        if test:
            scores = evaluation.score(predictor_of(model), test, model)
            images = f"images in {test.name}"
        else:  # This warning needs only the fingerprints.
            found += warnings.of_groups(Grouping.of(model.images.without_features()))
    except UserError as error:  # The learning is good, whatever is wrong with these.
        found.append(f"The test images were not scored: {error}")
    found += warnings.of_model(model, decision.new, scores)
    lesson = dataclasses.replace(lesson, warnings=found)
    if not scores:
        return lesson
    return dataclasses.replace(
        lesson,
        notes=[*lesson.notes, *backbone_search.advice(model.config, scores)],
        accuracy=scores.accuracy,
        calibration_error=scores.calibration_error,
        scored=len(scores),
        scored_on=images,
    )
