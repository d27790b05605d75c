"""RanPAC's adaptation (McDonnell et al., 2023): adapters learn the first task, and are then frozen.

The adapters have no dropout, unlike the authors'. `heads/ranpac.py` is the rest of the method.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from clvit.data.tasks import Task
from clvit.errors import UserError
from clvit.heads.statistics import unit_length
from clvit.learners import slots
from clvit.learners.base import Setup
from clvit.learners.task_heads import SeqFT
from clvit.models.adapters import Bottleneck, with_adapters
from clvit.models.classifier import Logits
from clvit.models.layers import Features, keep_first
from clvit.training.phase import Stage, State


class AdaptFirstTask(SeqFT):
    """Trains a bottleneck beside each MLP, under a cosine head that has one learned scale."""

    def __init__(self, setup: Setup):
        if not setup.config.train.freeze_after:
            raise UserError(
                "method=ranpac trains on the first task alone. Use --config=ranpac, or set "
                "train.freeze_after=1."
            )
        model = with_adapters(setup.model, Bottleneck(hidden=64, scale=0.1))
        super().__init__(dataclasses.replace(setup, model=model))
        self.trains = ("*/adapters/*", slots.PARAMETERS)

    def prepare(self, task: Task) -> list[Stage]:
        return [*super().prepare(task), add_scale] if self.trains_on(task) else []

    def outputs(self, params: PyTree, context: PyTree, features: Features) -> Logits:
        slot = params["slot"]
        cosines = jnp.dot(
            unit_length(features), unit_length(slot["kernel"].T).T, precision="highest"
        )
        return keep_first(slot["scale"] * cosines, context["seen"] - context["first"])


def add_scale(state: State) -> State:
    """Gives the slot its scale, which starts at 1."""
    return slots.opened(state, state["params"]["slot"] | {"scale": np.ones((1, 1), np.float32)})
