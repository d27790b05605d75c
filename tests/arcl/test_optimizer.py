"""The ready-made optimiser, and the transform among optax's wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from arcl_jax import accumulate_paired_gradients, paired_optimizer, scale_by_gradient_ratio
from tests.arcl.test_transform import assert_close, masked_tree, tree, update, with_ratio
from tests.helpers import same

ADAM, SGD, RATIO = optax.adam(0.1), optax.sgd(1.0), scale_by_gradient_ratio()
NOT_FINITE = {"qkv": jnp.ones(6).at[2].set(jnp.nan), "head": None}


def moves(updates):
    return any(np.any(leaf) for leaf in jax.tree.leaves(updates))


def stepper(tx):
    return jax.jit(lambda state, grads, masked: update(tx, state, grads, masked))


def test_it_is_adam_on_the_mean_times_the_ratio_and_passes_over_bad_micro_batches():
    tx, adam_state = paired_optimizer(ADAM, every=2), ADAM.init(tree(0))
    state = tx.init(tree(0))
    step = jax.jit(lambda state, grads, masked: tx.update(grads, state, masked_grads=masked))
    for seed in (1, 3):
        batches = [(tree(k), masked_tree(10 + k)) for k in (seed, seed + 1)]
        updates, state = step(state, *batches[0])
        assert not moves(updates)
        for bad in ((tree(9), NOT_FINITE), (tree(9) | {"qkv": NOT_FINITE["qkv"]}, masked_tree(9))):
            updates, after = step(state, *bad)
            assert not moves(updates) and same(after.inner_state, state.inner_state)
            state = after
        updates, state = step(state, *batches[1])
        grads, masked = jax.tree.map(lambda a, b: (a + b) / 2, *batches)
        expected, adam_state = ADAM.update(grads, adam_state)
        expected["qkv"] *= np.clip(masked["qkv"] / grads["qkv"], -10, 10)
        assert_close(updates, expected, rtol=1e-4)
    assert state.total_notfinite == 4


def test_it_gives_up_skipping_visibly():
    tx = paired_optimizer(ADAM, max_consecutive_errors=1)
    step = stepper(tx)
    updates, state = step(tx.init(tree(0)), tree(1), NOT_FINITE)
    assert not moves(updates)
    assert np.isnan(step(state, tree(1), NOT_FINITE)[0]["qkv"]).all()


@pytest.mark.parametrize(
    "inner", [with_ratio(ADAM), accumulate_paired_gradients(with_ratio(ADAM), 1)]
)
def test_optaxs_apply_if_finite_skips_a_nan_in_the_masked_gradient(inner):
    tx = optax.apply_if_finite(inner, 3)
    step = stepper(tx)
    updates, state = step(tx.init(tree(0)), tree(1), NOT_FINITE)
    assert not moves(updates)
    updates, _ = step(state, tree(1), masked_tree(1))
    assert np.isfinite(updates["qkv"]).all() and moves(updates)


def test_a_nan_in_both_gradients_is_not_hidden():
    tx = with_ratio(SGD)
    updates, _ = update(tx, tx.init(tree(0)), tree(1) | {"qkv": NOT_FINITE["qkv"]}, NOT_FINITE)
    assert np.isnan(updates["qkv"][2])


WRONG = {
    "ratio first": (optax.chain(RATIO, ADAM), "before the optimiser"),
    "ratio first, nested": (optax.chain(optax.chain(RATIO), SGD), "before the optimiser"),
    "ratio first, named": (optax.named_chain(("a", RATIO), ("b", ADAM)), "before the optimiser"),
    "ratio first, guarded": (
        optax.apply_if_finite(optax.chain(RATIO, ADAM), 3),
        "before the optimiser",
    ),
    "MultiSteps in ready-made": (
        paired_optimizer(optax.MultiSteps(ADAM, 2).gradient_transformation()),
        "MultiSteps",
    ),
    "two ratios": (paired_optimizer(with_ratio(ADAM)), "already has the ratio"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_chain_is_refused(name):
    tx, message = WRONG[name]
    with pytest.raises(ValueError, match=message):
        stepper(tx).trace(tx.init(tree(0)), tree(1), masked_tree(2))


def injected(factory, **values):
    return optax.inject_hyperparams(factory)(**values)


RIGHT = {
    "before an average": optax.chain(SGD, RATIO, optax.ema(0.0)),
    "MultiSteps of one": optax.MultiSteps(with_ratio(SGD), 1),
    "flattened": optax.flatten(with_ratio(SGD)),
    "flattened accumulation": optax.flatten(accumulate_paired_gradients(with_ratio(SGD), 1)),
    "flattened ready-made": optax.flatten(paired_optimizer(SGD)),
    "flattened inside": paired_optimizer(optax.flatten(SGD)),
    "injected accumulation": injected(accumulate_paired_gradients, inner=with_ratio(SGD), every=1),
    "injected ready-made": injected(paired_optimizer, optimizer=SGD),
    "injected rate": injected(lambda rate: with_ratio(optax.sgd(rate)), rate=lambda step: 1.0),
    "no clip": paired_optimizer(SGD, clip=None),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_chain_steps_along_the_masked_gradient(name):
    grads = tree(1)
    masked = {"qkv": grads["qkv"] * jnp.arange(6.0), "head": None}
    updates, _ = stepper(RIGHT[name])(RIGHT[name].init(tree(0)), grads, masked)
    assert_close(updates, optax.tree.scale(-1, grads | {"qkv": masked["qkv"]}))


def test_an_optimiser_may_pass_some_gradients_on_unchanged():
    tx, grads = with_ratio(optax.masked(SGD, {"qkv": True, "head": False})), tree(1)
    updates, _ = update(tx, tx.init(grads), grads, masked_tree(1))
    assert_close(updates["qkv"], -masked_tree(1)["qkv"])


def test_without_a_clip():
    plain, masked = jnp.array([1.0, 0, 0]), jnp.array([500.0, 0, 2])
    updates, _ = scale_by_gradient_ratio(None).update(
        jnp.ones(3), (), plain_grads=plain, masked_grads=masked
    )
    assert updates.tolist() == [500, 1, 0]


def test_every_follows_a_schedule_of_real_updates():
    tx = paired_optimizer(SGD, every=lambda count: count + 1)
    state, step, seen = tx.init(tree(0)), stepper(tx), []
    for size in range(1, 7):
        grads = optax.tree.full_like(tree(0), size)
        updates, state = step(state, grads, optax.tree.scale(0.5, grads))
        seen.append(-float(updates["qkv"][0]))
    assert seen == [0.5, 0, 1.25, 0, 0, 2.5]
