"""InfLoRA (Liang and Li, 2024): a task's LoRA reads only inputs that earlier tasks did not use."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from clvit.data.streams import example_seeds, seed_for
from clvit.data.tasks import Task
from clvit.learners.rivals import layer_inputs
from clvit.learners.rivals.task_params import TaskParamsLearner, add_to_params
from clvit.training.phase import Stage, State, Update

Square = Float[np.ndarray, "width width"]
Basis = Float[np.ndarray, "width directions"]
_ROUNDING = 1e-12  # A smaller fraction of the energy is float32 rounding error.


class InfLoRA(TaskParamsLearner):
    """Adds down @ up to each block's key and value kernels. Each task trains only its `up`.

    The state's "inflora" holds, for each block, a basis of the inputs that earlier tasks used.
    During a task, the state's "down" holds the frozen factors, [blocks, width, rank].
    """

    def init_task_params(
        self, task: Task, state: State, rng: np.random.Generator
    ) -> tuple[State, PyTree]:
        rank, width = self.setup.config.inflora.rank, self.spec.width
        down = [leading(*pair, rank) / np.sqrt(3) for pair in self._inputs(task, state)]
        up = np.zeros((len(down), rank, 2 * width))
        return state | {"down": {"blocks": np.array(down, np.float32)}}, {"up": up}

    def teachers(self, state: State) -> dict[str, PyTree]:
        return {"down": state["down"]["blocks"]}

    def merged_params(self, params: PyTree, context: PyTree) -> PyTree:
        up = jnp.pad(params["own"]["up"], ((0, 0), (0, 0), (self.spec.width, 0)))  # No queries.
        kernels = enumerate(self.setup.model.qkv_kernels)
        return add_to_params(
            params, {path: context["down"][block] @ up[block] for block, path in kernels}
        )

    def keep_task_params(self, task: Task, state: State, task_params: PyTree) -> State:
        return {name: entry for name, entry in state.items() if name != "down"}

    def retain(self, task: Task) -> list[Stage]:
        return [*super().retain(task), Update("used inputs", functools.partial(self._use, task))]

    def _use(self, task: Task, state: State) -> State:
        first = self.setup.config.inflora.energy
        energy = first + (1 - first) * task.index / len(self.setup.task_sizes)
        used = (extended(*pair, energy) for pair in self._inputs(task, state))
        return state | {"inflora": {str(block): np.float32(one) for block, one in enumerate(used)}}

    def _inputs(self, task: Task, state: State) -> list[tuple[Square, Basis]]:
        """Returns each block's second moment on the augmented images, with its basis so far."""
        evaluator, kernels = self.setup.evaluator, self.setup.model.qkv_kernels
        seed = seed_for(self.setup.config.seed, task.index, "inputs")
        seeds, params = example_seeds(seed, len(task.train)), state["params"]
        moments = layer_inputs.moments(evaluator, params, task.train, (layer_inputs.QKV,), seeds)
        used, none = state.get("inflora", {}), np.zeros((self.spec.width, 0))
        return [
            (moments[path].second, used.get(str(block), none).astype(float))
            for block, path in enumerate(kernels)
        ]


def leading(moment: Square, used: Basis, rank: int) -> Float[np.ndarray, "width rank"]:
    """Returns the `rank` strongest directions outside `used`, and zeros if there are fewer."""
    directions = _outside(moment, used)[0][:, :rank]
    return np.pad(directions, ((0, 0), (0, rank - directions.shape[1])))


def extended(moment: Square, used: Basis, energy: float) -> Float[np.ndarray, "width more"]:
    """Appends the fewest directions with which the basis holds that share of ‖moment‖²."""
    directions, shares = _outside(moment, used)
    left_out = np.cumsum(shares[::-1])[::-1]  # The energy in each direction and all weaker ones.
    return np.hstack([used, directions[:, left_out > 1 - energy]])


def _outside(moment: Square, used: Basis) -> tuple[Basis, Float[np.ndarray, " directions"]]:
    """Returns the left singular vectors of `moment` outside `used`, and their energy fractions."""
    free = np.linalg.qr(used, mode="complete").Q[:, used.shape[1] :]
    rest = free.T @ moment / np.linalg.norm(moment)
    shares, vectors = np.linalg.eigh(rest @ rest.T)
    strongest = np.flatnonzero(shares > _ROUNDING)[::-1]
    return free @ vectors[:, strongest], shares[strongest]
