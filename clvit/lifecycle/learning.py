"""Teaches a model the new images in a folder, as one more task."""

import dataclasses
import hashlib
import logging
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from clvit import files, heads
from clvit.config.loading import OPERATIONAL, as_json, flatten
from clvit.data import images, labelled
from clvit.data.examples import Dataset, Examples, split_each_class
from clvit.data.tasks import Task, cached
from clvit.errors import UserError
from clvit.heads import stages
from clvit.learners import memory
from clvit.learners.base import Learner, Setup
from clvit.learners.finetune import Finetune, Joint
from clvit.learners.methods import make_learner
from clvit.learners.task_heads import SeqFT
from clvit.lifecycle import calibration, growth, ledger
from clvit.lifecycle.predictor import backbone_of
from clvit.lifecycle.saved import Trained
from clvit.lifecycle.scores import Scores
from clvit.models import classifier, networks, pretrained
from clvit.training import devices, progress
from clvit.training.checkpoints import Checkpoints, Record
from clvit.training.loop import Loop
from clvit.training.phase import Phase, State
from clvit.training.surveys import sharing_passes

log = logging.getLogger(__name__)

_MOST_HELD_OUT = 20  # Of one class, in one addition.


def learn(
    before: Trained | None, config: ConfigDict, new: labelled.Classes, scratch: Path
) -> tuple[Trained, Scores | None]:
    """Returns the model with the `new` images, and its scores on images that it held out.

    Training saves under `scratch`, and goes on from there if it is asked for the same again.
    """
    model, learner = _with_room(before, config, [*new])
    first_columns = [
        name if model.columns.get(name or "") == k else None for k, name in enumerate(model.names)
    ]
    examples = labelled.as_examples(new, first_columns, images.Decoding.of(config))
    _refuse_what_cannot_work(model, learner, examples)
    trains = any(isinstance(stage, Phase) for stage in learner.stages(_task(model, examples)))
    is_closed_form = config.head in heads.CLOSED_FORM
    # What nothing trains on needs no holding out: a closed-form head is cross-validated.
    held_out, taught = examples, examples
    if trains or not is_closed_form:
        labels = [str(name) for name in model.names]
        held_out, taught = split_each_class(
            examples, labels, lambda size: min(size // 5, _MOST_HELD_OUT), "held out"
        )
    state = _trained(model, learner, taught, scratch)
    model = dataclasses.replace(model, state=ledger.with_images(state, examples))
    if trains and not learner.setup.is_frozen and not (is_closed_form and config.heads.carry):
        model = calibration.without_probes(model)  # They belong to the backbone as it was.
    model = _with_head(model, examples if is_closed_form else taught, held_out)
    if config.head == "refined":
        model = _refined(model, has_untrained_column=model.task_sizes[-1] == 1 and not trains)
    return calibration.calibrated(model)


def _with_room(
    before: Trained | None, config: ConfigDict, names: list[str]
) -> tuple[Trained, Learner]:
    """Returns the model with columns for those of `names` that are new, and its learner."""
    added = [name for name in names if not before or name not in before.columns]
    sizes, weights = (*(before.task_sizes if before else ()), len(added)), None
    columns = 1 << (sum(sizes) - 1).bit_length()  # Doubling keeps compiled steps of use for longer.
    if before:
        plain: networks.Network = before.network | {
            "columns": max(columns, before.network["columns"]),
            "task_tokens": [],
        }
        network = networks.build(plain, config.precision)
    else:
        if config.model.weights:
            weights = pretrained.load(config.model.weights, config.model.image_size)
        dtype = jnp.dtype(networks.resolve_precision(config.precision))
        network = classifier.build(config.model, columns, dtype, weights)
    network = networks.for_training(network, config)
    learner = make_learner(Setup(config, network, sizes))
    network = learner.setup.model
    if before:
        state = _without_reports(before.state)
        state["params"] = growth.grown(state["params"], network, config.seed)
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
        state=state,
    )
    return model, learner


def _refuse_what_cannot_work(model: Trained, learner: Learner, examples: Examples) -> None:
    first, has_own_heads = len(model.names) - model.task_sizes[-1], isinstance(learner, SeqFT)
    if model.config["head"] != heads.TRAINED_HEAD:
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


def _trained(model: Trained, learner: Learner, examples: Examples, scratch: Path) -> State:
    """Runs the learner's stages."""
    config, state = learner.setup.config, dict(model.state)
    if not learner.stages(task := _task(model, examples)):
        return state
    examples = cached(
        Dataset((), examples, examples.take(np.arange(0))), config.data.cache_mb
    ).train
    folder = scratch / _identity(model, examples)
    if "memory" in state:  # A known class's exemplars compete with its new images.
        kept, recalled = memory.without(state.pop("memory"), np.unique(examples.labels))
        state |= {"memory": kept} if kept else {}
        examples = Examples.joined([examples, recalled])
    task = dataclasses.replace(task, train=examples, test=examples)

    for other in scratch.iterdir() if scratch.exists() else ():
        if other != folder:
            files.remove_tree(other)
    checkpoints, restored = _last_attempt(folder)
    record, state = restored or (Record(task=task.index), state)
    evaluator, carry = learner.setup.evaluator, calibration.with_carried_probes
    own = stages.around(learner.stages(task), config, evaluator, task, carry)
    all_stages = [*([] for _ in range(task.index)), sharing_passes(own)]
    loop = Loop(all_stages, learner.setup.engine(), checkpoints, config.checkpoint_seconds, record)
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
        files.remove_tree(folder)
        checkpoints, restored = Checkpoints(folder), None
    if restored:
        log.info("Going on from where the last attempt stopped.")
    with files.writing_to(folder):
        return checkpoints, restored


def _identity(model: Trained, examples: Examples) -> str:
    """Digests all that training depends on."""
    config = {key: value for key, value in flatten(model.config).items() if key not in OPERATIONAL}
    digest = hashlib.sha256(repr([config, model.names, model.task_sizes]).encode())
    learned = model.state.get("learned", {}).values()
    for rows in (*learned, ledger.digests_of(examples), examples.labels):
        digest.update(rows.tobytes())
    return digest.hexdigest()[:16]


def _with_head(model: Trained, counted: Examples, held_out: Examples) -> Trained:
    """Adds `counted` to the head's statistics, and `held_out` to the probes."""
    head, state, width = model.config["head"], model.state, model.network["spec"]["width"]
    if head != heads.TRAINED_HEAD:
        embeddings = _embeddings(model, counted)
        state = stages.with_images(state, embeddings[:, :width], counted.labels, [head])
    if len(held_out):
        if held_out is not counted:
            embeddings = _embeddings(model, held_out)
        # Of DyTox's task tokens, a closed-form head reads the first.
        rows = embeddings[:, :width] if head in heads.CLOSED_FORM else embeddings
        state = calibration.with_probes(state, rows, held_out.labels, ledger.digests_of(held_out))
    return dataclasses.replace(model, state=state)


def _refined(model: Trained, has_untrained_column: bool) -> Trained:
    state = model.state
    if has_untrained_column:
        state = growth.with_column_from_mean(state, len(model.names) - 1)
    head = stages.fit("refined", state, model.recipe(), len(model.task_sizes))
    return dataclasses.replace(model, state=state | {"heads": {"refined": head}})


def _embeddings(model: Trained, examples: Examples) -> np.ndarray:
    backbone = backbone_of(model)
    stream = backbone.stream(
        range(len(examples)), lambda i: backbone.transform.plain(examples.read(i))
    )
    return np.stack([embedding for _, embedding in progress.counted(stream, len(examples))])
