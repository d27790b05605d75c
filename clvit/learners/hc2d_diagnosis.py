"""Measures whether HC2D's terms matter, and whether its phases move attention as the paper says."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

import hc2d_jax
from clvit.models.layers import ClassAttention
from clvit.training.phase import (
    BatchLoss,
    FlatParams,
    Gradients,
    Phase,
    Stage,
    Terms,
    plain_gradients,
)

_Figures = dict[str, Float[Array, " batch"]]
_TokenWeights = Float[Array, " tokens"]


def with_term_norms(stage: Stage) -> Stage:
    """Makes a phase log the norm of each weighted term's gradient on a device."""
    if not isinstance(stage, Phase):
        return stage
    return dataclasses.replace(stage, differentiate=gradients_with_term_norms)


def gradients_with_term_norms(loss: BatchLoss, trained: FlatParams, context: PyTree) -> Gradients:
    """Differentiates as usual. The terms' weights are the context's "lambdas"."""
    terms, backward = jax.vjp(lambda trained: loss(trained, context)[1], trained)
    weights = {"classification": 1.0} | context.get("lambdas", {})
    norms: Terms = {}
    for name in sorted(weights.keys() & terms.keys()):
        (grads,) = backward(optax.tree.zeros_like(terms) | {name: jnp.float32(weights[name])})
        norms[f"{name}_grad_norm"] = optax.tree.norm(grads)
    plain = plain_gradients(loss, trained, context)
    return plain._replace(terms=plain.terms | norms)


def attention_figures(
    attention: Mapping[str, ClassAttention],
    old_tokens: _TokenWeights,
    tokens: _TokenWeights,
    core_mass: float,
    anchor_mass: float,
) -> _Figures:
    """Holds each image's attention, by network, against that of "snapshot" and "hippocampal".

    The snapshot is compared on the `old_tokens` that it has, and the other teacher on all `tokens`.
    """

    def of_image(rows: Mapping[str, Array]) -> _Figures:
        snapshot, hippocampal = rows["snapshot"], rows["hippocampal"]
        core = hc2d_jax.top_mass_mask(snapshot, core_mass)
        figures = {}
        for name in rows.keys() - {"snapshot"}:  # Here each token stands as an example.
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
