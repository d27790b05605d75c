"""The interface of a learner, and the `Setup` that it is built from."""

import abc
import dataclasses
import functools
import math

import jax
import numpy as np
from ml_collections import ConfigDict

from clvit import heads
from clvit.data.augment.transforms import Transform
from clvit.data.examples import Examples
from clvit.data.images.decoder import Decoding
from clvit.data.streams import Pool
from clvit.data.tasks import Task
from clvit.heads.base import Head
from clvit.inference.evaluator import Evaluator
from clvit.inference.feature_cache import FeatureCache
from clvit.models import networks
from clvit.models.classifier import Classifier
from clvit.training.device_feeds import Uploads
from clvit.training.engine import Engine
from clvit.training.phase import Stage, State

MEASURES = ("diagnosis", "drift", "flops", "gallery")  # Only a run's report reads these entries.
_WITHOUT_IMAGES = ("params", "statistics", "heads", "unaveraged", *MEASURES)


@dataclasses.dataclass(frozen=True)
class Setup:
    """What every learner is made from: the config, the model, and each task's number of classes.

    A learner that never changes the backbone sets `is_frozen`, and its features are then reused.
    `on_runtime` embeds as `predict` does. That changes the rounding, so benchmark runs leave it
    off.
    """

    config: ConfigDict
    model: Classifier
    task_sizes: tuple[int, ...]
    is_frozen: bool = False
    on_runtime: bool = False

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        """Runs the model without training it."""
        transform = Transform(self.model.image_size, **self.config.augment)
        piece = math.ceil(self.config.batch_size / self.config.micro_batches)
        megabytes = self.config.data.feature_cache_mb if self.is_frozen else 0
        cache = FeatureCache(megabytes, Decoding.of(self.config)) if megabytes else None
        joins = self.config.data.cache_joined
        return Evaluator(self.model, transform, piece, cache, self.on_runtime, joins)

    @functools.cached_property
    def heads(self) -> list[Head]:
        """The classifier heads, starting with `config.head`."""
        return heads.build(self.config, networks.describe(self.model))

    def has_frozen(self, tasks_done: int) -> bool:
        """Whether `train.freeze_after` has ended all training once so many tasks are learned."""
        return 0 < self.config.train.freeze_after <= tasks_done

    def engine(self) -> Engine:
        """Returns an engine for the learner's phases."""
        config, data = self.config, self.config.data
        transform = self.evaluator.transform
        return Engine(
            config.seed,
            transform,
            data.workers,
            data.token_cache_mb,
            config.micro_batches,
            config.measure.flops,
            Uploads.within(data.device_memory_fraction),
        )


class Learner(abc.ABC):
    """Lists the stages of each task. It holds no state: stages take the run's and return it.

    The stages of all tasks are listed before any runs, and again on resuming. The run follows the
    learner's `setup`, so a learner may replace the model or the tasks in the one that it is given.
    """

    def __init__(self, setup: Setup):
        self.setup = setup

    def as_trained(self, task: Task) -> Task:
        """Returns the task with `classes` set to the columns that its training initialises."""
        return task

    def as_staged(self, task: Task) -> Task:
        """Returns the task as `prepare`, `learn` and `retain` are to see it."""
        return task

    def prepare(self, task: Task) -> list[Stage]:
        """Returns the stages that make room for the task's classes."""
        return []

    @abc.abstractmethod
    def learn(self, task: Task) -> list[Stage]:
        """Returns the stages that train on the task."""

    def retain(self, task: Task) -> list[Stage]:
        """Returns the stages after training, which store what later tasks need."""
        return []

    def stages(self, task: Task) -> list[Stage]:
        """Returns all stages of the task, in order."""
        if self.setup.has_frozen(task.index):
            return []
        task = self.as_staged(task)
        return [*self.prepare(task), *self.learn(task), *self.retain(task)]

    def for_report(self, state: State) -> dict[str, np.ndarray]:
        """Returns arrays of the final state that a run's report can draw."""
        return {}

    def stored_images(self, state: State) -> int | None:
        """Returns how many training images the final state keeps, or None if that is unknown.

        It counts the replay memory. Whatever else a config's own learner keeps might be images, or
        their positions in the data, so such a learner has to override this to get a count.
        """
        rest = {name: entry for name, entry in state.items() if name not in _WITHOUT_IMAGES}
        count = len(rest.pop("memory")["labels"]) if "pixels" in rest.get("memory", ()) else 0
        if not self.setup.config.learner:
            return count
        shapes = jax.tree.map(np.shape, state["params"])  # Those of a teacher, or of an importance.
        has_others = any(jax.tree.map(np.shape, entry) != shapes for entry in rest.values())
        has_data = any(map(_may_hold_images, jax.tree.leaves(vars(self))))
        return None if has_others or has_data else count


def _may_hold_images(value: object) -> bool:
    return isinstance(value, Examples | Pool | Task) or getattr(value, "ndim", 0) > 2
