"""CODA-Prompt (Smith et al., 2023): an image's prefix is a weighted sum of components."""

import dataclasses

import einops
import numpy as np
from jaxtyping import Float, PyTree

from clvit.data.tasks import Task
from clvit.errors import UserError
from clvit.learners.base import Setup
from clvit.learners.rivals.task_params import TaskParamsLearner, with_prompts, with_row, with_rows
from clvit.models import prompts, with_adapters
from clvit.training.phase import State

_NAME = prompts.Components.name


class CodaPrompt(TaskParamsLearner):
    """Each task trains its own components, which start orthonormal to the earlier tasks'."""

    def __init__(self, setup: Setup):
        options, tasks = setup.config.coda_prompt, len(setup.task_sizes)
        components = prompts.Components(options.components, options.length, layers=options.layers)
        super().__init__(dataclasses.replace(setup, model=with_adapters(setup.model, components)))
        if options.components * tasks > self.spec.width:
            raise UserError(
                f"A width of {self.spec.width} has no room for orthogonal keys for {tasks} tasks "
                f"of {options.components} components. Lower coda_prompt.components."
            )

    def init_task_params(
        self, task: Task, state: State, rng: np.random.Generator
    ) -> tuple[State, PyTree]:
        def fresh(leaf: np.ndarray) -> np.ndarray:
            by_layer = einops.rearrange(leaf, "task layer n ... -> layer (task n) (...)")
            drawn = [
                orthonormal_to(rows[rows.any(axis=1)], leaf.shape[2], rng) for rows in by_layer
            ]
            return np.reshape(drawn, leaf.shape[1:])

        params = state["params"]
        bank = with_rows(params["encoder"]["adapters"][_NAME], len(self.setup.task_sizes))
        task_params = {name: fresh(bank[name]) for name in sorted(bank)}
        return state | {"params": with_prompts(params, _NAME, bank)}, task_params

    def merged_params(self, params: PyTree, context: PyTree) -> PyTree:
        bank = with_row(params["encoder"]["adapters"][_NAME], params["own"], context["task"])
        return with_prompts(params, _NAME, bank)


def orthonormal_to(
    earlier: Float[np.ndarray, "earlier size"], count: int, rng: np.random.Generator
) -> Float[np.ndarray, "count size"]:
    """Draws unit vectors that are orthogonal to each other, and to all `earlier` ones."""
    drawn = rng.standard_normal((count, earlier.shape[1]))
    return np.linalg.qr(np.vstack([earlier, drawn]).T).Q.T[len(earlier) :]
