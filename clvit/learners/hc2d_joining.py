"""Adds HC2D's attention terms to a base learner's own phase, and keeps all that the phase does."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from clvit.data.streams import Batch
from clvit.data.tasks import Task
from clvit.learners.hc2d_losses import ENTRIES, Objectives
from clvit.training.phase import (
    BatchLoss,
    Differentiate,
    FlatParams,
    Gradients,
    Loss,
    Phase,
    Scalar,
    State,
    Terms,
)


def with_attention_terms(objectives: Objectives, task: Task, phase: Phase) -> Phase:
    """Returns `phase` as Phase II. A loss of its own costs one more pass through the student."""
    is_shared = objectives.can_share(phase)

    def context(state: State) -> PyTree:
        base, own = objectives.base.context(task), phase.context(state)
        contexts = {"base": base | own} if is_shared else {"base": base, "phase": own}
        return contexts | {name: state[name] for name in ENTRIES if name in state}

    if is_shared:
        return dataclasses.replace(phase, loss=objectives.joined, context=context)
    loss, differentiate = _Sum(objectives, phase.loss), _InOwnContext(phase.differentiate)
    return dataclasses.replace(phase, loss=loss, context=context, differentiate=differentiate)


@dataclasses.dataclass(frozen=True)
class _Sum:
    """A phase's own loss plus the attention terms. Equal instances share one compiled step."""

    objectives: Objectives
    loss: Loss

    def __call__(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        own, own_terms = self.loss(params, context["phase"], batch)
        total, terms = self.objectives.added_to(own, params, context, batch)
        # The exemplars of a learner with `replay_batches` are in batches of their own.
        for exemplars in (field for field in batch.values() if isinstance(field, dict)):
            seeded = {"seed": batch["seed"]} | exemplars
            added, more = self.objectives.added_to(0 * own, params, context, seeded)
            total, terms = total + added, jax.tree.map(jnp.add, terms, more)
        return total, terms | own_terms


@dataclasses.dataclass(frozen=True)
class _InOwnContext:
    """Shows a phase's `differentiate` only the context that the phase made."""

    differentiate: Differentiate

    def __call__(self, loss: BatchLoss, trained: FlatParams, context: PyTree) -> Gradients:
        def own_loss(trained: FlatParams, own: PyTree) -> tuple[Scalar, Terms]:
            return loss(trained, context | {"phase": own})

        return self.differentiate(own_loss, trained, context["phase"])
