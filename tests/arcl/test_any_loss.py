"""A mask of ones changes nothing, whatever the loss and however the model runs its layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import hc2d_jax
from tests.arcl.test_adapters import (
    AXES,
    LAYERS,
    MASKS,
    STACKED,
    Block,
    X,
    in_linen,
    in_nnx,
    nnx_layer,
    score,
)

ONES = np.ones((2, 5), "f4")
pytestmark = pytest.mark.filterwarnings("ignore:Using 'Module.sow")


def drawn(seed, like):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.5, np.shape(leaf)).astype("f4"), like)


def squares(tree):
    return sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(tree))


def class_attention(attention):
    return attention[:, :, 0, 1:] / attention[:, :, 0, 1:].sum(-1, keepdims=True)


def assert_unmasked(result, expected, protected):
    """The value and the plain gradient are JAX's own, and the masked gradient is the plain one."""
    value, plain, masked = result
    for ours, theirs in zip(*map(jax.tree.leaves, ((value, plain), expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * (1 + np.abs(theirs).max()))
    plain, masked = (dict(jax.tree.leaves_with_path(tree)) for tree in (plain, masked))
    assert len(masked) == protected
    for path, grad in masked.items():
        assert grad.any()
        np.testing.assert_allclose(grad, plain[path], atol=1e-6 * np.abs(grad).max())


class Sowing(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        layer = nn.MultiHeadDotProductAttention(2, dropout_rate=0.2, normalize_qk=True)
        return x + layer(x, deterministic=False, sow_weights=True), None


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x):
        axes, rngs = {"params": 0, "intermediates": 0}, {"params": True, "dropout": True}
        return nn.scan(Sowing, variable_axes=axes, split_rngs=rngs, length=2)()(x, None)[0]


def linen_apply(params, x):
    rngs = {"dropout": jax.random.key(0)}
    x, sown = Scanned().apply(params, x, mutable="intermediates", rngs=rngs)
    return x.mean(1), class_attention(jax.tree.leaves(sown)[0][-1])


def linen_loss(params, snapshot, x, weights):
    batch = {"image": x, "label": jnp.arange(4)}
    terms = [
        hc2d_jax.consolidation_loss(params, snapshot, snapshot, batch, apply_fn=linen_apply)[0],
        jnp.sin(9 * linen_apply(params, x)[1]).sum(),
        optax.tree.norm(params),
        squares(optax.tree.sub(params, snapshot)),
    ]
    return weights @ jnp.stack(terms)


@pytest.mark.parametrize("axis", AXES)
def test_linen(axis):
    shapes = jax.eval_shape(Scanned().init, jax.random.key(0), X)["params"]
    paired = jax.jit(in_linen(linen_loss, axis=axis))
    reference = jax.jit(jax.value_and_grad(linen_loss))
    for seed in range(10):
        params, *rest = drawn(seed, [{"params": shapes}, {"params": shapes}, X, np.zeros(4)])
        assert_unmasked(paired(params, ONES, *rest), reference(params, *rest), protected=5)


class Model(nnx.Module):
    def __init__(self):
        self.layers = nnx.List(nnx_layer(one, normalize_qk=True) for one in LAYERS)

    def __call__(self, x):
        for layer in self.layers:
            x += layer(x, sow_weights=True)
        return x


def nnx_loss(model, snapshot, x, weights):
    output, sown = nnx.capture(model, nnx.Intermediate)(x)
    first, last = map(class_attention, jax.tree.leaves(sown))
    params = nnx.state(model, nnx.Param)
    terms = [
        score(output),
        hc2d_jax.introspection_loss(last, first) + hc2d_jax.asymmetric_loss(first, last),
        optax.tree.norm(params),
        squares(optax.tree.sub(params, snapshot)),
    ]
    return weights @ jnp.stack(terms)


@pytest.mark.parametrize("axis", AXES)
def test_nnx(axis):
    model = Model()
    paired = nnx.jit(in_nnx(nnx_loss, axis=axis))
    reference = nnx.jit(nnx.value_and_grad(nnx_loss))
    for seed in range(10):
        params, *rest = drawn(seed, [*[nnx.state(model, nnx.Param)] * 2, X, np.zeros(4)])
        nnx.update(model, jax.device_put(params))
        assert_unmasked(paired(model, ONES, *rest), reference(model, *rest), protected=10)


def scanned_by_hand(params):
    x, _ = jax.lax.scan(lambda x, one: Block().apply({"params": one}, x, None), X, params)
    return score(x) + squares(params)


def looped_by_hand(params):
    x = X
    for one in params:
        x, _ = Block().apply({"params": one}, x, None)
    return score(x) + squares(params)


@pytest.mark.slow
def test_layers_that_the_loss_slices_or_routes_itself_each_get_their_own_mask():
    results = []
    for loss, params in (
        (scanned_by_hand, {"attention": STACKED}),
        (looped_by_hand, [{"attention": one} for one in LAYERS]),
    ):
        paired = jax.jit(in_linen(loss))
        expected = jax.jit(jax.value_and_grad(loss))(params)
        assert_unmasked(paired(params, ONES), expected, protected=3 * len(params))
        value, _, masked = paired(params, MASKS)
        assert float(value) == pytest.approx(float(expected[0]), rel=1e-6)
        results.append(masked)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *results[1])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), results[0], stacked)


@pytest.mark.slow
def test_an_nnx_scan_that_slices_only_parameters():
    def loss(layers):
        axes = nnx.StateAxes({nnx.Param: 0, ...: None})
        scan = nnx.scan(lambda x, one: x + one(x), in_axes=(nnx.Carry, axes), out_axes=nnx.Carry)
        return score(scan(X, layers)) + squares(nnx.state(layers, nnx.Param))

    masked = nnx.jit(in_nnx(loss))(nnx_layer(STACKED), MASKS)[2]
    expected = jax.jit(in_linen(scanned_by_hand))({"attention": STACKED}, MASKS)
    np.testing.assert_allclose(jax.tree.leaves(masked), jax.tree.leaves(expected[2]), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("axis", AXES)
def test_a_penalty_on_the_inputs_gradient(axis):
    def loss(params):
        return squares(jax.grad(lambda x: score(Block().apply(params, x, None)[0]))(X))

    params = {"params": {"attention": LAYERS[0]}}
    result = jax.jit(in_linen(loss, axis=axis))(params, ONES[:1])
    assert_unmasked(result, jax.jit(jax.value_and_grad(loss))(params), protected=4)


def block_loss(params, x=X):
    return score(Block().apply(params, x, None)[0])


@pytest.mark.slow
def test_a_jitted_loss_gets_each_calls_own_mask():
    paired, params = (
        in_linen(jax.jit(block_loss)),
        {"params": {"attention": LAYERS[0]}},
    )
    for mask, moves in ((ONES[:1], True), (0 * ONES[:1], False)):
        masked = jax.jit(lambda params, mask=mask: paired(params, mask))(params)[2]
        assert [leaf.any() for leaf in jax.tree.leaves(masked)] == [moves] * 3


def test_a_nan_in_a_mask_shows_in_the_loss():
    paired = jax.jit(in_linen(block_loss))
    assert np.isnan(paired({"params": {"attention": LAYERS[0]}}, np.nan * ONES[:1])[0])


@pytest.mark.slow
@pytest.mark.parametrize("axis", AXES)
def test_under_shard_map(axis):
    mesh, params = jax.sharding.Mesh(jax.devices(), "data"), {"params": {"attention": LAYERS[0]}}

    def summed(params, x):
        paired = in_linen(lambda params: jax.lax.psum(block_loss(params, x), "data"), axis=axis)
        return paired(params, MASKS[:1])

    ours = jax.jit(
        jax.shard_map(summed, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    )
    whole = jax.jit(in_linen(block_loss, axis=axis))(params, MASKS[:1])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours(params, X), whole)
