"""E²-LoRA (arXiv 2605.27482): divides each layer's output directions among tasks by energy."""

import dataclasses
import functools

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from clvit.data.streams import Batch
from clvit.data.tasks import Task
from clvit.heads.aligned import Aligned
from clvit.learners.base import Setup
from clvit.learners.losses import batch_mean, logit_distillation
from clvit.learners.rivals import layer_inputs, ranks, slca
from clvit.learners.rivals.task_params import TaskParamsLearner, add_to_params
from clvit.learners.slots import with_linear
from clvit.models.layers import keep_first
from clvit.training.phase import Phase, Scalar, Stage, State, Terms, Update

_KERNELS = layer_inputs.QKV, layer_inputs.MLP
_TEMPERATURE = 2.0


class E2LoRA(TaskParamsLearner):
    """Adds down @ up to each block's fused projection and first MLP layer.

    The first task trains both factors. A later task trains only `down`, for the rows of `up` that
    earlier tasks released. The state's "e2_lora" holds each layer's `ranks.Ranks`.
    """

    def __init__(self, setup: Setup):
        super().__init__(setup)
        paths = (f"{block}/{kernel}" for block in self.spec.blocks for kernel in _KERNELS)
        self._paths = {path.replace("/", "_"): path for path in paths}  # Keys must have no slash.

    def prepare(self, task: Task) -> list[Stage]:
        return [*slca.resetting_norm(self.setup.config, task), *super().prepare(task)]

    def train_phase(self, task: Task) -> Phase:
        phase = super().train_phase(task)
        return (
            dataclasses.replace(phase, loss=self._distilling) if self._position(task) > 1 else phase
        )

    def retain(self, task: Task) -> list[Stage]:
        sort = Update("sort ranks", functools.partial(self._sort, task))
        return [*super().retain(task), sort] if self.trains_on(task) else []

    def init_task_params(
        self, task: Task, state: State, rng: np.random.Generator
    ) -> tuple[State, PyTree]:
        if "e2_lora" not in state:
            flat = traverse_util.flatten_dict(state["params"], sep="/")
            task_params = {
                name: _first_pair(rng, *flat[path].shape) for name, path in self._paths.items()
            }
            return state, task_params
        layers, changes, position = {}, {}, self._position(task)
        for name, path in self._paths.items():
            layers[name], changes[path] = ranks.release_ranks(state["e2_lora"][name], position)
        task_params = {
            name: {"down": np.zeros_like(layer["down"])} for name, layer in layers.items()
        }
        state = self._with_aligned_head(task, state)
        return state | {
            "params": add_to_params(state["params"], changes),
            "e2_lora": layers,
        }, task_params

    def teachers(self, state: State) -> dict[str, PyTree]:
        # With zeros in the earlier tasks' rows, every task's factors have the same shapes.
        layers = state.get("e2_lora", {}).items()
        return {"up": {name: one["up"] * ranks.is_free(one)[:, None] for name, one in layers}}

    def merged_params(self, params: PyTree, context: PyTree) -> PyTree:
        changes = {
            self._paths[name]: pair["down"] @ pair.get("up", context["up"].get(name))
            for name, pair in params["own"].items()
        }
        return add_to_params(params, changes)

    def keep_task_params(self, task: Task, state: State, task_params: PyTree) -> State:
        layers = {
            name: ranks.from_first_task(**pair)
            if "up" in pair
            else ranks.with_trained_down(state["e2_lora"][name], pair["down"])
            for name, pair in task_params.items()
        }
        return state | {"e2_lora": layers}

    def _distilling(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        def old_logits(features: jax.Array) -> jax.Array:
            return keep_first(teacher.head(features), context["first"]) / _TEMPERATURE

        teacher = self.setup.model.using(params)  # The model without the new factors.
        features = self.setup.model.using(self.merged_params(params, context)).features(
            batch["image"]
        )
        targets = old_logits(teacher.features(batch["image"]))
        divergence = logit_distillation(old_logits(features), targets) * context["first"]
        divergence = batch_mean(divergence, batch["weight"])
        weight = self.setup.config.e2_lora.distillation * _TEMPERATURE**2
        loss = self.mean_loss(self.outputs(params, context, features), context, batch)
        return loss + weight * divergence, {"distillation": divergence}

    def _sort(self, task: Task, state: State) -> State:
        inputs = layer_inputs.moments(self.setup.evaluator, state["params"], task.train, _KERNELS)
        layers = {
            name: ranks.by_energy(layer, inputs[self._paths[name]].covariance, self._position(task))
            for name, layer in state["e2_lora"].items()
        }
        return state | {"e2_lora": layers}

    def _position(self, task: Task) -> int:
        """Returns the task's position, from 1, among the tasks that train."""
        return 1 + sum(size > 1 for size in self.setup.task_sizes[: task.index])

    def _with_aligned_head(self, task: Task, state: State) -> State:
        """Copies the aligned head's columns for the earlier classes into the last layer."""
        if self.setup.config.head != Aligned.name or "heads" not in state:
            return state
        aligned, old = state["heads"][Aligned.name], task.classes.start
        columns = {
            name: np.concatenate([aligned[name][..., :old], leaf[..., old:]], axis=-1)
            for name, leaf in state["params"]["head"]["linear"].items()
        }
        return with_linear(state, **columns)


def _first_pair(rng: np.random.Generator, inputs: int, outputs: int) -> dict[str, np.ndarray]:
    down = rng.uniform(-(inputs**-0.5), inputs**-0.5, (inputs, outputs))
    return {"down": down, "up": np.zeros((outputs, outputs))}
