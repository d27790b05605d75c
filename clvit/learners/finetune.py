"""The lower and upper baselines: plain fine-tuning, and joint training on all classes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array, Float, PyTree

from clvit.data.streams import Batch, Pool, Sampling
from clvit.data.tasks import Task
from clvit.learners.base import Learner, Setup
from clvit.learners.losses import CrossEntropy, batch_mean
from clvit.learners.optimizers import OPTIMIZERS, Clipped, Schedule
from clvit.models.classifier import Count, Logits, PixelBatch
from clvit.models.layers import ClassAttention, Features, Seeds, Tokens, keep_first
from clvit.training.phase import Phase, Scalar, Stage, State, Terms

BACKBONE_PARAMETERS = {"all": ("encoder/*", "readout/*"), "qkv": ("*/qkv_kernel",)}
LAST_BLOCK_AND_HEAD = ("readout/*", "head/*")


class Finetune(Learner):
    """Trains on each task's images alone, against all classes seen, by the `train` recipe.

    Other learners override its methods, and HC2D builds its phases from them.

    Attributes:
        trains: Path patterns of the parameters to train.
        trains_top: Path patterns of the parameters to train when the encoder is frozen.
        classification_loss: Maps what `outputs` and `targets` return to each example's loss.
    """

    def __init__(self, setup: Setup):
        super().__init__(setup)
        train = setup.config.train
        self.backbone = BACKBONE_PARAMETERS[train.parameters]
        self.trains: tuple[str, ...] = (*self.backbone, "head/*")
        self.trains_top: tuple[str, ...] = LAST_BLOCK_AND_HEAD
        self.classification_loss: Callable[[Any, Any], Float[Array, " batch"]] = CrossEntropy(
            train.label_smoothing, train.temperature
        )
        self.optimizer = OPTIMIZERS[train.optimizer](
            train.weight_decay, head_factor=train.head_rate_factor
        )
        if train.clip_norm:
            self.optimizer = Clipped(self.optimizer, train.clip_norm)

    def learn(self, task: Task) -> list[Stage]:
        # Cross-entropy over one class is constant, so the weight decay would act alone.
        return [self.train_phase(task)] if task.classes.stop > 1 else []

    def train_phase(self, task: Task) -> Phase:
        """Returns the phase in which the task is learned."""
        train = self.setup.config.train
        return Phase(
            name="train",
            pool=lambda state: self.pool(task, state),
            sampling=self.sampling(train.epochs, self.epoch_size(task), train.repeats),
            trains=self.trains,
            loss=self.loss,
            context=lambda state: self.context(task) | self.teachers(state),
            optimizer=self.optimizer,
            schedule=Schedule(
                train.schedule, train.learning_rate, train.epochs, train.warmup_epochs
            ),
        )

    def pool(self, task: Task, state: State) -> Pool:
        """Returns what the task trains on."""
        return Pool.of(task.train)

    def epoch_size(self, task: Task) -> int:
        """Returns the number of examples in one shard of `pool`."""
        return len(task.train)

    def sampling(self, epochs: int, epoch_size: int, repeats: int = 1) -> Sampling:
        """Returns how a phase draws its batches."""
        return Sampling(epochs, epoch_size, self.setup.config.batch_size, repeats)

    def context(self, task: Task) -> dict[str, Any]:
        """Returns what the loss needs to know: the task's index, first class and classes seen."""
        numbers = {"task": task.index, "first": task.classes.start, "seen": task.classes.stop}
        return {name: np.int32(number) for name, number in numbers.items()}

    def class_tokens(self, context: PyTree) -> int:
        """Returns the number of class tokens whose attention `decode` gives."""
        return self.setup.model.class_tokens

    def teachers(self, state: State) -> dict[str, PyTree]:
        """Returns what `train_phase` adds to its context from the state.

        The name "teacher" is for the model as it was before the task.
        """
        return {}

    def teacher_pass(self, context: PyTree, batch: Batch) -> Batch:
        """Runs the teachers on a batch, and returns their outputs as extra fields of the batch."""
        return {}

    def objective(self, outputs: Any, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        """Returns the whole training loss of the model's `outputs`, and terms to log."""
        return self.mean_loss(outputs, context, batch), {}

    def loss(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        """Returns the loss of `train_phase`: the `objective` of the whole model's outputs.

        Override it for a term that needs the parameters, such as a penalty or a replay batch's.
        """
        outputs = self.forward(params, context, batch)
        return self.objective(outputs, context, batch | self.teacher_pass(context, batch))

    def forward(self, params: PyTree, context: PyTree, batch: Batch) -> Any:
        """Returns the model's `outputs` for a batch, in training mode if the batch has seeds."""
        tokens = self.setup.model.using(params).encode(batch["image"], batch.get("seed"))
        return self.decode(params, context, tokens, batch.get("seed"))[0]

    def decode(
        self, params: PyTree, context: PyTree, tokens: Tokens, seeds: Seeds
    ) -> tuple[Any, ClassAttention]:
        """Runs the last block and the head on the encoder's tokens."""
        features, attention = self.setup.model.using(params).readout(tokens, seeds)
        return self.outputs(params, context, features), attention

    def outputs(self, params: PyTree, context: PyTree, features: Features) -> Any:
        """Returns the logits that training sees."""
        return keep_first(self.setup.model.using(params).head(features), context["seen"])

    def logits(self, params: PyTree, images: PixelBatch, seen: Count) -> Logits:
        """Runs a model, such as a teacher, in evaluation mode. Classes from `seen` on get -inf."""
        return self.setup.model.using(params)(images, seen)[0]

    def targets(self, context: PyTree, batch: Batch) -> Any:
        """Returns the targets that `classification_loss` compares `outputs` with."""
        return batch["label"]

    def mean_loss(self, outputs: Any, context: PyTree, batch: Batch) -> Scalar:
        """Returns the batch's classification loss."""
        losses = self.classification_loss(outputs, self.targets(context, batch))
        return batch_mean(losses, batch["weight"])


class Joint(Finetune):
    """Learns all classes as one task."""

    def __init__(self, setup: Setup):
        super().__init__(dataclasses.replace(setup, task_sizes=(sum(setup.task_sizes),)))
