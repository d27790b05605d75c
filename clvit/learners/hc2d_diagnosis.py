"""Measures whether HC2D's terms matter, and whether its phases move attention as the paper says."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

import hc2d_jax
from clvit.data.streams import Batch
from clvit.data.tasks import Task
from clvit.inference.surveys import PICTURES, with_pictures
from clvit.learners.hc2d_losses import Network, Objectives, hippocampal, snapshot, student
from clvit.models.layers import ClassAttention
from clvit.training.phase import (
    BatchLoss,
    Differentiate,
    FlatParams,
    Gradients,
    Phase,
    Stage,
    State,
    Terms,
    plain_gradients,
)

_Figures = dict[str, Float[Array, " batch"]]
_TokenWeights = Float[Array, " tokens"]
_DIAGNOSED_IMAGES = 256


class Diagnosis:
    """Stages that look at the student's and the teachers' attention on held-out images."""

    def __init__(self, objectives: Objectives):
        self._objectives, self._evaluator = objectives, objectives.base.setup.evaluator

    def pictures(self, task: Task, state: State) -> State:
        """Keeps the three networks' attention on a few images, for the report."""
        examples, context = task.test.spread(PICTURES), self._objectives.context(task, state)
        networks = _networks(state["params"], context, "consolidated")
        tokens = self._objectives.tokens_of(networks["snapshot"])
        maps = {
            name: self._evaluator.collect(self._mean_attention, (network, tokens), examples)
            for name, network in networks.items()
        }
        return with_pictures(state, "phases", self._evaluator.transform, examples, maps)

    def measure(self, task: Task, name: str, state: State) -> State:
        """Adds the `attention_figures` of the model, under `name`, to the state's "diagnosis"."""
        examples = task.test.spread(_DIAGNOSED_IMAGES)
        arguments = state["params"], self._objectives.context(task, state)
        rows = self._evaluator.collect(self._figures, arguments, examples)
        figures = dict(state.get("diagnosis", {}))
        for key, values in rows.items():
            if name == "start" or key.startswith("model"):  # The teachers do not change.
                key = key.replace("model", name)
                figures[key] = np.append(figures.get(key, []), values.mean())
        return state | {"diagnosis": figures}

    def with_term_norms(self, stage: Stage) -> Stage:
        """Makes a phase also log the gradient norm of each weighted term, per device."""
        if not isinstance(stage, Phase):
            return stage
        with_norms = _WithTermNorms(self._objectives, stage.differentiate)
        return dataclasses.replace(stage, differentiate=with_norms)

    def _figures(self, params: PyTree, context: PyTree, batch: Batch) -> _Figures:
        objectives, networks = self._objectives, _networks(params, context, "model")
        return attention_figures(
            {name: objectives.run(own, batch["image"])[1] for name, own in networks.items()},
            objectives.tokens_of(networks["snapshot"]),
            objectives.tokens_of(networks["model"]),
            objectives.options.core_mass,
            objectives.options.anchor_mass,
        )

    def _mean_attention(
        self, network: Network, tokens: _TokenWeights, batch: Batch
    ) -> Float[Array, "batch patches"]:
        attention = self._objectives.run(network, batch["image"])[1].mean(axis=2)
        return jnp.einsum("btn,t->bn", attention, tokens / tokens.sum())


@dataclasses.dataclass(frozen=True)
class _WithTermNorms:
    objectives: Objectives
    differentiate: Differentiate

    def __call__(self, loss: BatchLoss, trained: FlatParams, context: PyTree) -> Gradients:
        weights = {"classification": 1.0} | self.objectives.lambdas(context)
        return gradients_with_term_norms(loss, trained, context, weights, self.differentiate)


def _networks(params: PyTree, context: PyTree, name: str) -> dict[str, Network]:
    teachers = {"snapshot": snapshot(context), "hippocampal": hippocampal(context)}
    return teachers | {name: student(params, context)}


def gradients_with_term_norms(
    loss: BatchLoss,
    trained: FlatParams,
    context: PyTree,
    weights: Mapping[str, Any],
    differentiate: Differentiate = plain_gradients,
) -> Gradients:
    """Calls `differentiate`, and adds the norm of each weighted term's gradient to the terms."""
    terms, backward = jax.vjp(lambda trained: loss(trained, context)[1], trained)
    norms: Terms = {}
    for name in sorted(weights.keys() & terms.keys()):
        (grads,) = backward(optax.tree.zeros_like(terms) | {name: jnp.float32(weights[name])})
        norms[f"{name}_grad_norm"] = optax.tree.norm(grads)
    plain = differentiate(loss, trained, context)
    return plain._replace(terms=plain.terms | norms)


def attention_figures(
    attention: Mapping[str, ClassAttention],
    old_tokens: _TokenWeights,
    tokens: _TokenWeights,
    core_mass: float,
    anchor_mass: float,
) -> _Figures:
    """Compares each network's attention with that of "snapshot" and "hippocampal", per image.

    The snapshot is compared on `old_tokens`, which it has trained, and the other teacher on
    `tokens`.
    """

    def of_image(rows: Mapping[str, Array]) -> _Figures:
        snapshot, hippocampal = rows["snapshot"], rows["hippocampal"]
        core = hc2d_jax.top_mass_mask(snapshot, core_mass)
        figures = {}
        for name in rows.keys() - {"snapshot"}:  # Each class token counts as one example.
            on_core = (rows[name] * core).sum(-1).mean(-1)
            figures[f"{name}_core_mass"] = jnp.average(on_core, weights=old_tokens)
            figures[f"{name}_divergence"] = hc2d_jax.positive_loss(
                rows[name], snapshot, weight=old_tokens
            )
            if name != "hippocampal":
                figures[f"{name}_shortfall"] = hc2d_jax.asymmetric_loss(
                    rows[name], hippocampal, mass=anchor_mass, weight=tokens
                )
        return figures

    return jax.vmap(of_image)(dict(attention))
