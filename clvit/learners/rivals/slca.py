"""SLCA (Zhang et al., 2023): a low learning rate for the backbone, then the `aligned` head."""

import numpy as np
from ml_collections import ConfigDict

from clvit.data.tasks import Task
from clvit.errors import UserError
from clvit.learners.base import Setup
from clvit.learners.task_heads import SeqFT
from clvit.training.phase import Stage, State


class SLCA(SeqFT):
    """Seq-FT that may reset the final norm first. The config sets the two learning rates."""

    def __init__(self, setup: Setup):
        super().__init__(setup)
        if not setup.model.qkv_kernels:
            raise UserError("method=slca needs a pretrained ViT. Set model.weights.")

    def prepare(self, task: Task) -> list[Stage]:
        return [*resetting_norm(self.setup.config, task), *super().prepare(task)]


def resetting_norm(config: ConfigDict, task: Task) -> list[Stage]:
    """Returns the stage that resets the final norm before the first task, if the config asks."""
    if config.slca.reset_norm and config.train.head_start == "discriminant":
        raise UserError(
            "slca.reset_norm changes the features that train.head_start is fitted on. "
            "Switch one of the two off."
        )
    return [reset_norm] if config.slca.reset_norm and not task.index else []


def reset_norm(state: State) -> State:
    """Gives the final norm a scale of 1 and a shift of 0."""
    params, old = state["params"], state["params"]["readout"]["norm"]
    norm = {"scale": np.ones_like(old["scale"]), "bias": np.zeros_like(old["bias"])}
    return state | {"params": params | {"readout": params["readout"] | {"norm": norm}}}
