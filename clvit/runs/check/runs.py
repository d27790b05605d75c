"""Assembles a run for `clvit check`, whose other modules see only its tasks and stages."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from ml_collections import ConfigDict

from clvit.config.checks import check
from clvit.data import tasks as splits
from clvit.data.domains import in_each
from clvit.data.examples import Dataset, Examples, split_each_class
from clvit.data.tasks import Task
from clvit.runs import attention_trial
from clvit.runs.plan import make_plan
from clvit.runs.scoring import Scorer
from clvit.storage import store
from clvit.training.device_feeds import Uploads
from clvit.training.engine import Engine
from clvit.training.phase import Phase, Stage, State


@dataclasses.dataclass(frozen=True)
class Run:
    """A run's parts, without its loop and its workdir.

    Attributes:
        config: The run's config.
        dataset: All of the run's images.
        task_sizes: Each task's number of classes.
        stages: Lists each task's stages.
        first_state: Returns the state before the first task.
        engine: Starts the phases.
        score: Evaluates a state on the tasks seen.
        scores_once: Whether a test image goes through the backbone once, not after every task.
    """

    config: ConfigDict
    dataset: Dataset
    task_sizes: tuple[int, ...]
    stages: Callable[[list[Task]], list[list[Stage]]]
    first_state: Callable[[], State]
    engine: Engine
    score: Callable[[State, list[Task]], object]
    scores_once: bool

    @functools.cached_property
    def tasks(self) -> list[Task]:
        return splits.cut(self.dataset, self.task_sizes)

    @functools.cached_property
    def phases(self) -> list[dict[str, Phase]]:
        """Each task's phases on all its images, by name."""
        return [
            {stage.name: stage for stage in stages if isinstance(stage, Phase)}
            for stages in self.stages(self.tasks)
        ]


def open_run(config: ConfigDict) -> Run:
    """Checks `config`, fetches its data and weights, and chooses the attention as a run would."""
    check(config)
    plan = make_plan(config)
    if attention_trial.is_possible(plan.setup) and attention_trial.prefers_fused(
        plan.setup, plan.initial_params(), plan.dataset.train
    ):
        plan = plan.with_fused_attention()
    setup = plan.setup
    return Run(
        config,
        plan.dataset,
        setup.task_sizes,
        plan.stages,
        lambda: {"params": plan.initial_params()},
        setup.engine(),
        Scorer(setup).score,
        setup.is_frozen,
    )


def sample(run: Run, per_class: int) -> Dataset:
    """Returns at most that many of each class's training images, and of its test images."""
    names = run.dataset.class_names

    def part(examples: Examples) -> Examples:
        return split_each_class(examples, names, lambda size: per_class, "check")[0]

    return in_each(run.dataset, lambda one: Dataset(names, part(one.train), part(one.test)))


def for_sample(engine: Engine, scale: float, device_bytes: float) -> Engine:
    """Returns an engine that caches a pool only if a pool `scale` times as large would fit."""
    return dataclasses.replace(
        engine, token_cache_mb=engine.token_cache_mb / scale, uploads=Uploads(device_bytes / scale)
    )


def save(state: State) -> None:
    """Writes `state` as a run would, to a folder that is then removed."""
    with tempfile.TemporaryDirectory() as folder:
        store.Store(Path(folder)).commit({}, state)


def saved_and_restored(state: State) -> State:
    """Returns `state` as a run that resumes would read it."""
    with tempfile.TemporaryDirectory() as folder:
        store.Store(Path(folder)).commit({}, state)
        reader = store.Store(Path(folder))
        return reader.arrays(reader.record() or {})
