"""HC2D: a snapshot, pattern separation and cortical consolidation, around a base learner."""

from typing import NamedTuple

from jaxtyping import Array, PyTree

import hc2d_jax
from clvit.data.streams import Batch
from clvit.data.tasks import Task
from clvit.learners.base import Learner, Setup
from clvit.learners.finetune import Finetune
from clvit.learners.replay import LAST_BLOCK_AND_HEAD
from clvit.models.classifier import Count, Logits
from clvit.models.layers import PatchAttention, Seeds
from clvit.training.optimizers import Schedule
from clvit.training.phase import FrozenPass, Loss, Phase, Scalar, Stage, State, Terms

_TEACHERS = ("snapshot", "hippocampal")


class _Network(NamedTuple):
    """A student or a teacher as `hc2d_jax` passes it to `apply_fn`. Only a student has seeds."""

    params: PyTree
    seen: Count
    seeds: Seeds = None


class HC2D(Learner):
    """Adds the two phases to every task but the first. `hc2d.placement` says where:

    - "after": the base learner trains first, then the phases train the last block and the head.
    - "only": the phases are all the training, so the encoder stays as the first task left it.
    - "whole": the phases are all the training, and they train the whole model.

    The base learner supplies the data, the classification loss and the optimiser.
    """

    def __init__(self, setup: Setup, base: Finetune):
        self.setup, self.base, self.options = setup, base, setup.config.hc2d
        self._encoder_is_frozen = self.options.placement != "whole"

    def learn(self, task: Task) -> list[Stage]:
        if task.index == 0:
            return self.base.learn(task)
        # Phase I's result goes to the teacher's entry, so Phase II starts where Phase I did.
        separate = self._phase("separate", task, self._separation_loss, result="hippocampal")
        consolidate = self._phase("consolidate", task, self._consolidation_loss, result="params")
        first = self.base.learn(task) if self.options.placement == "after" else []
        return [_take_snapshot, *first, separate, consolidate, _drop_teachers]

    def retain(self, task: Task) -> list[Stage]:
        return self.base.retain(task)

    def _phase(self, name: str, task: Task, loss: Loss, result: str) -> Phase:
        own, frozen = self.options[name], self._encoder_is_frozen
        return Phase(
            name=name,
            pool=lambda state: self.base.pool(task, state),
            sampling=self.setup.sampling(
                own.epochs, self.base.epoch_size(task), self.setup.config.train.repeats
            ),
            trains=LAST_BLOCK_AND_HEAD if frozen else self.base.trains,
            loss=loss,
            context=lambda state: self.base.context(task) | _teachers(state),
            optimizer=self.base.optimizer,
            schedule=Schedule(own.schedule, own.learning_rate, own.epochs),
            frozen_pass=FrozenPass("hc2d", self._shared_pass, self.options.views)
            if frozen
            else None,
            result=result,
        )

    def _shared_pass(self, params: PyTree, context: PyTree, batch: Batch) -> Batch:
        """Encodes once for the student and the hippocampal teacher; under "only", for all three."""
        model, snapshot = self.setup.model, context["snapshot"]
        tokens = model.using(params).encode(batch["image"])
        snapshot_tokens = tokens
        if self.options.placement == "after":
            snapshot_tokens = model.using(snapshot).encode(batch["image"])
        _, attention = self._apply(_Network(snapshot, context["seen"]), snapshot_tokens)
        return {"image": tokens, "snapshot_attention": attention}

    def _apply(self, network: _Network, inputs: Array) -> tuple[Logits, PatchAttention]:
        model = self.setup.model.using(network.params)
        return (model.decode if self._encoder_is_frozen else model)(
            inputs, network.seen, network.seeds
        )

    def _separation_loss(
        self, params: PyTree, context: PyTree, batch: Batch
    ) -> tuple[Scalar, Terms]:
        options, seen = self.options, context["seen"]
        return hc2d_jax.separation_loss(
            _Network(params, seen, batch["seed"]),
            _Network(context["snapshot"], seen),
            batch,
            apply_fn=self._apply,
            lambda_ind=options.lambda_ind,
            mass=options.core_mass,
            alpha=options.alpha,
            beta=options.beta,
            gamma=options.gamma,
            classification_loss=self.base.classification_loss,
        )

    def _consolidation_loss(
        self, params: PyTree, context: PyTree, batch: Batch
    ) -> tuple[Scalar, Terms]:
        options, seen = self.options, context["seen"]
        return hc2d_jax.consolidation_loss(
            _Network(params, seen, batch["seed"]),
            _Network(context["snapshot"], seen),
            _Network(context["hippocampal"], seen),
            batch,
            apply_fn=self._apply,
            lambda_pos=options.lambda_pos,
            lambda_neg=options.lambda_neg,
            mass=options.anchor_mass,
            per_head=options.anchor == "per_head",
            classification_loss=self.base.classification_loss,
        )


def _take_snapshot(state: State) -> State:
    return state | {"snapshot": state["params"]}


def _teachers(state: State) -> State:
    return {name: state[name] for name in _TEACHERS if name in state}


def _drop_teachers(state: State) -> State:
    return {name: value for name, value in state.items() if name not in _TEACHERS}
