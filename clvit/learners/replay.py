"""Experience replay, which the HC2D paper calls Base."""

import dataclasses
import functools

import numpy as np
from jaxtyping import PyTree

from clvit.data.examples import Examples
from clvit.data.streams import Batch, Pool, example_seeds, seed_for
from clvit.data.tasks import Task
from clvit.errors import UserError
from clvit.learners import memory
from clvit.learners.base import Setup
from clvit.learners.finetune import LAST_BLOCK_AND_HEAD, Finetune
from clvit.learners.optimizers import Schedule
from clvit.training.phase import FrozenPass, Phase, Scalar, Stage, State, Terms, Update


class Replay(Finetune):
    """Trains on new images and the memory, updates the memory, then fine-tunes on it alone.

    Attributes:
        balances: False for a method that corrects the bias towards new classes in another way.
        replay_batches: If it has names, the exemplars are not mixed with the task's images. From
            the second task on, each batch then holds a batch of exemplars under each name, which
            is of its own size and is drawn and augmented anew.
        replays_new_classes: Whether those batches also draw from the task's own images. A random
            sample of each new class then stands in for its exemplars, which are herded later.
    """

    balances = True
    replay_batches: tuple[str, ...] = ()
    replays_new_classes = False

    def __init__(self, setup: Setup):
        super().__init__(setup)
        options = setup.config.memory
        self.memory = memory.Memory(options.size, options.shards, options.per_class)
        memory.check_names(self.replay_batches)
        if self.replay_batches and not self.memory:
            raise UserError(
                f"{type(self).__name__} replays stored images. Set memory.size above 0."
            )

    def train_phase(self, task: Task) -> Phase:
        phase = super().train_phase(task)
        if not (self.replay_batches and task.index):
            return phase

        def pool(state: State) -> Pool:
            stored = state.get("memory")
            if self.replays_new_classes:
                stored = self._updated_memory(task, state, herds=False)
            return memory.replay_pool(task.train, stored, self.replay_batches)

        sampling = dataclasses.replace(phase.sampling, epoch_size=len(task.train))
        return dataclasses.replace(phase, pool=pool, sampling=sampling)

    def pool(self, task: Task, state: State) -> Pool:
        return memory.mixed_pool(task.train, state.get("memory"))

    def epoch_size(self, task: Task) -> int:
        return len(task.train) + self.memory.shard_size(task.earlier_sizes)

    def retain(self, task: Task) -> list[Stage]:
        if not self.memory:
            return []
        if not self.memory.quota(task.classes.stop):
            raise UserError(
                f"memory.size={self.memory.size} cannot hold {task.classes.stop} classes in "
                f"{self.memory.shards} shard(s). Raise it, or set it to 0 for no memory."
            )
        stages: list[Stage] = [Update("memory", functools.partial(self._update_memory, task))]
        if task.index and self.balances and self.setup.config.balance.epochs:
            stages.append(self.balance_phase(task))
        return stages

    def exemplar_arrays(self, params: PyTree, context: PyTree, batch: Batch) -> Batch:
        """Returns arrays to store with a batch of new exemplars, each with a row for each image.

        The images are not augmented. Later batches have these fields, with 0 for a new image.
        """
        return {}

    def herding_features(self, task: Task, features: np.ndarray) -> np.ndarray:
        """Returns the part of the backbone's output by which exemplars are chosen."""
        return features

    def _update_memory(self, task: Task, state: State) -> State:
        return state | {"memory": self._updated_memory(task, state, herds=True)}

    def _updated_memory(self, task: Task, state: State, herds: bool) -> memory.Stored:
        def features(shard: int) -> PyTree:
            # Each shard herds its own augmented views, which is all that makes shards differ.
            seed = seed_for(self.setup.config.seed, task.index, "herding", shard)
            seeds = example_seeds(seed, len(task.train))
            rows = self.setup.evaluator.augmented_features(state["params"], task.train, seeds)
            return self.herding_features(task, rows)

        def arrays(exemplars: Examples) -> Batch:
            if type(self).exemplar_arrays is Replay.exemplar_arrays:  # There is no pass to make.
                return {}
            arguments = state["params"], self.context(task)
            found = self.setup.evaluator.collect(self.exemplar_arrays, arguments, exemplars)
            memory.check_names([*found, *self.replay_batches])
            return found

        return self.memory.update(
            state.get("memory"),
            task.train,
            features if herds else None,
            task.index + 1,
            arrays,
            seed_for(self.setup.config.seed, task.index, "exemplars"),
        )

    def balance_phase(self, task: Task) -> Phase:
        """Returns the phase that trains the top of the model on the memory alone."""
        balance = self.setup.config.balance
        size = self.memory.shards * self.memory.shard_size(task.class_sizes)
        pool, sampling = memory.balanced_pool, self.sampling(balance.epochs, size)
        if balance.order == "by_class":  # DyTox's program also drops the last, partial batch.
            whole_batches = size - size % sampling.batch_size or size
            pool = memory.pool_by_class
            sampling = dataclasses.replace(sampling, epoch_size=whole_batches, shuffle=False)
        return Phase(
            name="balance",
            pool=lambda state: pool(state["memory"]),
            sampling=sampling,
            trains=LAST_BLOCK_AND_HEAD,
            loss=self._balance_loss,
            context=lambda state: self.context(task),
            optimizer=self.optimizer,
            schedule=Schedule(balance.schedule, balance.learning_rate, balance.epochs),
            frozen_pass=FrozenPass("balance", self._encode, balance.views),
        )

    def _encode(self, params: PyTree, context: PyTree, batch: Batch) -> Batch:
        return {"image": self.setup.model.using(params).encode(batch["image"])}

    def _balance_loss(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        outputs, _ = self.decode(params, context, batch["image"], batch["seed"])
        return self.mean_loss(outputs, context, batch), {}
