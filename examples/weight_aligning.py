"""A method of your own: replay with weight aligning, class by class. This file is a config:

python main.py --config=examples/weight_aligning.py

The shipped `method=wa` is Zhao et al.'s (2020): one factor for all new classes, and distillation.
"""

import functools

import numpy as np
from ml_collections import ConfigDict

from clvit.config import load_config
from clvit.learners import Replay, Stage, State, Task, with_linear


def align(new: range, state: State) -> State:
    """Gives each of the `new` classes' weight vectors the earlier classes' mean norm."""
    kernel = state["params"]["head"]["linear"]["kernel"]  # [width, classes]
    norms = np.linalg.norm(kernel, axis=0)
    factors = np.ones_like(norms)
    factors[new] = norms[: new.start].mean() / norms[new]
    return with_linear(state, kernel=kernel * factors)


class WeightAligning(Replay):
    """Replay favours the newest classes, whose images outnumber the stored ones."""

    def retain(self, task: Task) -> list[Stage]:
        is_needed = task.classes and task.classes.start
        aligning = [functools.partial(align, task.classes)] if is_needed else []
        return [*super().retain(task), *aligning]


def get_config() -> ConfigDict:
    """Returns the demo, with aligning in place of balanced fine-tuning."""
    config = load_config("demo")
    config.learner = WeightAligning
    config.balance.epochs = 0
    return config
