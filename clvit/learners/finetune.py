"""The two bounds: fine-tuning with no defence against forgetting, and joint training."""

from typing import Any

import numpy as np
from jaxtyping import PyTree

from clvit.data.streams import Batch, Pool
from clvit.data.tasks import Task
from clvit.learners.base import Learner, Setup
from clvit.learners.losses import CrossEntropy, batch_mean
from clvit.training.optimizers import AdamW, Schedule
from clvit.training.phase import Phase, Scalar, Stage, State, Terms


class Finetune(Learner):
    """Trains on each task's images alone, against all classes seen."""

    def __init__(self, setup: Setup):
        self.setup = setup
        self.classification_loss = CrossEntropy(setup.config.train.label_smoothing)
        self.optimizer = AdamW(setup.config.train.weight_decay)
        self.trains = ("*",)

    def learn(self, task: Task) -> list[Stage]:
        train = self.setup.config.train
        epochs = (
            train.epochs if task.index else max(1, round(train.epochs * train.first_task_factor))
        )
        return [
            Phase(
                name="train",
                pool=lambda state: self.pool(task, state),
                sampling=self.setup.sampling(epochs, self.epoch_size(task), train.repeats),
                trains=self.trains,
                loss=self._loss,
                context=lambda state: self.context(task),
                optimizer=self.optimizer,
                schedule=Schedule(train.schedule, train.learning_rate, epochs, train.warmup_epochs),
            )
        ]

    def pool(self, task: Task, state: State) -> Pool:
        """Returns what the task trains on."""
        return Pool.of(task.train)

    def epoch_size(self, task: Task) -> int:
        """Returns the size of a shard of that pool."""
        return len(task.train)

    def context(self, task: Task) -> dict[str, Any]:
        """Returns what the loss needs to know about the task."""
        return {"seen": np.int32(task.classes.stop)}

    def _loss(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        logits, _ = self.setup.model.using(params)(batch["image"], context["seen"], batch["seed"])
        return batch_mean(self.classification_loss(logits, batch["label"]), batch["weight"]), {}


class Joint(Finetune):
    """Learns all classes as one task."""

    def task_sizes(self, sizes: list[int]) -> list[int]:
        return [sum(sizes)]
