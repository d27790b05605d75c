"""Every public function of both libraries gives the same result under every transformation.

This file imports nothing of clvit, so that test_standalone.py can run it on the newest JAX.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import arcl_jax
import hc2d_jax
from arcl_jax import linen

RNG = np.random.default_rng(0)
QKV, TOKENS, HEADS, DEPTH, WIDTH = ("query", "key", "value"), 6, 2, 4, 8
MASK = RNG.random(TOKENS).astype("f4")


def drawn(values):
    """Rounds to bfloat16, so that every type starts from the same numbers."""
    return np.asarray(values, jnp.bfloat16).astype("f4")


PARAMS = {name: drawn(RNG.normal(0, 0.4, (WIDTH, HEADS, DEPTH))) for name in QKV}
BATCH = {
    "x": drawn(RNG.normal(size=(4, TOKENS, WIDTH))),
    "attention": drawn(RNG.dirichlet(np.ones(TOKENS), (4, 2, HEADS, TOKENS))),
    "valid": np.arange(TOKENS) < np.array([[6], [5], [4], [6]]),
    "label": np.arange(4) % 2,
}
CAUSAL = functools.partial(jax.nn.dot_product_attention, is_causal=True, scale=0.3)
CASES = {}


def case(*names, **options):
    """Registers a function of (params, batch) that returns a mean over the batch's examples."""

    def register(function):
        label = " ".join([function.__name__, *map(str, options.values())])
        CASES[label] = functools.partial(function, **options), names
        return function

    return register


def mean(tree):
    return jax.tree.map(lambda rows: rows.astype(jnp.float32).mean(0), tree)


def score(output):
    return jnp.sin(output.astype(jnp.float32)).mean()


def project(params, x):
    return [jnp.einsum("bnw,whd->bnhd", x, params[name]) for name in QKV]


def unpaired(value, grads):
    return value, {name: (grads[name].plain, grads[name].masked) for name in QKV}


@case("rollout", "threshold", rule="released")
@case("rollout", "threshold", rule="paper")
@case("rollout", "threshold", rule="fixed")
def thresholds(params, batch, rule):
    maps = arcl_jax.rollout(batch["attention"], kind="naive" if rule == "fixed" else "layerwise")
    return mean((maps, arcl_jax.threshold(maps, rule=rule)))


@case("image_masks", "update_mask_mean", "MaskMean")
def masks(params, batch):
    own = arcl_jax.image_masks(batch["attention"], query="last", valid=batch["valid"])
    shorter = arcl_jax.update_mask_mean(None, own[..., :4], jnp.ones_like(batch["label"]))
    return arcl_jax.update_mask_mean(shorter, own).mask


@case("attention_drift")
def drift(params, batch):
    return arcl_jax.attention_drift(batch["x"][:, 0], batch["x"][:, 1])


@case("protected_attention", "paired_value_and_grad", axis="query", attend=None)
@case("protected_attention", "paired_value_and_grad", axis="key", attend="causal")
def protected(params, batch, axis, attend):
    def loss(params):
        output, probabilities = arcl_jax.protected_attention(
            functools.partial(project, params),
            batch["x"],
            MASK,
            axis=axis,
            attend=attend and CAUSAL,
        )
        return score(output) + score(probabilities)

    return unpaired(*arcl_jax.paired_value_and_grad(loss)(params))


@case("paired_attention", axis="key", attend=None)
@case("paired_attention", axis="query", attend="causal")
def probed(params, batch, axis, attend):
    def loss(*both):
        qkv, probes = (project(one, batch["x"]) for one in both)
        options = {"axis": axis, "attend": attend and CAUSAL}
        return score(arcl_jax.paired_attention(*qkv, probes, MASK, **options))

    return jax.value_and_grad(loss, (0, 1))(params, params)


@case("paired_optimizer", "PairedGradient")
def optimiser(params, batch):
    tx = arcl_jax.paired_optimizer(optax.sgd(0.5, momentum=0.5), clip=None, every=2)
    state = first = tx.init(params)
    for token in (0, 1):
        masked = params["key"] * batch["x"][:, token].mean(0)[:, None, None]
        grads = params | {"key": arcl_jax.PairedGradient(params["key"], masked)}
        updates, state = tx.update(grads, state, params)
    assert jax.tree.map(jnp.result_type, state) == jax.tree.map(jnp.result_type, first)
    return optax.apply_updates(params, updates)


def as_layer(params):
    """Flax's output projection sums over the heads, which an Explicit mesh leaves to its caller."""
    out = jnp.asarray(PARAMS["value"].transpose(1, 2, 0), params["value"].dtype)
    return {name: {"kernel": kernel} for name, kernel in (params | {"out": out}).items()}


def summing_over_heads(left, right, dimensions, **options):
    spec = jax.typeof(left).sharding.spec
    options["out_sharding"] = jax.P(spec[0]) if any(spec) else None
    return jax.lax.dot_general(left, right, dimensions, **options)


LAYER = {"use_bias": False, "out_dot_general": summing_over_heads}


def through_adapter(adapter, apply, model, x, axis):
    paired = adapter.paired_value_and_grad(lambda model: score(apply(model, x)), axis=axis)
    value, grads = paired(model, MASK[None])
    pairs = jax.tree.leaves(grads, lambda node: isinstance(node, arcl_jax.PairedGradient))
    masked = [pair.masked for pair in pairs if isinstance(pair, arcl_jax.PairedGradient)]
    assert len(masked) == 3
    return value, masked, mean(adapter.attention_maps(apply, model, x))


@case("linen.paired_value_and_grad", "linen.attention_maps")
def in_linen(params, batch):
    apply = nn.MultiHeadDotProductAttention(HEADS, **LAYER).apply
    return through_adapter(linen, apply, {"params": as_layer(params)}, batch["x"], "key")


@case("nnx.paired_value_and_grad", "nnx.attention_maps")
def in_nnx(params, batch):
    from flax import nnx  # So that all other cases run on a JAX that NNX does not support yet.

    from arcl_jax import nnx as adapter

    model = nnx.eval_shape(
        lambda: nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=nnx.Rngs(0), **LAYER)
    )
    for name, own in as_layer(params).items():
        getattr(model, name).kernel = nnx.Param(own["kernel"])
    return through_adapter(
        adapter, lambda model, x: model(x, is_causal=True), model, batch["x"], "query"
    )


def apply_fn(params, inputs):
    query, key, value = project(params, inputs["x"])
    whole = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", query, key))
    rows = hc2d_jax.query_attention(whole, query="last", valid=inputs["valid"])
    return value.mean(axis=(1, 2)), rows


@case("top_mass_mask", "introspection_loss", "positive_loss", "asymmetric_loss")
def terms(params, batch):
    ours, theirs = batch["attention"][:, 0, :, 0], batch["attention"][:, 1, :, 0]
    losses = hc2d_jax.introspection_loss, hc2d_jax.positive_loss, hc2d_jax.asymmetric_loss
    weight = jnp.ones_like(batch["label"])
    values = [loss(ours, theirs, weight=weight) for loss in losses]
    return values, mean(hc2d_jax.top_mass_mask(theirs, 0.8))


@case("separation_loss", "consolidation_loss", "query_attention")
def objectives(params, batch):
    def loss(params):
        own = {"image": batch, "label": batch["label"]}
        own["snapshot_attention"] = batch["attention"][:, 0, :, 0, 1:]
        first = hc2d_jax.separation_loss(params, None, own, apply_fn=apply_fn)
        second = hc2d_jax.consolidation_loss(params, None, params, own, apply_fn=apply_fn, mass=1)
        return first[0] + second[0]

    return jax.value_and_grad(loss)(params)


@case("herd")
def herding(params, batch):
    return hc2d_jax.herd(params["query"].reshape(WIDTH, -1), 3)


def in_halves(batch):
    return jax.tree.map(lambda leaf: leaf.reshape(2, 2, *leaf.shape[1:]), batch)


def eagerly(function):
    return function(*jax.device_put((PARAMS, BATCH)))


def under_vmap(function):
    return mean(jax.jit(jax.vmap(function, (None, 0)))(PARAMS, in_halves(BATCH)))


def under_pmap(function):
    mapped = jax.pmap(lambda *inputs: jax.lax.pmean(function(*inputs), "i"), "i", in_axes=(None, 0))
    return jax.tree.map(lambda leaf: np.asarray(leaf)[0], mapped(PARAMS, in_halves(BATCH)))


def under_shard_map(function):
    @jax.shard_map(in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    def mapped(params, batch):  # Without the cast, JAX would sum the gradients over the devices.
        return jax.lax.pmean(function(jax.lax.pcast(params, "data", to="varying"), batch), "data")

    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        return jax.jit(mapped)(PARAMS, jax.device_put(BATCH, jax.P("data")))


def on_mesh(mesh, of_params, function):
    with jax.set_mesh(mesh):
        params, batch = jax.device_put(PARAMS, of_params), jax.device_put(BATCH, jax.P("data"))
        return jax.jit(function)(params, batch)


def on_the_default_mesh(function):
    return on_mesh(jax.make_mesh((4,), ("data",)), jax.P(), function)


def with_sharded_parameters(kind, function):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)
    return on_mesh(mesh, jax.P(None, "model"), function)


def in_bfloat16(function):
    def cast(leaf):
        return leaf.astype(jnp.bfloat16) if leaf.dtype == np.float32 else leaf

    return jax.jit(function)(*jax.tree.map(cast, (PARAMS, BATCH)))


WAYS = {
    "eager": eagerly,
    "vmap": under_vmap,
    "pmap": under_pmap,
    "shard_map": under_shard_map,
    "default_mesh": on_the_default_mesh,
    "auto_sharded": functools.partial(with_sharded_parameters, AxisType.Auto),
    "explicit_sharded": functools.partial(with_sharded_parameters, AxisType.Explicit),
    "bfloat16": in_bfloat16,
}


@functools.cache
def under_jit(name):
    return jax.device_get(jax.jit(CASES[name][0])(PARAMS, BATCH))


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CASES)
def test_it_gives_what_it_does_under_jit(name, way):
    found, expected = jax.device_get(WAYS[way](CASES[name][0])), under_jit(name)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert np.shape(ours) == np.shape(theirs) and np.any(theirs)
        error = np.linalg.norm(np.float32(ours) - theirs) / np.linalg.norm(theirs)
        assert error < (0.05 if way == "bfloat16" else 1e-4)


def test_every_public_name_has_a_case():
    adapters = {f"{package}.{name}" for package in ("linen", "nnx") for name in linen.__all__}
    covered = {name for _, names in CASES.values() for name in names}
    assert covered == {*arcl_jax.__all__, *hc2d_jax.__all__, *adapters}
