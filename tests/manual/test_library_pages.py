"""The Python of the two libraries' pages, and the example that needs Equinox."""

import runpy

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import hc2d_jax
from tests.arcl.test_any_loss import drawn
from tests.helpers import ROOT, same
from tests.manual.test_snippets import follow

IMAGES, LABELS = drawn(0, np.zeros((2, 8, 8))), np.arange(2)
LAYER = "MultiHeadDotProductAttention_"


@pytest.fixture(scope="module")
def vit():
    example = runpy.run_path(str(ROOT / "examples/linen_vit.py"))
    params = jax.jit(example["model"].init)(jax.random.key(0), IMAGES)
    names = {"jax": jax, "jnp": jnp, "optax": optax, "model": example["model"], "params": params}
    return names | {"loss_fn": lambda params, batch: example["loss_fn"](params, *batch)}


@pytest.fixture(scope="module")
def arcl(vit):
    x, *kernels = jax.device_put(drawn(1, [np.zeros((2, 3, 12)), *[np.zeros((12, 12))] * 3]))
    names = {"x": x, "kernels": tuple(kernels), "biases": (jnp.zeros(12),) * 3}
    names |= {"mask": jnp.array([0, 0.5, 1]), "rest_of_model": jnp.sum}
    return follow("arcl-library", vit | names)


@pytest.mark.slow
def test_arcl_library(arcl):
    np.testing.assert_allclose(arcl["masked"], arcl["probe_grads"], atol=1e-5)
    assert not np.allclose(arcl["masked"], arcl["plain"])
    assert jax.tree.map_with_path(arcl["is_frozen"], {"positions": 0}) == {"positions": True}

    params, batch = arcl["params"], (IMAGES, LABELS)
    masks = arcl["add_masks"](None, params, IMAGES).mask
    state = TrainState.create(apply_fn=None, params=params, tx=arcl["tx"])
    after, _ = arcl["step"](params, state.opt_state, masks, batch)
    first, last = (
        [tree["params"][f"{LAYER}{k}"]["value"]["kernel"] for tree in (params, after)] for k in "01"
    )
    assert not np.array_equal(*first) and np.array_equal(*last)
    assert np.array_equal(params["params"]["positions"], after["params"]["positions"])
    state = arcl["train_step"](state, masks, batch)
    assert state.step == 1 and same(state.params, after)

    pair = drawn(2, (np.zeros((32, 2)), np.zeros((2, 32))))
    factors = {f"params/{LAYER}0/{name}/kernel": pair for name in ("query", "value")}
    _, plain, masked = arcl["lora_gradients"](factors, 0 * masks, batch)
    assert [leaf.any() for leaf in jax.tree.leaves((plain, masked))] == [True] * 4 + [False] * 4


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dropout(0.5, deterministic=not train)(nn.BatchNorm(not train, momentum=0.0)(x))
        return x, nn.softmax(x)[:, None]


@pytest.fixture(scope="module")
def hc2d(vit):
    def apply_fn(params, images):
        return images @ params, jax.nn.softmax(images @ params)[:, None]

    networks = drawn(3, dict.fromkeys(("params", "snapshot", "hippocampal"), np.zeros((4, 5))))
    names = {"hc2d_jax": hc2d_jax, "apply_fn": apply_fn, "network": Noisy()}
    names["batch"] = {"image": jnp.eye(4), "label": jnp.arange(4)}
    return follow("hc2d-library", vit | networks | names)


@pytest.mark.slow
def test_hc2d_library(hc2d):
    assert hc2d["grads"].any() and hc2d["terms"]["positive"] > 0
    network = Noisy().init(jax.random.key(0), jnp.eye(4), False)
    (grads, stats), (others, _) = (
        hc2d["separate"](*[network["params"], network["batch_stats"]] * 2, hc2d["batch"], key)
        for key in map(jax.random.key, (0, 1))
    )
    assert not same(grads, others)
    np.testing.assert_allclose(stats["BatchNorm_0"]["mean"], 0.25)


@pytest.mark.slow
def test_hc2d_under_arcls_masks(vit, hc2d):
    params, batch = vit["params"], {"image": IMAGES, "label": LABELS}
    (_, plain, masked), (_, other, _) = (
        hc2d["paired"](params, np.ones((2, 17)), drawn(seed, params), batch) for seed in (0, 1)
    )
    plain, masked, other = (
        tree["params"][f"{LAYER}1"]["query"]["kernel"] for tree in (plain, masked, other)
    )
    assert not np.allclose(plain, other)  # The teacher matters, so the attention has a gradient.
    np.testing.assert_allclose(masked, plain, atol=1e-7)


@pytest.mark.slow
def test_equinox_with_lora(capsys):
    names = runpy.run_path(str(ROOT / "examples/equinox_lora.py"), run_name="__main__")
    free, half, held = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert free > 0 and 0 < half != free and held == 0
    layer, x = names["layer"], names["batch"][0, 0]
    ours = jax.jit(lambda: names["attend"](names["factors"], layer, jnp.ones(6), x))()
    np.testing.assert_allclose(ours, jax.jit(lambda: layer(x, x, x))(), atol=1e-5)
