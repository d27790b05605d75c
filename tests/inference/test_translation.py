"""Each rule and each network gives in ONNX Runtime what it gives in JAX."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from clvit import hardware
from clvit.inference import runtime
from clvit.inference.graphs import fusions, nodes, writing
from clvit.inference.graphs.translation import translate
from clvit.models import adapters, classifier, networks, pretrained
from tests.helpers import ROOT, golden, tiny_config

RNG = np.random.default_rng(0)
X, W = (RNG.normal(size=shape).astype(np.float32) for shape in ((3, 4, 6), (4, 6)))

# Of one image's x and the weights w, both [4, 6]. Each returns what the other operators would hide.
FUNCTIONS = {
    "arithmetic": lambda x, w: [x**3, abs(x) ** w, x / x.max(), w[:1] - x[:, :1], jnp.log1p(x * x)],
    "rounding": lambda x, w: [jnp.floor(x), jnp.ceil(x), jnp.sign(x), jnp.clip(x, -0.5, w)],
    "activations": lambda x, w: [
        f(x) for f in (jax.nn.gelu, jax.nn.silu, jnp.sin, jnp.cos, jax.lax.erfc)
    ],
    "logic": lambda x, w: [(x > w).any(0) | (x != w).all(0), jnp.where(x <= 0, w > 0, ~(x < 1))],
    "softmax": lambda x, w: [
        jax.nn.softmax(x, axis=0),
        jax.nn.softmax(x - w[:, :1], axis=0),
        jax.nn.softmax(x, axis=None),
        jax.nn.logsumexp(x, axis=1),
        (e := jnp.exp(x - w[:1])) / e.sum(1, keepdims=True),
        (e := jnp.exp(x[:, :4])) / e.sum(1)[None],
    ],
    "layout": lambda x, w: [
        x.reshape(2, 1, 2, 6).transpose(3, 1, 0, 2).swapaxes(0, 2),
        jnp.concatenate([w, x, x[:0]]),
        jnp.stack([x, w], 1),
        jnp.tile(x, (2, 3)),
        jnp.pad(x, ((1, 0), (2, 3)), constant_values=7),
        jax.lax.slice(x, (1, 0), (4, 6), (1, 2)),
        jnp.broadcast_to(x[:, None], (2, 4, 3, 6)),
    ],
    "products": lambda x, w: [
        w @ x.T,
        x[0] @ x[1],
        jnp.einsum("abc,adc->dab", x.reshape(2, 2, 6), w.reshape(2, 2, 6)),
        jnp.einsum("abc,bca->a", x.reshape(2, 3, 4), w.reshape(3, 4, 2)),
        *jnp.split((x @ w.T + w[None, :, 0]) * w[None, :, 1], [1], axis=1),
        *jnp.split((x @ w.T + w[None, :, 0]) * w[:, 1:2], [1], axis=0),
    ],
    "choices": lambda x, w: [
        *jax.lax.top_k(x, 2),
        x.argmin(0),
        jax.nn.one_hot(x.argmax(1), 6),
        w[x.argmax(0)],
        x[:, np.array([[5, 0], [2, 2]])],
        jnp.take_along_axis(x, x.argmax(1)[:, None], axis=1),
    ],
}


def run(output, **inputs):
    return writing.session_of({"output": output}).run(None, inputs)[0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_rules_match_jax(name):
    function = FUNCTIONS[name]
    x = nodes.given("x", W.shape, np.float32)
    results = translate(lambda weights, x: function(x, weights["w"]), {"w": W}, x)
    outputs = {f"result{place}": node for place, node in enumerate(results)}
    onnx.checker.check_model(writing.as_model(outputs), full_check=True)
    ours = writing.session_of(outputs).run(None, {"x": X})
    for got, expected in zip(ours, jax.jit(jax.vmap(function, (0, None)))(X, W), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)


def test_a_primitive_without_a_rule_is_named_only_if_it_is_needed():
    x = nodes.given("x", W.shape, np.float32)
    with pytest.raises(nodes.Untranslatable, match="JAX's sort"):
        translate(lambda _, x: jnp.sort(x), {}, x)
    assert translate(lambda _, x: (jnp.sort(x), -x)[1], {}, x).op == "Neg"


def opened(name, side):
    backbone = pretrained.load(str(ROOT / "tests/golden/vit" / name), side)
    network = networks.initial(tiny_config(f"model.image_size={side}").model, 3, backbone)
    pixels = np.random.default_rng(side).integers(256, size=(2, side, side, 3), dtype=np.uint8)
    return network, backbone.params, pixels


@pytest.mark.parametrize(
    "name", sorted(path.name for path in (ROOT / "tests/golden/vit").iterdir())
)
def test_every_family_matches_transformers(name):
    network, params, pixels = opened(name, 24)
    expected = (golden("vit") | golden("families"))[f"{name}_24"]
    standard = runtime.embedding(network, params)
    for output in (standard, fusions.with_attention_kernel(standard)):
        np.testing.assert_allclose(run(output, pixels=pixels), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted(path.name for path in (ROOT / "tests/golden/vit").iterdir())
)
def test_every_family_matches_transformers_on_openvino(name, monkeypatch):
    monkeypatch.setenv("CLVIT_CPU_ENGINE", "openvino")
    network, params, pixels = opened(name, 24)
    expected = (golden("vit") | golden("families"))[f"{name}_24"][0]
    for int8, tolerance in ((False, 1e-4), (True, 0.05)):
        embedding = runtime.Runtime(network, params, int8).embed(pixels[0], 1)
        assert np.linalg.norm(embedding - expected) < tolerance * np.linalg.norm(expected)


def test_a_vit_is_written_in_whole_operators():
    network, params, _ = opened("dinov2", 16)
    standard = runtime.embedding(dataclasses.replace(network, is_joined=True), params)
    ops, own = (
        collections.Counter(node.op for node in nodes.in_order([output]) if node.varies)
        for output in (standard, fusions.with_attention_kernel(standard))
    )
    assert (ops["LayerNormalization"], ops["Softmax"], ops["Gelu"], ops["Mul"]) == (5, 2, 2, 0)
    # The one transpose that is left cuts the patches.
    assert (own["com.microsoft.MultiHeadAttention"], own["Transpose"]) == (2, 1)


def with_every_adapter():
    network, _, _ = opened("dinov2", 16)
    every = (kind(layers=(0,)) for kind in adapters.KINDS.values())
    return adapters.with_adapters(
        networks.build(dataclasses.replace(network, is_joined=True), "float32"), *every
    )


def convit(*overrides):
    return networks.build(networks.initial(tiny_config(*overrides).model, 4), "float32")


@pytest.mark.parametrize(
    "build",
    [
        with_every_adapter,
        lambda: convit("model.stem=convolutional"),
        lambda: classifier.with_task_tokens(convit("model.stem=linear"), (2, 1, 1)),
        lambda: classifier.with_task_tokens(convit("model.patch_size=8"), (2, 1, 1)),
        lambda: classifier.with_backbones(convit("model.stem=convolutional"), 2),
    ],
    ids=["adapters", "convit", "dytox", "dytox_on_one_patch", "der"],
)
@pytest.mark.parametrize(
    "library", ["onnxruntime", pytest.param("openvino", marks=pytest.mark.slow)]
)
def test_the_other_networks_match_jax(build, library, monkeypatch):
    monkeypatch.setenv("CLVIT_CPU_ENGINE", library)
    model, rng = build(), np.random.default_rng(0)
    pixels = rng.integers(256, size=(3, model.image_size, model.image_size, 3), dtype=np.uint8)
    # All are drawn anew, since an adapter starts with no effect.
    shapes = jax.eval_shape(model.init, jax.random.key(0), pixels, 1)["params"]
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(leaf.dtype), shapes)
    expected = jax.jit(lambda params: model.using(params).embed(pixels))(params)
    output = fusions.with_attention_kernel(runtime.embedding(networks.describe(model), params))
    np.testing.assert_allclose(run(output, pixels=pixels), expected, atol=1e-4)
    for int8, tolerance in ((False, 1e-4), (True, 0.05)):
        embedding = runtime.Runtime(networks.describe(model), params, int8).embed(pixels[0], 1)
        assert np.linalg.norm(embedding - expected[0]) < tolerance * np.linalg.norm(expected[0])


def test_a_machine_with_a_gpu_translates_too():
    model, pixels = with_every_adapter(), np.zeros((1, 16, 16, 3), np.uint8)
    shapes = jax.eval_shape(model.init, jax.random.key(0), pixels, 1)["params"]
    params = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)
    with hardware.assuming("gpu"):
        assert "barrier" in str(jax.make_jaxpr(lambda own: model.using(own).embed(pixels))(params))
        output = runtime.embedding(networks.describe(model), params)
    assert np.isfinite(run(output, pixels=pixels)).all()
