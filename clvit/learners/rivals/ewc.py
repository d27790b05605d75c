"""EWC: elastic weight consolidation (Kirkpatrick et al., 2017), with one running importance.

The state's "importance" has the shape of the parameters. As in PyCIL, it is the squared gradient of
a whole batch's loss, so `ewc.weight` is not on the scale of a Fisher matrix of single images.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree

from clvit.data.streams import Batch
from clvit.data.tasks import Task
from clvit.learners import slots
from clvit.learners.finetune import Finetune
from clvit.learners.optimizers import Schedule
from clvit.learners.rivals.lwf import AmongNewClasses
from clvit.training.phase import Scalar, Stage, State, Terms, Update


def penalty(params: PyTree, anchor: PyTree, importance: PyTree) -> Scalar:
    """Returns ½ Σ F (θ - θ*)²."""
    moves = optax.tree.sub(params, anchor)
    return jnp.asarray(optax.tree.vdot(optax.tree.mul(importance, moves), moves)) / 2


class EWC(AmongNewClasses):
    """Penalises each weight's change during the task, by its importance to the earlier tasks."""

    def teachers(self, state: State) -> dict[str, PyTree]:
        return {"anchor": state["params"], "importance": _importance(state)}

    def loss(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        loss, terms = super().loss(params, context, batch)
        tie = self.setup.config.ewc.weight * penalty(
            params, context["anchor"], context["importance"]
        )
        return loss + tie, terms | {"penalty": tie}

    def retain(self, task: Task) -> list[Stage]:
        # One epoch that leaves the model unchanged, and sums its squared gradients in the slot.
        sampling = self.sampling(1, self.epoch_size(task))
        measure = dataclasses.replace(
            self.train_phase(task),
            name="importance",
            sampling=sampling,
            trains=(slots.PARAMETERS,),
            loss=self._loss_through_slot,
            context=lambda state: self.context(task),
            optimizer=_add_squares,
            schedule=Schedule("constant", 1 / sampling.steps, 1),
        )
        return [
            Update("open slot", lambda state: slots.opened(state, _zeros(state["params"]))),
            measure,
            Update("keep importance", functools.partial(self._keep_importance, task)),
        ]

    def _loss_through_slot(
        self, params: PyTree, context: PyTree, batch: Batch
    ) -> tuple[Scalar, Terms]:
        """The loss over all classes seen. The slot's value is unused, but it gets the gradient."""
        model = dict(params)
        slot = model.pop("slot")
        model = optax.tree.add(model, optax.tree.sub(slot, jax.lax.stop_gradient(slot)))
        logits = self.logits(model, batch["image"], context["seen"])
        return Finetune.mean_loss(self, logits, context, batch), {}

    def _keep_importance(self, task: Task, state: State) -> State:
        params, cap = dict(state["params"]), self.setup.config.ewc.cap
        newest = jax.tree.map(lambda leaf: np.minimum(leaf, cap), params.pop("slot"))
        state, first = state | {"params": params}, task.classes.start
        old_share = first / task.classes.stop if task.classes else task.index / (task.index + 1)
        importance = jax.tree.map(
            lambda old, new: old_share * old + (1 - old_share) * new, _importance(state), newest
        )
        for name, leaf in importance["head"]["linear"].items():
            leaf[..., first:] = newest["head"]["linear"][name][..., first:]
        return state | {"importance": importance}


def _importance(state: State) -> PyTree:
    """Returns the importance, which is zero before the first task and for new head columns."""
    return jax.tree.map(
        lambda leaf, own: np.pad(own, [(0, gap) for gap in np.subtract(leaf.shape, own.shape)]),
        state["params"],
        state.get("importance") or _zeros(state["params"]),
    )


def _zeros(params: PyTree) -> PyTree:
    return jax.tree.map(np.zeros_like, params)


def _add_squares(learning_rate: Scalar) -> optax.GradientTransformation:
    return optax.stateless_with_tree_map(lambda gradient, _: learning_rate * gradient**2)
