import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

from clvit.errors import UserError
from clvit.models import (
    Bottleneck,
    LoRA,
    Prefix,
    adapting,
    classifier,
    networks,
    pretrained,
    vit,
    with_adapters,
)
from clvit.training.step import split_params
from tests.helpers import ROOT, reopened_network, same, tiny_config

WEIGHTS = pretrained.load(str(ROOT / "tests/golden/vit/vit"), 16)
PLAIN = networks.build(
    networks.initial(tiny_config("model.image_size=16").model, 3, WEIGHTS), "float32"
)
PIXELS = np.random.default_rng(0).integers(256, size=(2, 16, 16, 3), dtype=np.uint8)
ALL = LoRA(2, ("query", "key"), 0.5), Bottleneck(3, layers=[1]), Prefix(3, layers=range(1))


def features(model, params):
    return jax.jit(lambda params: model.using(params).features(PIXELS))(params)


def as_if_trained(params):
    rng = np.random.default_rng(0)
    own, others = split_params(params, ("*/adapters/*",))
    moved = {path: rng.normal(0, 0.5, leaf.shape).astype("f4") for path, leaf in own.items()}
    return traverse_util.unflatten_dict(others | moved, sep="/")


def test_their_parameters_are_drawn_beside_the_pretrained_ones():
    model = with_adapters(PLAIN, *ALL)
    params = classifier.initial_params(model, 0, WEIGHTS)
    own, others = split_params(params, ("*/adapters/*",))
    plain = classifier.initial_params(PLAIN, 0, WEIGHTS)
    assert same(traverse_util.unflatten_dict(others, sep="/"), plain)
    assert sum(leaf.size for leaf in own.values()) == 2 * 2 * 64 + (96 + 19) + 2 * 48
    assert own["encoder/block0/adapters/lora/key/down"].shape == (16, 2)
    assert len({leaf.tobytes() for path, leaf in own.items() if path.endswith("/down")}) == 5
    by_flax = jax.eval_shape(model.init, jax.random.key(0), PIXELS, 1)["params"]
    assert jax.tree.map(np.shape, by_flax) == jax.tree.map(np.shape, params)
    trained = as_if_trained(params)
    assert same(classifier.with_adapter_params(trained, model, 1), trained)


def test_a_new_lora_or_bottleneck_changes_nothing():
    model = with_adapters(PLAIN, LoRA(), Bottleneck())
    np.testing.assert_allclose(
        features(model, classifier.initial_params(model, 0, WEIGHTS)),
        features(PLAIN, classifier.initial_params(PLAIN, 0, WEIGHTS)),
        atol=1e-6,
    )


def test_a_block_with_all_three_follows_their_equations():
    spec = vit.Spec(4, 4, 2, 1, 6, "relu", 1e-6, layer_scale=False)
    own = LoRA(1, ("query", "value"), 0.5), Bottleneck(3, 0.2), Prefix(2)
    block, rng = vit.Block(dataclasses.replace(spec, adapters=own), 0), np.random.default_rng(0)
    x = jnp.asarray(rng.normal(size=(5, 4)), "f4")
    shapes = jax.eval_shape(lambda: block.init(jax.random.key(0), x, 1))["params"]
    p = jax.tree.map(lambda leaf: rng.normal(0, 0.7, leaf.shape).astype("f4"), shapes)
    ours = jax.jit(lambda p: block.apply({"params": p}, x, 1)[0])(p)

    def norm(x, own):
        return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * own["scale"] + own["bias"]

    def dense(x, own):
        return x @ own["kernel"] + own["bias"]

    lora, narrow, prefix = (p["adapters"][name] for name in ("lora", "bottleneck", "prefix"))
    x = np.asarray(x, float)
    normed = norm(x, p["norm1"])
    q, k, v = np.split(normed @ p["qkv_kernel"] + p["qkv_bias"], 3, axis=1)
    q = q + 0.5 * normed @ lora["query"]["down"] @ lora["query"]["up"]
    v = v + 0.5 * normed @ lora["value"]["down"] @ lora["value"]["up"]
    k, v = np.vstack([prefix["key"], k]), np.vstack([prefix["value"], v])
    heads = [(np.exp(q[:, h] @ k[:, h].T / 2**0.5), v[:, h]) for h in (slice(2), slice(2, 4))]
    x = x + dense(np.hstack([w @ v / w.sum(1, keepdims=True) for w, v in heads]), p["out"])
    mlp = dense(dense(norm(x, p["norm2"]), p["mlp"]["up"]).clip(0), p["mlp"]["down"])
    beside = (x @ narrow["down"] + narrow["down_bias"]).clip(0) @ narrow["up"] + narrow["up_bias"]
    np.testing.assert_allclose(ours, x + mlp + 0.2 * beside, atol=1e-4)


def test_folding_lora_into_the_kernels_keeps_the_answers():
    model = with_adapters(PLAIN, ALL[0], LoRA(1, name="second", layers=[1]))
    params = as_if_trained(classifier.initial_params(model, 0, WEIGHTS))
    folded = adapting.folded(params, model.encoder.spec)
    np.testing.assert_allclose(features(PLAIN, folded), features(model, params), atol=1e-4)
    assert np.abs(features(PLAIN, params) - features(model, params)).max() > 0.01


def test_they_are_saved_and_adding_them_again_changes_nothing():
    model = with_adapters(PLAIN, *ALL)
    reopened = reopened_network(model)
    assert reopened.adapters == ALL and hash(reopened.adapters) == hash(ALL)
    assert with_adapters(reopened, *ALL) == reopened
    assert len(with_adapters(reopened, LoRA(4, name="second")).adapters) == 4
    assert not networks.describe(PLAIN).adapters


class Mine(LoRA):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [LoRA(2), LoRA(4)], r"has LoRA\(.*rank=2.*\n.*another name"),
        (lambda: [LoRA(0)], "rank is an int of 1 or more"),
        (lambda: [Prefix(-1)], "length is an int"),
        (lambda: [LoRA(targets="query")], "targets are some of"),
        (lambda: [Prefix(layers=(0, 2))], "layers, 0 to 1"),
        (lambda: [Prefix(layers=())], "layers, 0 to 1"),
        (lambda: [LoRA(name="a/b")], "one word"),
        (lambda: [Mine()], "Mine cannot be saved"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(UserError, match=message):
        with_adapters(PLAIN, *make())


def test_a_convit_takes_none():
    with pytest.raises(UserError, match="need a pretrained ViT"):
        with_adapters(networks.build(networks.initial(tiny_config().model, 3), "float32"), LoRA())


def test_an_attention_routine_is_refused_and_not_dropped():
    hooked = classifier.with_spec(PLAIN, attention=lambda layer, qkv, *_: qkv.query)
    with pytest.raises(UserError, match="attention routine of its own cannot be saved"):
        networks.describe(hooked)
