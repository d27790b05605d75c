"""WA: weight aligning (Zhao et al., 2020)."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from clvit.data.tasks import Task
from clvit.learners.base import Setup
from clvit.learners.distilling import Distilling
from clvit.learners.replay import Replay
from clvit.learners.slots import with_linear
from clvit.training.phase import Scalar, Stage, State, Update


def by_share_of_classes(context: PyTree, weight: float) -> tuple[Scalar, Scalar]:
    """Weights the classification by the fraction of new classes, and distillation by the rest."""
    first, seen = context["first"], context["seen"]
    old_share = jnp.where(first < seen, first / seen, 0.5)  # A task may add no class.
    return 1 - old_share, weight * old_share


def align(new: range, state: State) -> State:
    """Scales the `new` classes' weights so that their mean norm is that of the earlier classes'."""
    kernel = state["params"]["head"]["linear"]["kernel"].copy()
    norms = np.linalg.norm(kernel, axis=0)
    kernel[:, new] *= norms[: new.start].mean() / norms[new].mean()
    return with_linear(state, kernel=kernel)


def aligning(task: Task) -> list[Stage]:
    """Returns the `align` stage, if there are both new and earlier classes."""
    is_needed = task.classes and task.classes.start
    return [Update("align", functools.partial(align, task.classes))] if is_needed else []


class WA(Distilling, Replay):
    """Replay with distillation, followed by scaling the new classes' weights to the old norm."""

    balances = False

    def __init__(self, setup: Setup):
        super().__init__(setup)
        self.temperature = setup.config.wa.temperature

    def weights(self, context: PyTree) -> tuple[Scalar, Scalar]:
        return by_share_of_classes(context, self.setup.config.wa.weight)

    def retain(self, task: Task) -> list[Stage]:
        return [*aligning(task), *super().retain(task)]
