"""The adapters against equation 5 written out in NumPy, on the awkward forms of real ViTs."""

import re
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest
from flax import nnx
from flax.core import freeze

import arcl_jax
from arcl_jax import linen
from arcl_jax import nnx as arcl_nnx
from tests.helpers import ROOT, run_with_lone_copy

RNG = np.random.default_rng(0)
X, MASKS = jnp.asarray(RNG.normal(size=(4, 5, 6)), "f4"), RNG.random((2, 5)).astype("f4")
QKV = ("query", "key", "value")
SHAPES = dict.fromkeys(QKV, (6, 2, 3)) | {"out": (2, 3, 6)}
LAYERS = [
    {
        name: {"kernel": jnp.asarray(RNG.normal(0, 0.5, shape), "f4")}
        for name, shape in SHAPES.items()
    }
    for _ in range(2)
]
STACKED = jax.tree.map(lambda *leaves: jnp.stack(leaves), *LAYERS)
AXES = ["key", "query"]


def is_pair(node):
    return isinstance(node, arcl_jax.PairedGradient)


def apart(paired):
    """Makes it return (value, plain, masked), with None in `masked` for what is not protected."""

    def function(*arguments):
        value, grads = paired(*arguments)
        plain = jax.tree.map(lambda g: g.plain if is_pair(g) else g, grads, is_leaf=is_pair)
        masked = jax.tree.map(lambda g: g.masked if is_pair(g) else None, grads, is_leaf=is_pair)
        return value, plain, masked

    return function


def in_linen(loss, **options):
    return apart(linen.paired_value_and_grad(loss, **options))


def in_nnx(loss, **options):
    return apart(arcl_nnx.paired_value_and_grad(loss, **options))


def score(x):
    return jnp.sin(x.mean(1)).sum()  # It pools, as a model with no class token does.


def by_hand(axis):
    """Returns the attention, and each layer's masked gradients, from full attention matrices."""

    def forward(nudges):
        x, kept = X, []
        for layer, (to_scores, to_output) in zip(LAYERS, nudges, strict=True):
            q, k, v = (jnp.einsum("bnw,whd->bhnd", x, layer[name]["kernel"]) for name in QKV)
            attention = jax.nn.softmax(q @ k.mT / np.sqrt(3) + to_scores)
            kept.append((x, q, k, attention))
            x = x + jnp.einsum("bhnd,hdw->bnw", attention @ v + to_output, layer["out"]["kernel"])
        return score(x), kept

    nudges = [(jnp.zeros((4, 2, 5, 5)), jnp.zeros((4, 2, 5, 3)))] * 2
    cotangents, kept = jax.device_get(jax.jit(jax.grad(forward, has_aux=True))(nudges))
    masked = []
    for mask, (d_scores, d_output), (x, q, k, attention) in zip(
        MASKS, cotangents, kept, strict=True
    ):
        mask = mask[None, :] if axis == "key" else mask[:, None]
        d_scores = d_scores * mask / np.sqrt(3)
        parts = d_scores @ k, d_scores.mT @ q, (attention * mask).mT @ d_output
        masked.append([np.einsum("bnw,bhnd->whd", x, part) for part in parts])
    return np.stack([layer[3] for layer in kept], axis=1), np.array(masked)


def attention_layer(name="attention", **options):
    return nn.MultiHeadDotProductAttention(2, use_bias=False, name=name, **options)


class Unrolled(nn.Module):
    attention_fn: Callable = nn.dot_product_attention

    @nn.compact
    def __call__(self, x):
        for name in ("z_first", "a_second"):  # They run in another order than they sort.
            x += attention_layer(name, attention_fn=self.attention_fn)(x, sow_weights=True)
        return x


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + attention_layer()(x, x), None


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x):
        blocks = nn.scan(
            nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return blocks(name="blocks")(x, None)[0]


class Pooled(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = Unrolled(name="body")(x)
        return attention_layer("pool")(jnp.ones((len(x), 1, 6)), x)


UNROLLED = {"params": {"z_first": LAYERS[0], "a_second": LAYERS[1]}}


def kernels(layer):
    return np.array([layer[name]["kernel"] for name in QKV])


def check_linen(model, params, axis, x=X):
    def loss(params, x):
        return score(model.apply(params, x))

    value, grads, masked = jax.jit(in_linen(loss, axis=axis))(params, MASKS, x)
    expected = jax.jit(jax.value_and_grad(loss))(params, x)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), (value, grads), expected)
    return masked["params"], jax.jit(
        lambda params, x: linen.attention_maps(model.apply, params, x)
    )(params, x)


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("wrap", [dict, freeze])
def test_linen(axis, wrap):
    masked, maps = check_linen(Unrolled(), wrap(UNROLLED), axis)
    attention, expected = by_hand(axis)
    np.testing.assert_allclose(maps, attention, atol=1e-5)
    np.testing.assert_allclose(
        [kernels(masked["z_first"]), kernels(masked["a_second"])], expected, atol=1e-5
    )
    assert len(jax.tree.leaves(masked)) == 6


@pytest.mark.parametrize("axis", AXES)
def test_linen_under_scan_and_remat_with_stacked_kernels(axis):
    masked, maps = check_linen(Scanned(), {"params": {"blocks": {"attention": STACKED}}}, axis)
    attention, expected = by_hand(axis)
    np.testing.assert_allclose(maps, attention, atol=1e-5)
    np.testing.assert_allclose(
        kernels(masked["blocks"]["attention"]).swapaxes(0, 1), expected, atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:SelfAttention will be deprecated")
def test_wrapped_layers_and_no_class_token():
    class Wrapped(nn.Module):
        @nn.compact
        def __call__(self, x):
            x += nn.remat(nn.MultiHeadAttention)(2, use_bias=False, name="z_first")(x)
            return x + nn.SelfAttention(2, use_bias=False, name="a_second")(x)

    masked, maps = check_linen(Wrapped(), UNROLLED, "query")
    ours = [kernels(masked["z_first"]), kernels(masked["a_second"])]
    np.testing.assert_allclose(ours, by_hand("query")[1], atol=1e-5)
    mask = arcl_jax.update_mask_mean(None, arcl_jax.image_masks(maps, prefix_tokens=0)).mask
    assert mask.shape == MASKS.shape and mask[:, 0].any()  # The first token is a patch like any.


def test_a_pooling_head_is_left_alone():
    masked, maps = check_linen(
        Pooled(), {"params": {"body": UNROLLED["params"], "pool": LAYERS[0]}}, "query"
    )
    assert not jax.tree.leaves(masked["pool"]) and len(jax.tree.leaves(masked["body"])) == 6
    np.testing.assert_allclose(maps, by_hand("query")[0], atol=1e-5)


def test_boxed_kernels_and_a_routine_of_ones_own():
    model = Unrolled(lambda q, k, v, module: jax.nn.dot_product_attention(q, k, v))
    params = jax.tree.map(lambda kernel: nn.Partitioned(kernel, (None, None, None)), UNROLLED)

    def loss(params):
        return score(model.apply(params, X))

    masked = jax.jit(in_linen(loss))(params, MASKS)[2]["params"]
    np.testing.assert_allclose(
        kernels(nn.unbox(masked["z_first"])), by_hand("query")[1][0], atol=1e-5
    )
    with pytest.raises(ValueError, match="its own attention_fn"):
        in_linen(loss, axis="key")(params, MASKS)


def test_where_aux_sowing_and_the_first_task():
    def loss(params):
        x, sown = Unrolled().apply(params, X, mutable="intermediates")
        return score(x), sown["intermediates"]["a_second"]["attention_weights"]

    paired = jax.jit(in_linen(loss, has_aux=True, where=lambda path: "second" in path))
    (_, (sown,)), _, masked = paired(UNROLLED, MASKS[1:])
    attention, expected = by_hand("query")
    np.testing.assert_allclose(sown, attention[:, 1], atol=1e-5)
    np.testing.assert_allclose(kernels(masked["params"]["a_second"]), expected[1], atol=1e-5)
    assert len(jax.tree.leaves(masked)) == 3 and not jax.tree.leaves(paired(UNROLLED, None)[2])


def test_the_running_mean_is_not_taken_for_its_mask(monkeypatch):
    mean = arcl_jax.update_mask_mean(None, jnp.ones((1, 2, 3)))
    monkeypatch.setattr(jaxtyping.config, "jaxtyping_disable", True)  # Users run without it.
    with pytest.raises(ValueError, match=r"running mean's \.mask"):
        in_linen(score)({"params": {}}, mean)


def test_linen_mistakes():
    dense = {"params": {"kernel": jnp.ones((6, 1)), "bias": jnp.ones(1)}}
    with pytest.raises(ValueError, match="Found no self-attention layer"):
        linen.attention_maps(nn.Dense(1).apply, dense, X)
    with pytest.raises(ValueError, match="Found no self-attention layer"):
        in_linen(lambda params: score(nn.Dense(1).apply(params, X)))(dense, None)
    with pytest.raises(ValueError, match=r"masks must be \[2, tokens\]"):
        in_linen(lambda params: score(Unrolled().apply(params, X)))(UNROLLED, MASKS[:1])
    assert np.isnan(
        linen.attention_maps(lambda params: Unrolled().apply(params, X).argmax(), UNROLLED)
    ).all()


def nnx_layer(weights, **options):
    layer = nnx.MultiHeadAttention(2, 6, use_bias=False, decode=False, rngs=nnx.Rngs(0), **options)
    for name, values in weights.items():
        getattr(layer, name).kernel = nnx.Param(values["kernel"])
    return layer


class NnxModel(nnx.Module):
    def __init__(self, scanned):
        self.scanned = scanned
        self.layers = nnx_layer(STACKED) if scanned else nnx.List(map(nnx_layer, LAYERS))
        self.calls = nnx.BatchStat(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        if self.scanned:
            block = nnx.remat(lambda x, layer: x + layer(x))
            return nnx.scan(block, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)
        for layer in self.layers:
            x += layer(x)
        return x


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("scanned", [False, True])
def test_nnx(axis, scanned):
    def loss(model):
        return score(model(X))

    model, (attention, expected) = NnxModel(scanned), by_hand(axis)
    graph = nnx.graphdef(model)
    value, grads, masked = nnx.jit(in_nnx(loss, axis=axis))(model, MASKS)
    assert model.calls[...] == 1 and nnx.graphdef(model) == graph
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5),
        (value, grads),
        nnx.jit(nnx.value_and_grad(loss))(model),
    )
    layers = nnx.to_pure_dict(masked)["layers"]
    ours = kernels(layers).swapaxes(0, 1) if scanned else [kernels(layers[0]), kernels(layers[1])]
    np.testing.assert_allclose(ours, expected, atol=1e-5)
    maps = nnx.jit(lambda model: arcl_nnx.attention_maps(NnxModel.__call__, model, X))(model)
    np.testing.assert_allclose(maps, attention, atol=1e-5)


def test_nnx_mistakes():
    with pytest.raises(ValueError, match="Found no self-attention layer"):
        arcl_nnx.attention_maps(nnx.Linear.__call__, nnx.Linear(6, 1, rngs=nnx.Rngs(0)), X)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linen_vit.py", "nnx_vit.py"])
def test_the_examples_run_on_a_lone_copy_and_drift_less(tmp_path, name):
    (tmp_path / name).write_text((ROOT / "examples" / name).read_text())
    unmasked, masked = map(
        float, re.findall(r"([\d.]+)%", run_with_lone_copy("arcl_jax", tmp_path, name))
    )
    assert 0 < masked < unmasked
