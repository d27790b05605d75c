"""All that a check knows of how a run is put together. The rest of it sees tasks and stages."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from ml_collections import ConfigDict

from clvit import store
from clvit.config.checks import check
from clvit.data import tasks as splits
from clvit.data.examples import Dataset
from clvit.data.tasks import Task
from clvit.plan import make_plan
from clvit.scoring import Scorer
from clvit.training.engine import Engine
from clvit.training.phase import Stage, State


@dataclasses.dataclass(frozen=True)
class Run:
    """A run's parts, without its loop and its workdir.

    Attributes:
        dataset: All its images.
        task_sizes: Each task's number of classes.
        stages: Lists each task's stages.
        first_state: Returns the state before the first task.
        engine: Starts the phases.
        score: Evaluates a state on the tasks seen.
        scores_once: Whether a test image goes through the backbone once, not after every task.
    """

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


def open_run(config: ConfigDict) -> Run:
    """Checks `config`, and fetches its data and weights if need be."""
    check(config)
    plan = make_plan(config)
    setup = plan.setup
    return Run(
        plan.dataset,
        setup.task_sizes,
        plan.stages,
        lambda: {"params": plan.initial_params()},
        setup.engine(),
        Scorer(setup).score,
        setup.is_frozen,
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
