"""Learners that give each task a head of its own, over its own classes: Seq-FT and frozen."""

import dataclasses
import functools
from typing import Any

import numpy as np
from jaxtyping import PyTree

from clvit.data.streams import Batch, seed_for
from clvit.data.tasks import Task
from clvit.heads import stages as heads
from clvit.learners.base import Setup
from clvit.learners.finetune import Finetune
from clvit.learners.losses import batch_mean
from clvit.models.classifier import Classifier
from clvit.models.layers import Features, keep_first
from clvit.training.evaluation import TRAINED_HEAD
from clvit.training.phase import FrozenPass, Phase, Scalar, Stage, State, Terms


class SeqFT(Finetune):
    """Trains the backbone and a fresh head on each task, with no defence against forgetting.

    That head trains in a "slot" beside the model's, and is then copied into its classes' columns.
    The earlier tasks' columns never meet the optimiser.
    """

    def __init__(self, setup: Setup):
        super().__init__(setup)
        self.trains = (*self.backbone, "slot/*")

    def learn(self, task: Task) -> list[Stage]:
        # A head over one class has no gradient. Adam would be left with the L2 term, and would
        # shrink every weight at its full rate.
        if len(task.classes) == 1:
            return []
        return [
            functools.partial(self._open_slot, task),
            self.train_phase(task),
            functools.partial(_close_slot, task),
        ]

    def context(self, task: Task) -> dict[str, Any]:
        return {"first": np.int32(task.classes.start), "count": np.int32(len(task.classes))}

    def loss(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        return self.loss_with(self.setup.model, params, context, batch)

    def loss_with(
        self, model: Classifier, params: PyTree, context: PyTree, batch: Batch
    ) -> tuple[Scalar, Terms]:
        """Returns `loss`, computed by a variant of the model."""
        return self._slot_loss(
            params, context, batch, model.using(params).head_inputs(batch["image"], batch["seed"])
        )

    def _slot_loss(
        self, params: PyTree, context: PyTree, batch: Batch, inputs: Features
    ) -> tuple[Scalar, Terms]:
        logits = inputs @ params["slot"]["kernel"] + params["slot"]["bias"][None]
        logits = keep_first(logits, context["count"])
        losses = self.classification_loss(logits, batch["label"] - context["first"])
        return batch_mean(losses, batch["weight"]), {}

    def _open_slot(self, task: Task, state: State) -> State:
        width = len(state["params"]["head"]["linear"]["kernel"])
        columns = 1 << (len(task.classes) - 1).bit_length()  # Few sizes mean few compilations.
        rng = np.random.default_rng(seed_for(self.setup.config.seed, task.index, "slot"))
        values = rng.uniform(-(width**-0.5), width**-0.5, (width + 1, columns)).astype(np.float32)
        return state | {
            "params": state["params"] | {"slot": {"kernel": values[1:], "bias": values[0]}}
        }


class Frozen(SeqFT):
    """Never changes the backbone. It trains the tasks' heads only if a test-time head uses them."""

    def __init__(self, setup: Setup):
        super().__init__(setup)
        self.trains = ("slot/*",)

    def learn(self, task: Task) -> list[Stage]:
        is_used = {TRAINED_HEAD, "refined"} & set(heads.wanted(self.setup.config))
        return super().learn(task) if is_used else []

    def train_phase(self, task: Task) -> Phase:
        features = FrozenPass("features", self._features, self.setup.config.frozen.views)
        return dataclasses.replace(super().train_phase(task), frozen_pass=features)

    def loss(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        return self._slot_loss(params, context, batch, batch["features"])

    def _features(self, params: PyTree, context: PyTree, batch: Batch) -> Batch:
        return {"features": self.setup.model.using(params).head_inputs(batch["image"])}


def _close_slot(task: Task, state: State) -> State:
    params = dict(state["params"])
    slot, linear = (
        params.pop("slot"),
        {name: leaf.copy() for name, leaf in params["head"]["linear"].items()},
    )
    for name, leaf in linear.items():
        leaf[..., task.classes.start : task.classes.stop] = slot[name][..., : len(task.classes)]
    return state | {"params": params | {"head": params["head"] | {"linear": linear}}}
