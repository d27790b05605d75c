"""LoRA factors and losses on attention, against equation 5 on whole attention matrices."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from arcl_jax import linen
from arcl_jax import nnx as arcl_nnx
from tests.arcl.test_adapters import (
    AXES,
    LAYERS,
    MASKS,
    QKV,
    Unrolled,
    X,
    in_linen,
    in_nnx,
    nnx_layer,
    score,
)
from tests.arcl.test_any_loss import drawn, squares

NAMES, ADAPTED = ("z_first", "a_second"), ("query", "value")
FACTORS = drawn(0, [{name: (np.zeros((6, 2)), np.zeros((2, 6))) for name in ADAPTED}] * 2)
pytestmark = pytest.mark.filterwarnings("ignore:Using 'Module.sow")


def total(output, attention, factors):
    return score(output) + sum(jnp.sin(5 * one).sum() for one in attention) + squares(factors) / 7


def merged(layer, factors):
    return layer | {
        name: {"kernel": layer[name]["kernel"] + (a @ b).reshape(6, 2, 3)}
        for name, (a, b) in factors.items()
    }


@functools.cache
def by_hand(axis):
    """Returns the factors' masked gradients: the merged kernels', through the chain rule."""

    def forward(nudges):
        x, kept = X, []
        for layer, (to_scores, to_output) in zip(map(merged, LAYERS, FACTORS), nudges, strict=True):
            q, k, v = (jnp.einsum("bnw,whd->bhnd", x, layer[name]["kernel"]) for name in QKV)
            attention = jax.nn.softmax(q @ k.mT / np.sqrt(3) + to_scores)
            kept.append((x, k, attention))
            x = x + jnp.einsum("bhnd,hdw->bnw", attention @ v + to_output, layer["out"]["kernel"])
        return total(x, [attention for *_, attention in kept], FACTORS), kept

    nudges = [(jnp.zeros((4, 2, 5, 5)), jnp.zeros((4, 2, 5, 3)))] * 2
    cotangents, kept = jax.device_get(jax.jit(jax.grad(forward, has_aux=True))(nudges))
    masked = []
    for mask, (d_scores, d_output), (x, k, attention), factors in zip(
        MASKS, cotangents, kept, FACTORS, strict=True
    ):
        mask = mask[None, :] if axis == "key" else mask[:, None]
        parts = d_scores * mask @ k / np.sqrt(3), (attention * mask).mT @ d_output
        for part, (a, b) in zip(parts, factors.values(), strict=True):
            kernel = np.einsum("bnw,bhnd->whd", x, part).reshape(6, 6)
            masked += [kernel @ b.T + 2 * a / 7, a.T @ kernel + 2 * b / 7]
    return masked


def check(masked, axis):
    for ours, theirs in zip(jax.tree.leaves(masked), by_hand(axis), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def variables(layers):
    return {"params": dict(zip(NAMES, layers, strict=True))}


def apply_merged(factors):
    return Unrolled().apply(variables(map(merged, LAYERS, factors)), X, mutable="intermediates")


def apply_beside(factors):
    def add(method, args, kwargs, context):
        output, path = method(*args, **kwargs), context.module.path
        if len(path) < 2 or path[1] not in ADAPTED or context.method_name != "__call__":
            return output
        a, b = factors[NAMES.index(path[0])][path[1]]
        return output + (args[0] @ a @ b).reshape(output.shape)

    with nn.intercept_methods(add):
        return Unrolled().apply(variables(LAYERS), X, mutable="intermediates")


@pytest.mark.parametrize(("axis", "apply"), [("query", apply_merged), ("key", apply_beside)])
def test_linen(axis, apply):
    def loss(factors):
        output, sown = apply(factors)
        return total(output, jax.tree.leaves(sown), factors)

    check(jax.jit(in_linen(loss, axis=axis))(FACTORS, MASKS)[2], axis)


@pytest.mark.parametrize("axis", AXES)
def test_a_mask_of_zeros_leaves_exactly_nothing(axis):
    def loss(params):
        return score(Unrolled().apply(variables(map(merged, *params)), X))

    paired = jax.jit(in_linen(loss, axis=axis))
    _, (_, plain), (_, masked) = paired((LAYERS, FACTORS), 0 * MASKS)
    assert all(leaf.all() for leaf in jax.tree.leaves(plain))
    assert [leaf.any() for leaf in jax.tree.leaves(masked)] == [False] * 8


@pytest.mark.slow
def test_a_loss_on_linens_attention_maps_has_a_gradient_and_is_masked():
    def loss(factors):
        def apply(factors):
            return apply_merged(factors)[0]

        return total(apply(factors), [linen.attention_maps(apply, factors)], factors)

    check(jax.jit(in_linen(loss))(FACTORS, MASKS)[2], "query")


class LoRA(nnx.Module):
    def __init__(self, base, factors):
        self.base = base
        self.a, self.b = (nnx.LoRAParam(jnp.asarray(factor)) for factor in factors)

    def __call__(self, x, **options):
        output = self.base(x, **options)
        return output + (x @ self.a[...] @ self.b[...]).reshape(output.shape)


class Adapted(nnx.Module):
    def __init__(self):
        self.layers = nnx.List(map(nnx_layer, LAYERS))
        for layer, factors in zip(self.layers, FACTORS, strict=True):
            for name in ADAPTED:
                setattr(layer, name, LoRA(getattr(layer, name), factors[name]))

    def __call__(self, x, sow_weights=False):
        for layer in self.layers:
            x += layer(x, sow_weights=sow_weights)
        return x


def sown(model):
    return model(X, sow_weights=True), jax.tree.leaves(nnx.pop(model, nnx.Intermediate))


def mapped(model):
    return model(X), [arcl_nnx.attention_maps(Adapted.__call__, model, X)]


@pytest.mark.parametrize(
    ("axis", "apply"), [("query", sown), pytest.param("key", mapped, marks=pytest.mark.slow)]
)
def test_nnx(axis, apply):
    def loss(model):
        return total(*apply(model), nnx.state(model, nnx.LoRAParam))

    paired = in_nnx(loss, axis=axis, wrt=nnx.LoRAParam)
    check(nnx.jit(paired)(Adapted(), MASKS)[2], axis)
