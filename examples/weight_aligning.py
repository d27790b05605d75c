"""A method of your own: replay with weight aligning (Zhao et al., 2020). This file is a config:

python main.py --config=examples/weight_aligning.py
"""

import functools

import numpy as np
from ml_collections import ConfigDict

from clvit.config import load_config
from clvit.learners import Replay, Stage, State, Task


def align(new: range, state: State) -> State:
    """Scales the `new` classes' weights to the mean norm of the earlier classes'."""
    params, head = state["params"], state["params"]["head"]
    kernel = head["linear"]["kernel"].copy()  # [width, classes]
    norms = np.linalg.norm(kernel, axis=0)
    kernel[:, new] *= norms[: new.start].mean() / norms[new].mean()
    head = head | {"linear": head["linear"] | {"kernel": kernel}}
    return state | {"params": params | {"head": head}}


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
