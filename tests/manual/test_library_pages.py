"""The Python of the libraries' page, and the examples that it links to."""

import re
import runpy
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import arcl_jax
from tests.arcl.test_adapters import LAYERS, MASKS, X
from tests.arcl.test_any_loss import block_loss, drawn
from tests.helpers import ROOT, run_with_lone_copy, same
from tests.manual.test_snippets import follow


def batch_of(length):
    tokens = np.random.default_rng(length).integers(1, 50, (4, length))
    return tokens * (np.arange(length) < length - np.arange(4)[:, None]), np.arange(4)


@pytest.fixture(scope="module")
def followed():
    names = {"tasks": [[batch_of(8)], [batch_of(10)]], "linen_loss": block_loss}
    with jax.set_mesh(None):  # The page sets a mesh, which must not outlast it.
        return follow("own-loop", names), jax.sharding.get_mesh()


@pytest.fixture
def page(followed):
    names, mesh = followed
    with jax.set_mesh(mesh):
        yield names


@pytest.mark.slow
def test_own_loop(page):
    masks, model = np.asarray(page["masks"]), nnx.clone(page["model"])
    assert masks.shape == (2, 10) and not masks[:, 0].any() and 0 < masks[:, 1:].mean() < 1

    def stepped(masks, optimizer):
        page["step"](model, optimizer, masks, page["tokens"], page["labels"])
        return np.asarray(model.layers[0].key.kernel[...])

    before = np.asarray(model.layers[0].key.kernel[...])
    assert np.array_equal(stepped(0 * page["masks"], page["optimizer"]), before)
    assert not np.array_equal(stepped(page["masks"], page["optimizer"]), before)
    for unwrapped in (optax.adam(1e-3), optax.sgd(1e-3)):
        with pytest.raises((TypeError, ValueError), match="PairedGradient"):
            stepped(page["masks"], nnx.Optimizer(model, unwrapped, wrt=page["is_trained"]))


@pytest.mark.slow
def test_hc2d_on_the_causal_model(page):
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((page["grads"], page["terms"])))

    def of_attention(params):
        terms = page["consolidate"](params, drawn(0, params), page["batch"])[1]
        return terms["positive"] + terms["asymmetric"]

    value, grads = jax.jit(jax.value_and_grad(of_attention))(drawn(1, page["snapshot"]))
    assert value > 0 and np.any(grads["layers"][1]["query"]["kernel"][...])


@pytest.mark.slow
def test_linen_and_attention_of_ones_own(page):
    tx, layer = arcl_jax.paired_optimizer(optax.adam(0.1)), jax.device_get(LAYERS[0])
    state = TrainState.create(apply_fn=None, params={"params": {"attention": layer}}, tx=tx)
    after = page["train_step"](state, 0 * MASKS[:1], np.asarray(X)).params["params"]["attention"]
    assert [name for name in layer if not same(layer[name], after[name])] == ["out"]

    kernels = [layer[name]["kernel"] for name in ("query", "key", "value")]
    _, pairs = page["own_gradients"](kernels, np.asarray(X), np.zeros(5))
    assert [(pair.plain.any(), pair.masked.any()) for pair in pairs] == [(True, False)] * 3


@pytest.mark.slow
def test_the_text_example_runs_on_a_lone_copy_and_its_masks_hold_the_model_back(tmp_path):
    script = shutil.copy(ROOT / "examples/nnx_text.py", tmp_path)
    printed = run_with_lone_copy("arcl_jax", tmp_path, script, "--steps=10")
    first, unmasked, masked, _ = map(float, re.findall(r"([\d.]+) on Python", printed))
    assert unmasked < masked < first


@pytest.mark.slow
def test_equinox_with_lora(capsys):
    names = runpy.run_path(str(ROOT / "examples/equinox_lora.py"), run_name="__main__")
    free, half, held = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert free > 0 and 0 < half != free and held == 0
    layer, x = names["layer"], names["batch"][0, 0]
    ours = jax.jit(lambda: names["attend"](names["factors"], layer, np.ones(6), x))()
    np.testing.assert_allclose(ours, jax.jit(lambda: layer(x, x, x))(), atol=1e-5)
