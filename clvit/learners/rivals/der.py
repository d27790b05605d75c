"""DER: a dynamically expandable representation (Yan et al., 2021), without its pruning.

The head keeps its weights from task to task. After a task it is fine-tuned alone on the memory, as
in the paper, or weight-aligned as in PyCIL if `balance.epochs` is 0. During a task, the new
backbone is `params["newest"]` and the auxiliary head is `params["slot"]`.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from clvit.data.streams import Batch, seed_for
from clvit.data.tasks import Task
from clvit.errors import UserError
from clvit.learners import slots
from clvit.learners.base import Setup
from clvit.learners.losses import batch_mean
from clvit.learners.replay import Replay
from clvit.learners.rivals.wa import aligning
from clvit.learners.slots import with_linear
from clvit.models import classifier, convit
from clvit.models.families import convit_bank
from clvit.models.layers import Features, Seeds, keep_first
from clvit.training.phase import FrozenPass, Phase, Scalar, Stage, State, Terms, Update


class DER(Replay):
    """Gives each task a backbone of its own, and reads all of them with one head."""

    def __init__(self, setup: Setup):
        if not isinstance(setup.model.encoder.spec, convit.Spec):
            raise UserError("method=der adds a ConViT for each task. Clear model.weights.")
        model = classifier.with_backbones(setup.model, len(setup.task_sizes))
        super().__init__(dataclasses.replace(setup, model=model))
        self.trains = ("newest/*", "head/*", slots.PARAMETERS)
        self._single, self._width = classifier.single_backbone(model), model.encoder.spec.width

    def prepare(self, task: Task) -> list[Stage]:
        return [Update("add backbone", functools.partial(self._add_backbone, task))]

    def retain(self, task: Task) -> list[Stage]:
        freeze = Update("freeze backbone", functools.partial(_freeze_backbone, task))
        is_balanced = self.memory and self.setup.config.balance.epochs
        return [freeze, *([] if is_balanced else aligning(task)), *super().retain(task)]

    def balance_phase(self, task: Task) -> Phase:
        features = FrozenPass("balance", self._features, self.setup.config.balance.views)
        return dataclasses.replace(
            super().balance_phase(task),
            trains=("head/*",),
            loss=self._head_loss,
            frozen_pass=features,
        )

    def loss(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        def features(backbone: PyTree, seeds: Seeds = None) -> Features:
            model = self._single.using(backbone)
            return model.readout(model.encode(batch["image"], seeds), seeds)[0]

        newest = features(params["newest"], batch["seed"])
        # The count is an argument, so one program serves all tasks and runs no empty backbone.
        joined = jax.lax.fori_loop(
            0,
            context["task"],
            lambda k, rows: rows.at[:, k].set(features(convit_bank.backbone(params, k))),
            jnp.zeros((len(newest), len(self.setup.task_sizes), self._width)),
        )
        joined = joined.at[:, context["task"]].set(newest).reshape(len(newest), -1)
        loss, terms = self.objective(self.outputs(params, context, joined), context, batch)
        auxiliary = self._auxiliary(params["slot"], newest, context, batch)
        return loss + self.setup.config.der.weight * auxiliary, terms | {"auxiliary": auxiliary}

    def _auxiliary(self, head: PyTree, newest: Features, context: PyTree, batch: Batch) -> Scalar:
        """The loss of the newest backbone alone, on "any old class" (0) and each new class."""
        first = context["first"]
        logits = keep_first(
            newest @ head["kernel"] + head["bias"][None], 1 + context["seen"] - first
        )
        losses = self.classification_loss(logits, jnp.maximum(batch["label"] - first + 1, 0))
        return (first > 0) * batch_mean(losses, batch["weight"])

    def _features(self, params: PyTree, context: PyTree, batch: Batch) -> Batch:
        return {"features": self.setup.model.using(params).features(batch["image"])}

    def _head_loss(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        return self.mean_loss(self.outputs(params, context, batch["features"]), context, batch), {}

    def _add_backbone(self, task: Task, state: State) -> State:
        rng = np.random.default_rng(seed_for(self.setup.config.seed, task.index, "slot"))
        kernel, start = state["params"]["head"]["linear"]["kernel"].copy(), task.index * self._width
        fresh = classifier.fresh_linear(rng, start + self._width, kernel.shape[1])["kernel"]
        kernel[start:] = 0
        kernel[start : start + self._width] = fresh[start:]
        params = with_linear(state, kernel=kernel)["params"]
        newest = convit_bank.backbone(params, max(task.index - 1, 0))
        second_head = classifier.fresh_linear(rng, self._width, 1 + max(self.setup.task_sizes))
        return slots.opened(state | {"params": params | {"newest": newest}}, second_head)


def _freeze_backbone(task: Task, state: State) -> State:
    params = slots.without(state["params"])
    newest = params.pop("newest")
    return state | {"params": convit_bank.with_last(params, task.index, newest)}
