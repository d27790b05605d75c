"""The two bounds: fine-tuning with no defence against forgetting, and joint training."""

from typing import Any

import numpy as np
from jaxtyping import PyTree

from clvit.data.streams import Batch, Pool
from clvit.data.tasks import Task
from clvit.learners.base import Learner, Setup
from clvit.learners.losses import CrossEntropy, batch_mean
from clvit.training.optimizers import Adam, Schedule
from clvit.training.phase import Phase, Scalar, Stage, State, Terms

BACKBONE_PARAMETERS = {"all": ("encoder/*", "readout/*"), "qkv": ("*/qkv_kernel",)}


class Finetune(Learner):
    """Trains on each task's images alone, against all classes seen, by the `train` recipe."""

    def __init__(self, setup: Setup):
        self.setup, train = setup, setup.config.train
        self.classification_loss = CrossEntropy(train.label_smoothing, train.temperature)
        self.optimizer = Adam(
            train.weight_decay, train.optimizer == "adamw", train.head_rate_factor
        )
        self.backbone = BACKBONE_PARAMETERS[train.parameters]
        self.trains = (*self.backbone, "head/*")

    def learn(self, task: Task) -> list[Stage]:
        # Cross-entropy over one class is constant, so the weight decay would act alone.
        return [self.train_phase(task)] if task.classes.stop > 1 else []

    def train_phase(self, task: Task) -> Phase:
        """Returns the phase in which the task is learned."""
        train = self.setup.config.train
        return Phase(
            name="train",
            pool=lambda state: self.pool(task, state),
            sampling=self.setup.sampling(train.epochs, self.epoch_size(task), train.repeats),
            trains=self.trains,
            loss=self.loss,
            context=lambda state: self.context(task),
            optimizer=self.optimizer,
            schedule=Schedule(
                train.schedule, train.learning_rate, train.epochs, train.warmup_epochs
            ),
        )

    def pool(self, task: Task, state: State) -> Pool:
        """Returns what the task trains on."""
        return Pool.of(task.train)

    def epoch_size(self, task: Task) -> int:
        """Returns the size of a shard of that pool."""
        return len(task.train)

    def context(self, task: Task) -> dict[str, Any]:
        """Returns what the loss needs to know about the task."""
        return {"seen": np.int32(task.classes.stop)}

    def loss(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        """Returns the phase's loss."""
        logits, _ = self.setup.model.using(params)(batch["image"], context["seen"], batch["seed"])
        return batch_mean(self.classification_loss(logits, batch["label"]), batch["weight"]), {}


class Joint(Finetune):
    """Learns all classes as one task."""

    def task_sizes(self, sizes: list[int]) -> list[int]:
        return [sum(sizes)]
