"""SD-LoRA (Wu et al., 2025): freezes earlier LoRAs' directions, and trains their magnitudes."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from clvit.data.tasks import Task
from clvit.learners.rivals.task_params import TaskParamsLearner, add_to_params, with_row, with_rows
from clvit.training.phase import State

_FIRST_SIZE = 0.8


class SDLoRA(TaskParamsLearner):
    """Each task trains a LoRA pair for queries and values, and a magnitude for every task's pair.

    A pair is down [blocks, 2, width, rank] and up [blocks, 2, rank, width]. The state's "sd_lora"
    holds all tasks' "pairs", and the "weights" with which they were added to the kernels.
    """

    def init_task_params(
        self, task: Task, state: State, rng: np.random.Generator
    ) -> tuple[State, PyTree]:
        tasks, rank = len(self.setup.task_sizes), self.setup.config.sd_lora.rank
        shape, width = (self.spec.depth, 2), self.spec.width
        down = rng.uniform(-(width**-0.5), width**-0.5, (*shape, width, rank))
        pair = {"down": down, "up": np.zeros((*shape, rank, width))}
        nothing = {"pairs": pair, "weights": np.zeros(shape)}
        nothing = jax.tree.map(lambda leaf: np.zeros((0, *leaf.shape), np.float32), nothing)
        kept = with_rows(state.get("sd_lora", nothing), tasks)
        return state | {"sd_lora": kept}, {"pair": pair, "sizes": np.full(tasks, _FIRST_SIZE)}

    def teachers(self, state: State) -> dict[str, PyTree]:
        return {"kept": state["sd_lora"]}

    def merged_params(self, params: PyTree, context: PyTree) -> PyTree:
        # The kernels hold the earlier pairs already, so only the change of their weights is added.
        after = with_task_pair(context["kept"], params["own"], context["task"])
        pairs, weights = after["pairs"], after["weights"] - context["kept"]["weights"]
        down = pairs["down"] * weights[..., None, None]
        query, value = jnp.einsum("tbpir,tbpro->pbio", down, pairs["up"])
        changes = jnp.concatenate([query, jnp.zeros_like(query), value], axis=-1)
        return add_to_params(params, dict(zip(self.setup.model.qkv_kernels, changes, strict=True)))

    def keep_task_params(self, task: Task, state: State, task_params: PyTree) -> State:
        return state | {
            "sd_lora": jax.device_get(with_task_pair(state["sd_lora"], task_params, task.index))
        }


@jax.jit
def with_task_pair(kept: PyTree, task_params: PyTree, task: ArrayLike) -> PyTree:
    """Adds the task's pair. An earlier pair's weight is its magnitude / (‖down‖ ‖up‖)."""
    norms = _norm(kept["pairs"]["down"]) * _norm(kept["pairs"]["up"])
    scales = jnp.where(norms > 0, 1 / norms, 0).at[task].set(1)  # Later tasks' rows are zero.
    weights = task_params["sizes"][:, None, None] * scales
    return {"pairs": with_row(kept["pairs"], task_params["pair"], task), "weights": weights}


def _norm(factors: Float[Array, "*pairs rows columns"]) -> Float[Array, "*pairs"]:
    return jnp.linalg.norm(factors, axis=(-2, -1))
