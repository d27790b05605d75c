"""Adds new images to a model as one more task: embeds them, and trains if the method does."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from clvit.classifier import backfill, calibration, calibration_set
from clvit.classifier.groups import Grouping
from clvit.classifier.image_table import (
    Features,
    ImageTable,
    Mask,
    Rows,
    Summaries,
)
from clvit.classifier.model import SavedModel
from clvit.config import loading
from clvit.data import labelled
from clvit.data.examples import Dataset, Examples
from clvit.data.image_summary import Summary
from clvit.data.images import decoder
from clvit.data.tasks import Task, cached
from clvit.errors import UserError
from clvit.inference.surveys import Survey
from clvit.learn import growth
from clvit.learners import memory, task_stages
from clvit.learners.base import Learner, Setup
from clvit.learners.finetune import Finetune, Joint
from clvit.learners.task_heads import SeqFT
from clvit.models import classifier, networks
from clvit.storage import attempts, store
from clvit.training import devices
from clvit.training.checkpoints import Checkpoints, Record
from clvit.training.loop import Loop
from clvit.training.phase import Stage, State, Update

log = logging.getLogger(__name__)

# Training never sees a fifth of each new class, or at most this many groups, which calibrate it.
_MOST_HELD_OUT = 20


def learn(
    before: SavedModel | None,
    config: ConfigDict,
    new: labelled.Classes,
    summaries: Mapping[bytes, Summary],
    readable: backfill.Present,
    scratch: Path | None,
) -> SavedModel:
    """Returns the model with the `new` images. It then needs calibrating.

    If the backbone trains, the earlier images are embedded again, from `readable` or their paths.
    Training saves under `scratch`, if given, and resumes from there when it is asked for the same.
    """
    # Nothing of an image is to be written outside the model's folder.
    config = loading.overridden(config, {"data.feature_cache_mb": "0"})
    model, learner = _with_room(before, config, [*new])
    first_columns = [
        name if model.columns.get(name or "") == k else None for k, name in enumerate(model.names)
    ]
    examples = labelled.as_examples(new, first_columns, decoder.Decoding.of(config))
    _refuse_what_cannot_work(model, learner, examples)
    head, trains = model.head, task_stages.trains(learner, _task(model, examples))
    if not trains:  # All its work is then to embed the images.
        learner.setup = dataclasses.replace(learner.setup, on_runtime=True)
    elif not learner.setup.is_frozen:
        model = model.replace(was_trained=True)
        if not (head.can("solve") and config.heads.carry):
            model = calibration.without_features(model)

    added, rows = ImageTable.of(examples), len(model.images) + np.arange(len(examples))
    found = Summaries.of(rows, [summaries[key] for key in added.keys])
    images = model.images.extended(added).with_columns(found)
    images = images.with_groups({i.digest: i.group for own in new.values() for i in own if i.group})
    # If nothing trains, a closed-form head can hold out every image, by cross-validation.
    is_held_out, taught = np.ones(len(examples), bool), examples
    if trains or not head.can("solve"):
        names, groups = [*map(str, model.names)], Grouping.of(images)
        is_held_out = groups.draw(rows, examples.labels, names, _held_out_of)
        taught = _subset(examples, ~is_held_out)
    task, state = _with_recalled(model, learner, taught)

    own: list[Stage] = []
    if (is_kept := is_held_out | calibration_set.keeps_all_features(model)).any():
        kept, was_trained_on = _subset(examples, is_kept), trains & ~is_held_out[is_kept]
        own.append(_keeping_features(learner.setup, kept, rows[is_kept], was_trained_on))
    if len(task.classes) == 1 and not trains:
        start = functools.partial(head.start_column, column=task.classes.start)
        own.append(Update("start column", start))
    counted = examples if head.can("solve") else taught
    stages = task_stages.learn_task(learner, task, counted, own, fits=not head.can("solve"))
    saves = attempts.begin(scratch, _identity(model, taught)) if trains and scratch else None
    state = _run(stages, learner.setup, task, state, saves)
    images = dataclasses.replace(images, features=_features_in(state))
    model = model.with_training_state({k: entry for k, entry in state.items() if k != "features"})
    model = model.replace(images=images).without_report_data().with_markers(model.withdrawn)
    if trains and not learner.setup.is_frozen:
        return backfill.after_training(model, readable, count=len(images) - len(examples))
    return model


def _held_out_of(groups: int) -> int:
    return min(groups // 5, _MOST_HELD_OUT)


def _subset(examples: Examples, mask: Mask) -> Examples:
    return examples if mask.all() else examples.take(np.flatnonzero(mask))


def _features_in(state: State) -> Features:
    """While a task is learned, the features are in the state, so that checkpoints hold them."""
    return Features(**state["features"]) if "features" in state else Features.empty()


def _keeping_features(setup: Setup, examples: Examples, rows: Rows, was_trained_on: Mask) -> Survey:
    """Returns the stage that adds the features of `examples`, which have those `rows`."""

    def keep(state: State, embeddings: np.ndarray) -> State:
        new = Features.fresh(rows, setup.heads[0].inputs(embeddings), was_trained_on)
        return state | {"features": vars(_features_in(state).updated(new))}

    return Survey("features", setup.evaluator, examples, setup.evaluator.embed, keep)


def _with_room(
    before: SavedModel | None, config: ConfigDict, names: list[str]
) -> tuple[SavedModel, Learner]:
    """Returns the model with columns for those of `names` that are new, and its learner."""
    added = [name for name in names if not before or name not in before.columns]
    sizes = [*(before.task_sizes if before else ()), len(added)]
    columns = 1 << (sum(sizes) - 1).bit_length()  # Doubling keeps compiled steps of use for longer.
    earlier = before.network if before else None
    learner, weights = task_stages.learner_for(config, sizes, columns, earlier)
    built, recipe = learner.setup.model, loading.as_stored(config)
    if not before:
        params = classifier.initial_params(built, config.seed, weights)
        temperature, network = config.train.temperature, networks.describe(built)
        return SavedModel(recipe, network, [*added], sizes, temperature, params=params), learner
    params = growth.grown(before.params, built, config.seed)
    model = before.without_report_data().replace(
        config=recipe,
        network=networks.describe(built),
        names=[*before.names, *added],
        task_sizes=sizes,
        was_trained=before.has_trained,
        params=classifier.with_adapter_params(params, built, config.seed),
    )
    return model, learner


def _refuse_what_cannot_work(model: SavedModel, learner: Learner, examples: Examples) -> None:
    first, has_own_heads = len(model.names) - model.task_sizes[-1], isinstance(learner, SeqFT)
    if learner.setup.heads[0].can("add"):
        if first and not learner.setup.is_frozen and not model.config.heads.carry:
            log.warning("Without heads.carry, training outdates the earlier classes' statistics.")
        return
    if has_own_heads and (model.task_sizes[-1] == 1 or examples.labels.min() < first):
        raise UserError(
            "This model trains a separate head on each addition, so it can take neither a single "
            "class nor new images of a known one.\nAdd two or more new classes, or make a new "
            "model with --config.head=discriminant."
        )
    if first and type(learner) in (Finetune, Joint):
        log.warning(
            "method=%s keeps nothing of earlier classes, and will forget them.",
            model.config.method,
        )


def _task(model: SavedModel, examples: Examples) -> Task:
    classes = range(len(model.names) - model.task_sizes[-1], len(model.names))
    labels = np.concatenate([model.images.labels, examples.labels])
    sizes = np.bincount(labels, minlength=classes.stop)
    names = tuple(map(str, model.names[classes.start :]))
    return Task(
        len(model.task_sizes) - 1, classes, names, examples, examples, tuple(sizes.tolist())
    )


def _with_recalled(model: SavedModel, learner: Learner, examples: Examples) -> tuple[Task, State]:
    """Returns the task to train on and the state to start from.

    A known class's exemplars move from the memory into the task, to compete with its new images.
    """
    task, state = _task(model, examples), model.training_state()
    if model.images.features:
        state["features"] = vars(model.images.features)
    if not learner.stages(task):
        return task, state
    alone = Dataset((), examples, examples.take(np.arange(0)))
    examples = cached(alone, learner.setup.config.data.cache_mb).train
    if "memory" in state:
        kept, recalled = memory.without(state.pop("memory"), np.unique(examples.labels))
        state |= {"memory": kept} if kept else {}
        examples = Examples.joined([examples, recalled])
    return dataclasses.replace(task, train=examples, test=examples), state


def _run(stages: list[Stage], setup: Setup, task: Task, state: State, saves: Path | None) -> State:
    """Runs the stages, from the last attempt's save if the folder `saves` has one."""
    config = setup.config
    checkpoints, restored = _last_attempt(saves) if saves else (None, None)
    record, state = restored or (Record(task=task.index), state)
    loop = Loop(
        {task.index: stages}, setup.engine(), checkpoints, config.checkpoint_seconds, record
    )
    with devices.computing(networks.resolve_precision(config.precision), config.micro_batches):
        return loop.run(state)


def _last_attempt(folder: Path) -> tuple[Checkpoints, tuple[Record, State] | None]:
    try:
        restored = (checkpoints := Checkpoints(folder)).restore()
    except UserError:
        log.warning("The last attempt's saves are damaged, so this one starts afresh.")
        store.Store(folder).erase()
        checkpoints, restored = Checkpoints(folder), None
    if restored:
        log.info("Going on from where the last attempt stopped.")
    return checkpoints, restored


def _identity(model: SavedModel, examples: Examples) -> str:
    """Digests all that training depends on."""
    values = loading.values_of(model.config).items()
    config = {key: value for key, value in values if key not in loading.OPERATIONAL}
    hashed = hashlib.sha256(repr([config, model.names, model.task_sizes]).encode())
    for table in (model.images, ImageTable.of(examples)):
        hashed.update(table.digests.tobytes() + table.labels.tobytes())
    hashed.update(model.images.features.rows.tobytes())
    return hashed.hexdigest()[:16]
