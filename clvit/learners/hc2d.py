"""HC2D: a snapshot, pattern separation and cortical consolidation, around a base learner."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

import hc2d_jax
from clvit.data.streams import Batch
from clvit.data.tasks import Task
from clvit.learners import hc2d_diagnosis
from clvit.learners.base import Learner
from clvit.learners.finetune import Finetune
from clvit.models.layers import ClassAttention, Seeds
from clvit.training import gallery
from clvit.training.optimizers import Schedule
from clvit.training.phase import FrozenPass, Loss, Phase, Scalar, Stage, State, Terms

_TEACHERS = ("snapshot", "hippocampal")
_DIAGNOSED_IMAGES = 256


class _Network(NamedTuple):
    """A student or a teacher as `hc2d_jax` passes it to `apply_fn`. Only a student has seeds."""

    params: PyTree
    context: PyTree
    last_task: Int[ArrayLike, ""]  # The newest that it has trained on.
    seeds: Seeds = None


class HC2D(Learner):
    """Adds the two phases to every task but the first. `hc2d.placement` says where:

    - "after": the base learner trains first, then the phases train the last block and the head.
    - "only": the phases are all the training, so the encoder stays as the first task left it.
    - "whole": the phases are all the training, and they train the whole model.

    The base learner supplies the model, the data, the classification loss and the optimiser.
    """

    def __init__(self, base: Finetune):
        super().__init__(base.setup)
        self.base, self.options = base, base.setup.config.hc2d
        self._encoder_is_frozen = self.options.placement != "whole"

    def prepare(self, task: Task) -> list[Stage]:
        return self.base.prepare(task)

    def learn(self, task: Task) -> list[Stage]:
        if task.index == 0:
            return self.base.learn(task)
        # Phase I's result goes to the teacher's entry, so Phase II starts where Phase I did.
        separate = self._phase("separate", task, self._separation_loss, result="hippocampal")
        consolidate = self._phase("consolidate", task, self._consolidation_loss, result="params")
        first = self.base.learn(task) if self.options.placement == "after" else []
        picture = functools.partial(self._picture, task)
        if not self.options.diagnose:
            return [_take_snapshot, *first, separate, consolidate, picture, _drop_teachers]
        options = self.options
        return [
            _take_snapshot,
            *first,
            _with_norms(separate, introspection=options.lambda_ind),
            functools.partial(self._diagnose, task, "start"),
            _with_norms(consolidate, positive=options.lambda_pos, asymmetric=options.lambda_neg),
            functools.partial(self._diagnose, task, "consolidated"),
            picture,
            _drop_teachers,
        ]

    def retain(self, task: Task) -> list[Stage]:
        return self.base.retain(task)

    def _phase(self, name: str, task: Task, loss: Loss, result: str) -> Phase:
        base, own, frozen = self.base, self.options[name], self._encoder_is_frozen
        shared_pass = FrozenPass("hc2d", self._shared_pass, self.options.views)
        repeats = self.setup.config.train.repeats
        return Phase(
            name=name,
            pool=lambda state: base.pool(task, state),
            sampling=base.sampling(own.epochs, base.epoch_size(task), repeats),
            trains=base.trains_top if frozen else base.trains,
            loss=loss,
            context=functools.partial(self._context, task),
            optimizer=base.optimizer,
            schedule=Schedule(own.schedule, own.learning_rate, own.epochs),
            frozen_pass=shared_pass if frozen else None,
            result=result,
        )

    def _context(self, task: Task, state: State) -> PyTree:
        teachers = {name: state[name] for name in _TEACHERS if name in state}
        return {"base": self.base.context(task)} | teachers

    def _shared_pass(self, params: PyTree, context: PyTree, batch: Batch) -> Batch:
        """Encodes once for the student and the hippocampal teacher; under "only", for all three."""
        model, snapshot = self.setup.model, _snapshot(context)
        tokens = snapshot_tokens = model.using(params).encode(batch["image"])
        if self.options.placement == "after":
            snapshot_tokens = model.using(snapshot.params).encode(batch["image"])
        return {"image": tokens, "snapshot_attention": self._decode(snapshot, snapshot_tokens)[1]}

    def _decode(self, network: _Network, tokens: Array) -> tuple[Any, ClassAttention]:
        outputs, attention = self.base.decode(
            network.params, network.context, tokens, network.seeds
        )
        if self.options.tokens == "newest":
            attention = attention[:, jnp.minimum(network.last_task, attention.shape[1] - 1), None]
        return outputs, attention

    def _run(self, network: _Network, pixels: Array) -> tuple[Any, ClassAttention]:
        tokens = self.setup.model.using(network.params).encode(pixels, network.seeds)
        return self._decode(network, tokens)

    def _tokens_of(self, network: _Network) -> Float[Array, " tokens"]:
        """Marks the class tokens that `network` has trained. Base has one, and DyTox one a task."""
        count = self.setup.model.class_tokens if self.options.tokens == "shared" else 1
        return (jnp.arange(count) <= network.last_task).astype(jnp.float32)

    def _arguments(self, context: PyTree, batch: Batch) -> dict[str, Any]:
        """Returns what the objectives of both phases take."""
        weight = batch["weight"]
        extra = {
            "label": self.base.targets(context["base"], batch),
            "snapshot_weight": jnp.outer(weight, self._tokens_of(_snapshot(context))),
            "hippocampal_weight": jnp.outer(weight, self._tokens_of(_current(None, context))),
        }
        return {
            "batch": batch | extra,
            "apply_fn": self._decode if self._encoder_is_frozen else self._run,
            "classification_loss": self.base.classification_loss,
        }

    def _separation_loss(
        self, params: PyTree, context: PyTree, batch: Batch
    ) -> tuple[Scalar, Terms]:
        return hc2d_jax.separation_loss(
            _current(params, context, batch["seed"]),
            _snapshot(context),
            **self._arguments(context, batch),
            lambda_ind=self.options.lambda_ind,
            mass=self.options.core_mass,
            alpha=self.options.alpha,
            beta=self.options.beta,
            gamma=self.options.gamma,
        )

    def _consolidation_loss(
        self, params: PyTree, context: PyTree, batch: Batch
    ) -> tuple[Scalar, Terms]:
        return hc2d_jax.consolidation_loss(
            _current(params, context, batch["seed"]),
            _snapshot(context),
            _current(context["hippocampal"], context),
            **self._arguments(context, batch),
            lambda_pos=self.options.lambda_pos,
            lambda_neg=self.options.lambda_neg,
            mass=self.options.anchor_mass,
            per_head=self.options.anchor == "per_head",
        )

    def _picture(self, task: Task, state: State) -> State:
        """Keeps the three networks' attention on a few held-out images, for the report alone."""
        evaluator, examples = self.setup.evaluator, gallery.spread(task.test)
        context = self._context(task, state)
        networks = {
            "snapshot": _snapshot(context),
            "hippocampal": _current(state["hippocampal"], context),
            "consolidated": _current(state["params"], context),
        }
        tokens = self._tokens_of(networks["snapshot"])
        maps = {
            name: evaluator.collect(self._mean_attention, (network, tokens), examples)
            for name, network in networks.items()
        }
        return gallery.with_pictures(state, "phases", evaluator.transform, examples, maps)

    def _diagnose(self, task: Task, name: str, state: State) -> State:
        """Measures the model, as `name`, and its teachers on held-out images."""
        examples = gallery.spread(task.test, _DIAGNOSED_IMAGES)
        arguments = state["params"], self._context(task, state)
        rows = self.setup.evaluator.collect(self._attention_figures, arguments, examples)
        figures = dict(state.get("diagnosis", {}))
        for key, values in rows.items():
            if name == "start" or key.startswith("model"):  # The teachers do not change.
                key = key.replace("model", name)
                figures[key] = np.append(figures.get(key, []), values.mean())
        return state | {"diagnosis": figures}

    def _attention_figures(self, params: PyTree, context: PyTree, batch: Batch) -> PyTree:
        networks = {
            "snapshot": _snapshot(context),
            "hippocampal": _current(context["hippocampal"], context),
            "model": _current(params, context),
        }
        return hc2d_diagnosis.attention_figures(
            {name: self._run(network, batch["image"])[1] for name, network in networks.items()},
            self._tokens_of(networks["snapshot"]),
            self._tokens_of(networks["model"]),
            self.options.core_mass,
            self.options.anchor_mass,
        )

    def _mean_attention(
        self, network: _Network, tokens: Float[Array, " tokens"], batch: Batch
    ) -> Float[Array, "batch patches"]:
        attention = self._run(network, batch["image"])[1].mean(axis=2)
        return jnp.einsum("btn,t->bn", attention, tokens / tokens.sum())


def _current(params: PyTree, context: PyTree, seeds: Seeds = None) -> _Network:
    return _Network(params, context["base"], context["base"]["task"], seeds)


def _snapshot(context: PyTree) -> _Network:
    return _Network(context["snapshot"], context["base"], context["base"]["task"] - 1)


def _with_norms(phase: Phase, **weights: float) -> Phase:
    differentiate = hc2d_diagnosis.WithTermNorms((("classification", 1.0), *weights.items()))
    return dataclasses.replace(phase, differentiate=differentiate)


def _take_snapshot(state: State) -> State:
    return state | {"snapshot": state["params"]}


def _drop_teachers(state: State) -> State:
    return {name: value for name, value in state.items() if name not in _TEACHERS}
