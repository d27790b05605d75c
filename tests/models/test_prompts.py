"""The prompts that images choose, against their papers' equations in NumPy."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import softmax

from clvit.errors import UserError
from clvit.models import Prefix, networks, prompts, with_adapters
from clvit.storage.network import Network
from tests.helpers import reopened_network

SIZES = {"patch_size": 2, "width": 6, "heads": 2, "depth": 3, "hidden": 5}
SPEC = SIZES | {"activation": "relu", "epsilon": 1e-6, "layer_scale": False}
PLAIN = networks.build(Network("vit", SPEC, 2, 4, (0.5,) * 3, (0.25,) * 3), "float32")
PIXELS = np.random.default_rng(0).integers(256, size=(6, 4, 4, 3), dtype=np.uint8)


def drawn(model, tasks=3):
    """Returns random parameters, with a row for each of the tasks where the prompts have one."""
    rng = np.random.default_rng(1)
    shapes = jax.eval_shape(model.init, jax.random.key(0), PIXELS, 1)["params"]

    def draw(leaf):
        shape = (tasks, *leaf.shape[1:]) if leaf.shape[0] == 1 else leaf.shape
        return rng.normal(0, 0.7, shape).astype("f4")

    return jax.tree.map(draw, shapes)


def norm(x, own):
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * own["scale"] + own["bias"]


def dense(x, own):
    return x @ own["kernel"] + own["bias"]


def outputs(params, pixels, in_front=None, prefixes=({}, {}, {})):
    """Runs the ViT on one image, with those tokens in front and each block's prefix."""
    encoder = params["encoder"]
    patches = ((pixels / 255 - 0.5) / 0.25).reshape(2, 2, 2, 2, 3).swapaxes(1, 2).reshape(4, -1)
    x = np.vstack([encoder["class_token"], dense(patches, encoder["embed"])]) + encoder["positions"]
    x = x if in_front is None else np.vstack([in_front, x])
    blocks = encoder["block0"], encoder["block1"], params["readout"]["block"]
    for p, prefix in zip(blocks, prefixes, strict=True):
        q, k, v = np.split(norm(x, p["norm1"]) @ p["qkv_kernel"] + p["qkv_bias"], 3, axis=1)
        k, v = np.vstack([*prefix.get("key", ()), k]), np.vstack([*prefix.get("value", ()), v])
        heads = (slice(3), slice(3, 6))
        mixed = [softmax(q[:, h] @ k[:, h].T / 3**0.5, axis=1) @ v[:, h] for h in heads]
        x = x + dense(np.hstack(mixed), p["out"])
        x = x + dense(dense(norm(x, p["norm2"]), p["mlp"]["up"]).clip(0), p["mlp"]["down"])
    return norm(x, params["readout"]["norm"])


def cosines(query, keys):
    return 1 - cdist(query[None], keys, "cosine")[0]


def as_prefix(rows):
    return {"key": rows[0], "value": rows[1]}


def assert_features(model, params, expected):
    """Each image was worked out alone, so this also shows that the batch makes no difference."""
    reopened = reopened_network(model)
    found = jax.jit(lambda params: reopened.using(params).features(PIXELS))(params)
    np.testing.assert_allclose(found, expected, atol=2e-4)


def queries(params):
    return np.array([outputs(params, pixels)[0] for pixels in PIXELS])


def telling_apart(queries):
    """Returns keys to which different images are nearest."""
    return (queries - queries.mean(axis=0)).astype("f4")


@pytest.mark.parametrize(("features", "rows"), [("prompts", slice(4)), ("class", slice(4, 5))])
def test_l2p_puts_the_prompts_with_the_nearest_keys_among_the_tokens(features, rows):
    model = with_adapters(PLAIN, prompts.Pool(size=6, length=2, picks=2, features=features))
    own = (params := drawn(model))["encoder"]["adapters"]["pool"]
    own["keys"] = telling_apart(queries(params))
    picks = [np.argsort(-cosines(query, own["keys"]))[:2] for query in queries(params)]
    assert len({frozenset(pair) for pair in picks}) > 1
    expected = [
        outputs(params, pixels, np.vstack(own["prompts"][pair]))[rows].mean(axis=0)
        for pixels, pair in zip(PIXELS, picks, strict=True)
    ]
    assert_features(model, params, expected)
    assert model.prefix_tokens == 5


def test_dualprompt_takes_the_prefix_of_the_nearest_task_that_was_learned():
    model = with_adapters(PLAIN, Prefix(2, layers=[0]), prompts.TaskPrefixes(3, layers=[1]))
    own = (params := drawn(model, tasks=3))["encoder"]["adapters"]["task_prefixes"]
    # Both learned keys point away from every query, so that a zero key would be the nearest.
    asked = queries(params)
    own["keys"] = np.float32([0 * asked[0], -asked[0], -asked[1]])
    assert max(cosines(query, own["keys"][1:]).max() for query in asked) < 0
    tasks = [1 + cosines(query, own["keys"][1:]).argmax() for query in asked]
    assert {*tasks} == {1, 2}
    shared = params["encoder"]["block0"]["adapters"]["prefix"]
    expected = [
        outputs(params, pixels, None, (shared, as_prefix(own["prefixes"][task, 0]), {}))[0]
        for pixels, task in zip(PIXELS, tasks, strict=True)
    ]
    assert_features(model, params, expected)


def test_coda_prompt_weights_every_component_by_its_cosine():
    model = with_adapters(PLAIN, prompts.Components(per_task=2, length=3, layers=[1, 0]))
    own = (params := drawn(model, tasks=3))["encoder"]["adapters"]["components"]
    for leaf in own.values():
        leaf[2] = 0

    def prefix(query, place):
        parts = (np.concatenate(own[name][:2, place]) for name in ("keys", "masks", "prefixes"))
        terms = zip(*parts, strict=True)
        return as_prefix(sum(cosines(query * mask, [key])[0] * rows for key, mask, rows in terms))

    expected = [
        outputs(params, pixels, None, (prefix(query, 1), prefix(query, 0), {}))[0]
        for pixels, query in zip(PIXELS, queries(params), strict=True)
    ]
    assert_features(model, params, expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: prompts.Pool(size=3, picks=4), "too few for 4 picks"),
        (lambda: prompts.Pool(length=0), "length is an int"),
        (lambda: prompts.TaskPrefixes(layers=[2]), "layers, 0 to 1"),
        (lambda: prompts.Components(layers=[]), "layers, 0 to 1"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(UserError, match=message):
        with_adapters(PLAIN, make())
