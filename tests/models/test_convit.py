import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from clvit.config import default_config
from clvit.models import classifier, convit, layers, networks
from tests.helpers import golden, tiny_config

GOLDEN = golden("dytox")
SPEC = convit.Spec(
    patch_size=4, width=24, heads=4, depth=2, mlp_ratio=4, drop_path=0.1, stem="linear"
)


def dense(name):
    return {"kernel": GOLDEN[f"{name}_w"], "bias": GOLDEN[f"{name}_b"]}


def norm(name):
    return {"scale": GOLDEN[f"{name}_scale"], "bias": GOLDEN[f"{name}_shift"]}


def block(name):
    attend = {part: GOLDEN[f"{name}_{part}_w"] for part in ("query", "key", "value")}
    if name != "dec":
        attend = {part: {"kernel": kernel} for part, kernel in attend.items()}
        attend |= {"position": dense(f"{name}_pos"), "gate": GOLDEN[f"{name}_gate"]}
    return {
        "norm1": norm(f"{name}_ln1"),
        "norm2": norm(f"{name}_ln2"),
        "attend": attend | {"out": dense(f"{name}_out")},
        "mlp": {"up": dense(f"{name}_up"), "down": dense(f"{name}_down")},
    }


ENCODER = {
    "embed": {"kernel": GOLDEN["patch_w"].reshape(-1, 24), "bias": GOLDEN["patch_b"]},
    "positions": GOLDEN["position"],
    "block0": block("enc0"),
    "block1": block("enc1"),
}


def test_encoder_matches_dytox():
    tokens = jax.jit(convit.Encoder(SPEC).apply)({"params": ENCODER}, GOLDEN["images"])
    np.testing.assert_allclose(tokens, GOLDEN["encoder_out"], atol=1e-5)


def test_class_attention_and_heads_match_dytox():
    (embeddings, over_patches), sown = convit.ClassAttentionBlock(SPEC).apply(
        {"params": block("dec")},
        jnp.asarray(GOLDEN["task_tokens"]),
        jnp.asarray(GOLDEN["encoder_out"]),
        mutable="intermediates",
    )
    np.testing.assert_allclose(embeddings, GOLDEN["embeddings"], atol=1e-5)
    np.testing.assert_allclose(
        sown["intermediates"]["attend"]["attention"][0], GOLDEN["attention"], atol=1e-5
    )
    without_self = GOLDEN["attention"][..., 1:]
    np.testing.assert_allclose(
        over_patches, without_self / without_self.sum(-1, keepdims=True), atol=1e-5
    )
    logits = [
        classifier.Head(24, 3, has_norm=True).apply(
            {"params": {"norm": norm(f"head{k}_ln"), "linear": dense(f"head{k}")}}, embeddings[:, k]
        )
        for k in range(2)
    ]
    np.testing.assert_allclose(np.hstack(logits), GOLDEN["logits"], atol=1e-5)


def test_more_class_tokens_than_patches_match_dytox_too():
    copies = GOLDEN["encoder_out"].shape[1]
    embeddings, _ = jax.jit(convit.ClassAttentionBlock(SPEC).apply)(
        {"params": block("dec")}, np.tile(GOLDEN["task_tokens"], (copies, 1)), GOLDEN["encoder_out"]
    )
    np.testing.assert_allclose(embeddings, np.tile(GOLDEN["embeddings"], (1, copies, 1)), atol=1e-5)


def test_the_convolutional_stem_matches_sums_over_windows():
    stem = convit.ConvolutionalStem(dataclasses.replace(SPEC, width=10))  # 3, 5 and 10 channels.
    x = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)
    tokens, variables = jax.jit(stem.init_with_output)(jax.random.key(0), x)
    for name in ("Conv_0", "Conv_1"):
        padded = np.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
        x = np.einsum("byxcij,ijco->byxo", windows, variables["params"][name]["kernel"]).clip(0)
    x = x.reshape(-1, 10)
    normed = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(tokens, normed, atol=1e-4)


@pytest.mark.parametrize(("classes", "count"), [(100, 10_723_984), (10, 10_689_334)])
def test_parameter_count_of_base(classes, count):
    model = networks.build(networks.initial(default_config().model, classes), "float32")
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 32, 32, 3), np.uint8), 1)
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])) == count


def test_gpsa_starts_as_a_convolution():
    attention = convit.GatedPositionalAttention(dataclasses.replace(SPEC, heads=12))
    params = attention.init(jax.random.key(0), jnp.zeros((16, 24)), 1)["params"]
    np.testing.assert_array_equal(params["position"]["kernel"][:, :9], GOLDEN["init12_pos_w"])
    assert 0 < np.abs(params["position"]["kernel"][:, 9:]).max() < 0.1
    np.testing.assert_array_equal(params["value"]["kernel"], np.eye(24))
    np.testing.assert_array_equal(params["gate"], np.ones(12))


def test_drop_path_follows_the_example_not_its_place():
    encode = jax.jit(convit.Encoder(dataclasses.replace(SPEC, drop_path=0.9)).apply)
    images, seeds = GOLDEN["images"], np.arange(5, dtype=np.uint32)
    forward = encode({"params": ENCODER}, images, seeds)
    backward = encode({"params": ENCODER}, images[::-1], seeds[::-1])
    np.testing.assert_allclose(forward, backward[::-1], atol=1e-5)
    assert not np.allclose(forward, encode({"params": ENCODER}, images, seeds + 5), atol=1e-3)


def test_drop_path_rescales_the_survivors():
    dropped = layers.drop_path(jnp.ones((4, 1)), jnp.array([0.1, 0.9]), rate=0.2)
    np.testing.assert_allclose(dropped[:, 0], [0, 0, 1.25, 1.25])


@pytest.fixture(scope="module")
def small():
    model = networks.build(networks.initial(tiny_config().model, 6), "float32")
    pixels = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)
    return model, jax.device_put(classifier.initial_params(model, 0)), pixels


def test_unseen_classes_are_masked_and_attention_is_sown_on_request(small):
    model, params, pixels = small
    (logits, _), sown = model.apply({"params": params}, pixels, 4, mutable="intermediates")
    assert np.isfinite(logits[:, :4]).all() and np.isneginf(logits[:, 4:]).all()
    maps = jax.tree.leaves(sown)
    assert [leaf.shape for leaf in maps] == [(3, 2, 4, 4), (3, 1, 2, 5)]
    for leaf in maps:
        np.testing.assert_allclose(leaf.sum(-1), 1, atol=1e-5)


def test_bfloat16_is_close_and_survives_huge_attention_logits(small):
    model, params, pixels = small
    half = jax.jit(networks.build(networks.initial(tiny_config().model, 6), "bfloat16").apply)
    logits, attention = half({"params": params}, pixels, 6)
    assert logits.dtype == attention.dtype == jnp.float32
    exact = model.apply({"params": params}, pixels, 6)[0]
    assert 0 < np.abs(logits - exact).max() < 0.1

    def enlarge(path, leaf):
        return leaf * 1e7 if "query" in jax.tree_util.keystr(path) else leaf

    outputs = half({"params": jax.tree.map_with_path(enlarge, params)}, pixels, 6)
    assert all(np.isfinite(output).all() for output in outputs)
