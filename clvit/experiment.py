"""Puts a run together from its config: data, model, learner, loop and results."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from clu import parameter_overview
from ml_collections import ConfigDict
from tensorboardX import SummaryWriter

from clvit import files
from clvit import workdir as workdirs
from clvit.config.checks import check
from clvit.data import tasks as splits
from clvit.data.examples import Dataset
from clvit.data.transforms import Transform
from clvit.learners import METHODS, Learner, Setup
from clvit.models import classifier
from clvit.reports import results
from clvit.training import devices
from clvit.training.checkpoints import Checkpoints, Record
from clvit.training.engine import Engine
from clvit.training.evaluation import Evaluator
from clvit.training.loop import Loop

log = logging.getLogger(__name__)


def prepare(config: ConfigDict) -> None:
    """Fetches and prepares all that `config` needs, after which a run needs no network."""
    check(config)
    _plan(config)


def run(config: ConfigDict, workdir: Path, advice: str = "") -> dict[str, Any]:
    """Trains, or goes on from the last save in `workdir`, and returns what `results.json` holds.

    `advice` is shown with the first estimate of the time left.
    """
    check(config)
    precision = devices.resolve_precision(config.precision)
    log.info("Running %s on %s in %s.", config.method, devices.describe(), precision)
    workdirs.refuse_other_config(workdir, config)
    if (workdir / "record.json").exists() and (workdir / "results.json").exists():
        log.info("%s is finished, so nothing is trained.", workdir)
        return files.read_json(workdir / "results.json")

    dataset, sizes, setup, learner = _plan(config)
    # An accelerator rounds the inputs of a float32 product unless it is told not to.
    products = jax.default_matmul_precision("highest" if precision == "float32" else None)
    with workdirs.claim(workdir), products:
        workdirs.refuse_other_config(
            workdir, config
        )  # Another run may have come and gone meanwhile.
        outcome = _train(
            splits.cached(dataset, config.data.cache_mb), sizes, setup, learner, workdir, advice
        )
        files.write_json(workdir / "results.json", outcome)
    return outcome


def _plan(config: ConfigDict) -> tuple[Dataset, list[int], Setup, Learner]:
    data = config.data
    dataset = splits.open_dataset(config)
    num_classes = len(dataset.class_names)
    model = classifier.build(
        config.model, num_classes, jnp.dtype(devices.resolve_precision(config.precision))
    )
    transform = Transform(model.image_size, **config.augment)
    setup = Setup(config, model, Evaluator(model, transform, config.batch_size))
    learner = (config.learner or METHODS[config.method])(setup)
    sizes = learner.task_sizes(
        splits.task_sizes(num_classes, data.num_tasks, data.first_task_size, data.task_sizes)
    )
    for task in splits.cut(
        dataset, sizes
    ):  # What cannot be done is refused before images are read.
        learner.stages(task)
    log.info(
        "%s: %d classes in %d task(s), %s training and %s %s images.",
        data.source,
        num_classes,
        len(sizes),
        f"{len(dataset.train):,}",
        f"{len(dataset.test):,}",
        data.split,
    )
    return dataset, sizes, setup, learner


def _train(
    dataset: Dataset, sizes: list[int], setup: Setup, learner: Learner, workdir: Path, advice: str
) -> dict[str, Any]:
    config, tasks, checkpoints = setup.config, splits.cut(dataset, sizes), Checkpoints(workdir)
    if saved := checkpoints.restore():
        record, state = saved
        record.resumes += 1
        log.info("Resuming %s after %d of %d tasks.", workdir, record.task, len(tasks))
    else:
        record, state = Record(), {"params": classifier.initial_params(setup.model, config.seed)}
        (workdir / "results.json").unlink(missing_ok=True)
        overview = parameter_overview.get_parameter_overview(state["params"], include_stats=False)
        (workdir / "parameters.txt").write_text(f"{overview}\n", encoding="utf-8")
    workdirs.describe_run(
        workdir, config, devices.describe(), devices.resolve_precision(config.precision)
    )
    log.info(
        "The model has %s parameters.", f"{parameter_overview.count_parameters(state['params']):,}"
    )

    engine = Engine(
        config.seed, setup.evaluator.transform, config.data.workers, config.data.token_cache_mb
    )
    stages = [learner.stages(task) for task in tasks]
    with contextlib.closing(SummaryWriter(str(workdir.absolute() / "events"))) as writer:
        loop = Loop(
            tasks,
            stages,
            engine,
            setup.evaluator,
            checkpoints,
            config.checkpoint_seconds,
            writer,
            record,
        )
        state = loop.run(state, advice)
    return results.collect(config, tasks, record, state)
