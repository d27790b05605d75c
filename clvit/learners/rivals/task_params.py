"""The base of the methods that freeze the backbone and train a few parameters per task."""

import abc
import functools
from collections.abc import Mapping

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import ArrayLike, PyTree

from clvit.data.streams import Batch, seed_for
from clvit.data.tasks import Task
from clvit.errors import UserError
from clvit.learners import slots
from clvit.learners.base import Setup
from clvit.learners.task_heads import SeqFT
from clvit.training.phase import Scalar, State, Terms

OWN = "own/*"


class TaskParamsLearner(SeqFT):
    """Seq-FT that trains only a task's extra parameters, `params["own"]`, and its head.

    `merged_params` merges them into the model at every step, and for good when the task ends. So
    the optimiser never sees earlier tasks' parameters, and predicting does not need the learner.
    """

    def __init__(self, setup: Setup):
        super().__init__(setup)
        if not setup.model.qkv_kernels:
            raise UserError(
                f"method={setup.config.method} needs a pretrained ViT. Set model.weights."
            )
        self.trains = (OWN, slots.PARAMETERS)
        self.spec = setup.model.encoder.spec
        self._compiled_merge = jax.jit(self.merged_params)

    @abc.abstractmethod
    def init_task_params(
        self, task: Task, state: State, rng: np.random.Generator
    ) -> tuple[State, PyTree]:
        """Returns the state that the task starts from, and the initial `params["own"]`."""

    @abc.abstractmethod
    def merged_params(self, params: PyTree, context: PyTree) -> PyTree:
        """Returns `params` with `params["own"]` merged into the model's parameters."""

    def keep_task_params(self, task: Task, state: State, task_params: PyTree) -> State:
        """Stores what later tasks need of the task's trained parameters."""
        return state

    def loss(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        return super().loss(self.merged_params(params, context), context, batch)

    def _begin(self, task: Task, state: State) -> State:
        rng = np.random.default_rng(seed_for(self.setup.config.seed, task.index, "own"))
        state, task_params = self.init_task_params(task, state, rng)
        task_params = jax.tree.map(functools.partial(np.asarray, dtype=np.float32), task_params)
        return self._open_slot(task, state | {"params": state["params"] | {"own": task_params}})

    def _end(self, task: Task, state: State) -> State:
        context = self.context(task) | self.teachers(state)
        with jax.default_matmul_precision("highest"):
            params = jax.device_get(self._compiled_merge(state["params"], context))
        task_params = params.pop("own")
        columns = slots.head_columns("", task.classes.start, len(task.classes))
        return self.keep_task_params(
            task, slots.closed(state | {"params": params}, columns), task_params
        )


def add_to_params(params: PyTree, changes: Mapping[str, ArrayLike]) -> PyTree:
    """Returns `params`, with each change added to the leaf at its path."""
    flat = traverse_util.flatten_dict(params, sep="/")
    changed = {path: flat[path] + change for path, change in changes.items()}
    return traverse_util.unflatten_dict(flat | changed, sep="/")


def with_prompts(params: PyTree, name: str, prompts: PyTree) -> PyTree:
    """Returns `params` with the encoder's prompts called `name` replaced by `prompts`."""
    encoder = params["encoder"]
    return params | {"encoder": encoder | {"adapters": encoder["adapters"] | {name: prompts}}}


def with_rows(bank: PyTree, tasks: int) -> PyTree:
    """Appends rows of zeros to each leaf, until there is one for each of the `tasks`."""
    return jax.tree.map(
        lambda leaf: np.pad(leaf, [(0, tasks - len(leaf))] + [(0, 0)] * (leaf.ndim - 1)), bank
    )


def with_row(bank: PyTree, row: PyTree, task: ArrayLike) -> PyTree:
    """Replaces one task's row in each leaf."""
    return jax.tree.map(
        lambda leaf, task_params: jax.lax.dynamic_update_index_in_dim(leaf, task_params, task, 0),
        bank,
        row,
    )
