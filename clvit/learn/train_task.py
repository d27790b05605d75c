"""Teaches a model the new images in a folder, as one more task."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from clvit.classifier import calibration, features, ledger, locations
from clvit.classifier.duplicate_groups import CopyGroups
from clvit.classifier.saved import Trained
from clvit.classifier.scores import Scores
from clvit.config.loading import OPERATIONAL, as_json, flatten, overridden
from clvit.data import labelled
from clvit.data.examples import Dataset, Examples
from clvit.data.image_summary import Look
from clvit.data.images import decoder
from clvit.data.tasks import Task, cached
from clvit.errors import UserError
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

_MOST_HELD_OUT = 20  # Of one class, in one addition.


def learn(
    before: Trained | None,
    config: ConfigDict,
    new: labelled.Classes,
    looks: Mapping[bytes, Look],
    scratch: Path | None,
) -> tuple[Trained, Scores | None]:
    """Returns the model with the `new` images, and its scores on images that it held out.

    Training saves under `scratch`, if given, and goes on from there when it is asked for the same
    again. The model still has the features that `features.trimmed` would drop.
    """
    # Nothing of an image is to be written outside the model's folder.
    config = overridden(config, {"data.feature_cache_mb": "0"})
    model, learner = _with_room(before, config, [*new])
    first_columns = [
        name if model.columns.get(name or "") == k else None for k, name in enumerate(model.names)
    ]
    examples = labelled.as_examples(new, first_columns, decoder.Decoding.of(config))
    _refuse_what_cannot_work(model, learner, examples)
    head, trains = learner.setup.heads[0], task_stages.trains(learner, _task(model, examples))
    if not trains:  # All its work is then to embed the images.
        learner.setup = dataclasses.replace(learner.setup, on_runtime=True)
    learned = ledger.with_images(model.state, examples, looks)["learned"]
    groups = CopyGroups.of(learned)
    groups.report()
    # What nothing trains on needs no holding out: a closed-form head is cross-validated.
    held_out, taught = examples, examples
    if trains or not head.is_closed_form:
        labels = [str(name) for name in model.names]
        held_out, taught = groups.split(
            examples, labels, lambda size: min(size // 5, _MOST_HELD_OUT)
        )
    if trains and not learner.setup.is_frozen:
        model = dataclasses.replace(model, was_trained=True)
        if not (head.is_closed_form and config.heads.carry):
            model = calibration.without_probes(model)  # They belong to the backbone as it is now.
    task, state = _with_recalled(model, learner, taught)
    own: list[Stage] = []
    if kept := examples if features.keeps_all(head) else held_out:
        own.append(
            features.keeping(head, learner.setup.evaluator, kept, taught if trains else None)
        )
    if len(task.classes) == 1 and not trains:
        start = functools.partial(head.start_column, column=task.classes.start)
        own.append(Update("start column", start))
    counted = examples if head.is_closed_form else taught
    stages = task_stages.learn_task(
        learner, task, counted, own, features.carried, fits=not head.is_closed_form
    )
    saves = attempts.begin(scratch, _identity(model, taught)) if trains and scratch else None
    state = _run(stages, learner.setup, task, state, saves) | {"learned": learned}
    return calibration.calibrated(dataclasses.replace(model, state=state))


def _with_room(
    before: Trained | None, config: ConfigDict, names: list[str]
) -> tuple[Trained, Learner]:
    """Returns the model with columns for those of `names` that are new, and its learner."""
    added = [name for name in names if not before or name not in before.columns]
    sizes = (*(before.task_sizes if before else ()), len(added))
    columns = 1 << (sum(sizes) - 1).bit_length()  # Doubling keeps compiled steps of use for longer.
    earlier = before.network if before else None
    learner, weights = task_stages.learner_for(config, sizes, columns, earlier)
    network = learner.setup.model
    if before:
        state = _without_reports(before.state)
        params = growth.grown(state["params"], network, config.seed)
        state["params"] = classifier.with_adapter_params(params, network, config.seed)
    else:
        state = {"params": classifier.initial_params(network, config.seed, weights)}
    model = Trained(
        config=as_json(config),
        network=networks.describe(network),
        names=[*(before.names if before else ()), *added],
        task_sizes=[*sizes],
        temperature=before.temperature if before else config.train.temperature,
        is_calibrated=before.is_calibrated if before else False,
        prior_temperature=before.prior_temperature if before else None,
        former_names=before.former_names if before else {},
        was_trained=before.has_trained if before else False,
        state=state,
    )
    return model, learner


def _refuse_what_cannot_work(model: Trained, learner: Learner, examples: Examples) -> None:
    first, has_own_heads = len(model.names) - model.task_sizes[-1], isinstance(learner, SeqFT)
    if learner.setup.heads[0].can("add"):
        if first and not learner.setup.is_frozen and not model.config["heads"]["carry"]:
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
            model.config["method"],
        )


def _task(model: Trained, examples: Examples) -> Task:
    classes = range(len(model.names) - model.task_sizes[-1], len(model.names))
    earlier = model.state["learned"]["labels"] if "learned" in model.state else examples.labels[:0]
    sizes = np.bincount(np.concatenate([earlier, examples.labels]), minlength=classes.stop)
    names = tuple(map(str, model.names[classes.start :]))
    return Task(
        len(model.task_sizes) - 1, classes, names, examples, examples, tuple(sizes.tolist())
    )


def _with_recalled(model: Trained, learner: Learner, examples: Examples) -> tuple[Task, State]:
    """Returns the task to train on and the state to start from.

    A known class's exemplars move from the memory into the task, to compete with its new images.
    """
    task, state = _task(model, examples), dict(model.state)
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
        return _without_reports(loop.run(state))


def _without_reports(state: State) -> State:
    """Drops what is kept only for a run's report."""
    return {k: entry for k, entry in state.items() if k not in ("diagnosis", "drift", "gallery")}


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


def _identity(model: Trained, examples: Examples) -> str:
    """Digests all that training depends on."""
    config = {key: value for key, value in flatten(model.config).items() if key not in OPERATIONAL}
    digest = hashlib.sha256(repr([config, model.names, model.task_sizes]).encode())
    known = model.state.get("learned", {})
    learned = [known[name] for name in sorted(known) if name not in locations.COLUMNS]
    for rows in (*learned, ledger.digests_of(examples), examples.labels):
        digest.update(rows.tobytes())
    return digest.hexdigest()[:16]
