"""Learners that train a separate head for each task: Seq-FT, and its frozen-backbone variant.

Seq-FT can predict with averaged weights. Between tasks, the state's "params" then holds the average
and "unaveraged" the trained weights. During a task, "params" holds the trained weights and
"averaged" the average.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import Array, Int, PyTree

from clvit.data.examples import Examples
from clvit.data.streams import Batch, Pool, seed_for
from clvit.data.tasks import Task
from clvit.learners import slots
from clvit.learners.base import Setup
from clvit.learners.finetune import Finetune
from clvit.models.classifier import Logits, fresh_linear
from clvit.models.layers import Features, keep_first
from clvit.training.phase import FrozenPass, Phase, Scalar, Stage, State, Terms, Update
from clvit.training.step import join_params, split_params


class SeqFT(Finetune):
    """Sequential fine-tuning: trains the backbone and a new head per task, and so forgets.

    The new head trains in a slot. If `average.floor` is below 1, the model predicts with the
    average of the weights after each task.
    """

    def __init__(self, setup: Setup):
        super().__init__(setup)
        self.trains = (*self.backbone, slots.PARAMETERS)
        self.trains_top = ("readout/*", slots.PARAMETERS)

    def as_staged(self, task: Task) -> Task:
        if task.domain:  # All domains have the same classes, and so one head.
            task = dataclasses.replace(task, classes=range(task.classes.stop))
        return self.as_trained(task)

    def as_trained(self, task: Task) -> Task:
        if len(task.classes) == 1 and self.setup.config.train.lone_class:
            # Train all columns: `train.head_start` fills the old ones from their statistics.
            return dataclasses.replace(task, classes=range(task.classes.stop))
        return task

    def prepare(self, task: Task) -> list[Stage]:
        begin = Update("open slot", functools.partial(self._begin, task))
        return [begin] if self.trains_on(task) else []

    def learn(self, task: Task) -> list[Stage]:
        return [self.train_phase(task)] if self.trains_on(task) else []

    def retain(self, task: Task) -> list[Stage]:
        end = Update("close slot", functools.partial(self._end, task))
        return [end] if self.trains_on(task) else []

    def trains_on(self, task: Task) -> bool:
        """Whether the task has anything to train."""
        # A head over one class has no gradient. Adam would be left with the L2 term, and would
        # shrink every weight at its full rate.
        return len(task.classes) > 1

    def pool(self, task: Task, state: State) -> Pool:
        # New images of an earlier class have no column in this task's head.
        return Pool.of(task.train.of_classes(task.classes))

    def epoch_size(self, task: Task) -> int:
        return len(task.train.of_classes(task.classes))

    def outputs(self, params: PyTree, context: PyTree, features: Features) -> Logits:
        inputs, slot = self.setup.model.using(params).head.inputs(features), params["slot"]
        # It may start as a discriminant, whose logits are small differences of large sums.
        logits = jnp.dot(inputs, slot["kernel"], precision="highest") + slot["bias"][None]
        return keep_first(logits, context["seen"] - context["first"])

    def targets(self, context: PyTree, batch: Batch) -> Int[Array, " batch"]:
        return batch["label"] - context["first"]

    def _begin(self, task: Task, state: State) -> State:
        state = self._open_slot(task, state)
        if self.setup.config.average.floor < 1:
            return swap_in_unaveraged(self.backbone, state)
        return drop_unaveraged(state)

    def _end(self, task: Task, state: State) -> State:
        state, average = _close_slot(task, state), self.setup.config.average
        if average.floor == 1:
            return state
        # The count includes tasks that trained nothing, since they kept the average.
        by_images = sum(task.class_sizes) / self.epoch_size(task)
        count = by_images if average.by_images else task.index + 1
        return update_average(self.backbone, count, average.floor, state)

    def _open_slot(self, task: Task, state: State) -> State:
        columns = 1 << (len(task.classes) - 1).bit_length()  # Few sizes mean few compilations.
        rng = np.random.default_rng(seed_for(self.setup.config.seed, task.index, "slot"))
        slot = fresh_linear(rng, self.setup.model.head.width, columns)
        if self.setup.config.train.head_start != "random" or (task.domain and task.index):
            for name, leaf in state["params"]["head"]["linear"].items():
                slot[name][..., : len(task.classes)] = leaf[..., task.classes]
        return slots.opened(state, slot)


class Frozen(SeqFT):
    """Never changes the backbone. It trains the last layer only if a classifier head needs it."""

    def __init__(self, setup: Setup):
        super().__init__(dataclasses.replace(setup, is_frozen=True))
        self.trains = (slots.PARAMETERS,)

    def trains_on(self, task: Task) -> bool:
        is_used = not all(head.can("solve") for head in self.setup.heads)
        return is_used and super().trains_on(task)

    def train_phase(self, task: Task) -> Phase:
        config = self.setup.config
        is_cached = (
            config.data.feature_cache_mb and config.model.weights and config.frozen.views == 1
        )
        table = self._cached if is_cached and self.setup.evaluator.transform.is_plain else None
        features = FrozenPass("features", self._features, config.frozen.views, table)
        return dataclasses.replace(super().train_phase(task), frozen_pass=features)

    def loss(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        return self.mean_loss(self.outputs(params, context, batch["features"]), context, batch), {}

    def _begin(self, task: Task, state: State) -> State:
        return self._open_slot(task, state)

    def _end(self, task: Task, state: State) -> State:
        return _close_slot(task, state)

    def _features(self, params: PyTree, context: PyTree, batch: Batch) -> Batch:
        return {"features": self.setup.model.using(params).features(batch["image"])}

    def _cached(self, params: PyTree, examples: Examples) -> Batch:
        evaluator = self.setup.evaluator
        # The cache is keyed by the parameters, so leave out the slot, which differs per task.
        embeddings = evaluator.collect(evaluator.embed, (slots.without(params),), examples)
        return {"features": embeddings[None, :, : self.setup.model.head.width]}


def _close_slot(task: Task, state: State) -> State:
    return slots.closed(state, slots.head_columns("", task.classes.start, len(task.classes)))


def running_average(average: PyTree, newest: PyTree, count: float, floor: float) -> PyTree:
    """Returns average + (newest - average) * max(floor, 1 / count)."""
    share = np.float32(max(floor, 1 / count))
    return jax.tree.map(lambda old, new: old + share * (new - old), average, newest)


def swap_in_unaveraged(trains: tuple[str, ...], state: State) -> State:
    """Before a task: restores the "unaveraged" weights, and moves the average to "averaged"."""
    state = dict(state)
    average, rest = split_params(state["params"], trains)
    left = traverse_util.flatten_dict(state.pop("unaveraged", {}), sep="/")
    newest = {path: left.get(path, leaf) for path, leaf in average.items()}
    return state | {"params": join_params(newest, rest), "averaged": join_params(average, {})}


def update_average(trains: tuple[str, ...], count: float, floor: float, state: State) -> State:
    """After a task: updates the average, puts it in "params", and keeps "unaveraged" too."""
    state = dict(state)
    newest, rest = split_params(state["params"], trains)
    average = running_average(split_params(state.pop("averaged"), trains)[0], newest, count, floor)
    return state | {"params": join_params(average, rest), "unaveraged": join_params(newest, {})}


def drop_unaveraged(state: State) -> State:
    """Drops the unaveraged weights, so that training continues from the average."""
    return {name: entry for name, entry in state.items() if name != "unaveraged"}
