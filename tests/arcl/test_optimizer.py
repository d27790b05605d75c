"""Equations 6-8, and that each way to compose the optimiser is either right or an error."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

from arcl_jax import PairedGradient, paired_optimizer
from tests.helpers import same

ADAM, SGD = optax.adam(0.1), optax.sgd(1.0)
OPTIMIZERS = {
    "sgd": optax.sgd(0.1),
    "momentum": optax.sgd(0.1, momentum=0.9),
    "adam": ADAM,
    "adamw": optax.adamw(0.1, weight_decay=0.1),
    "lion": optax.lion(0.1),
    "adafactor": optax.adafactor(0.1),
}


def tree(seed, dtype="f4"):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda size: rng.normal(size=size).astype(dtype), {"qkv": 6, "head": 2})


def masked(seed, dtype="f4"):
    return (tree(10 + seed)["qkv"] * (np.arange(6) > 0)).astype(dtype)


def grads(seed, dtype="f4"):
    plain = tree(seed, dtype)
    return plain | {"qkv": PairedGradient(plain["qkv"], masked(seed, dtype))}


def stepper(tx):
    """Returns a function to (the update as it is applied, the next state)."""

    @jax.jit
    def step(state, grads):
        updates, state = tx.update(grads, state, tree(0))
        return optax.apply_updates(optax.tree.zeros_like(tree(0)), updates), state

    return step


def by_hand(optimizer, batches):
    """Yields the optimiser's update on each batch's mean, times the ratio of the means."""
    state, update = optimizer.init(tree(0)), jax.jit(optimizer.update)
    for seeds in batches:
        plain = jax.tree.map(lambda *leaves: np.mean(leaves, 0), *map(tree, seeds))
        ratio = np.mean([*map(masked, seeds)], 0) / plain["qkv"]
        updates, state = update(plain, state, tree(0))
        yield updates | {"qkv": updates["qkv"] * np.clip(ratio, -10, 10)}


def assert_steps_as(tx, optimizer):
    state, step = tx.init(tree(0)), stepper(tx)
    for seed, expected in enumerate(by_hand(optimizer, [[1], [2], [3]]), 1):
        updates, state = step(state, grads(seed))
        assert_close(updates, expected)
        assert updates["qkv"][0] == 0  # Despite warm momentum and weight decay.


def assert_close(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-7), ours, theirs)


def moves(updates):
    return any(np.any(leaf) for leaf in jax.tree.leaves(updates))


@pytest.mark.parametrize(
    ("clip", "expected"), [(10, [0.5, 1, 10, -10, 10, -10, 0]), (None, [0.5, 1, 0, 0, 64, -64, 0])]
)
def test_the_ratio_by_hand(clip, expected):
    plain, masked = np.float32([[2, 0, 0, 0, 1 / 64, -1 / 64, 4], [1, 0, 5, -5, 1, 1, 0]])
    tx = paired_optimizer(optax.stateless(lambda updates, _: jnp.ones(7)), clip=clip)
    with jax.debug_nans():
        updates, _ = jax.jit(tx.update)(PairedGradient(plain, masked), tx.init(plain))
    assert updates.value.tolist() == expected


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_moments_see_the_plain_gradient_and_the_whole_update_is_scaled(name):
    assert_steps_as(paired_optimizer(OPTIMIZERS[name]), OPTIMIZERS[name])


NORM, CLIP, PAIRED = optax.clip_by_global_norm(0.5), optax.clip(0.3), paired_optimizer(SGD)
RIGHT = {
    "identity after": (optax.chain(paired_optimizer(ADAM), optax.identity()), ADAM),
    "scale after": (optax.chain(PAIRED, optax.scale(0.1)), optax.sgd(0.1)),
    "global norm before": (optax.chain(NORM, PAIRED), optax.chain(NORM, SGD)),
    "clip before": (optax.named_chain(("a", CLIP), ("b", PAIRED)), optax.chain(CLIP, SGD)),
    "wrapped twice": (paired_optimizer(paired_optimizer(ADAM)), ADAM),
    "flattened inside": (paired_optimizer(optax.flatten(ADAM)), ADAM),
    "partitioned": (
        optax.partition({0: paired_optimizer(ADAM), 1: ADAM}, {"qkv": 0, "head": 1}),
        ADAM,
    ),
    "injected": (optax.inject_hyperparams(paired_optimizer, "optimizer")(optimizer=ADAM), ADAM),
    "no guard": (paired_optimizer(ADAM, max_consecutive_errors=0), ADAM),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_harmless_composition_is_right(name):
    assert_steps_as(*RIGHT[name])


RATIO = paired_optimizer(optax.identity())
STATEFUL = {name: one for name, one in OPTIMIZERS.items() if name != "sgd"}
WRONG = {
    **{f"unwrapped {name}": (one, "PairedGradient") for name, one in OPTIMIZERS.items()},
    **{f"{name} after": (optax.chain(RATIO, tx), "MaskedUpdate") for name, tx in STATEFUL.items()},
    "named": (optax.named_chain(("a", RATIO), ("b", ADAM)), "MaskedUpdate"),
    "between a clip and Adam": (optax.chain(NORM, RATIO, ADAM), "MaskedUpdate"),
    "decay after": (optax.chain(PAIRED, optax.add_decayed_weights(0.1)), "MaskedUpdate"),
    "Adam before": (optax.chain(ADAM, RATIO), "PairedGradient"),
    "flattened": (optax.flatten(paired_optimizer(ADAM)), "shapes"),
    "in the other partition": (
        optax.partition({0: PAIRED, 1: SGD}, {"qkv": 1, "head": 0}),
        "PairedGradient",
    ),
    "MultiSteps around": (optax.MultiSteps(PAIRED, 2), "PairedGradient"),
    "MultiSteps inside": (paired_optimizer(optax.chain(optax.MultiSteps(ADAM, 2))), "every="),
    "apply_every inside": (paired_optimizer(optax.chain(ADAM, optax.apply_every(2))), "every="),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_composition_is_an_error(name):
    tx, message = WRONG[name]
    with pytest.raises((TypeError, ValueError), match=message):
        stepper(tx)(tx.init(tree(0)), grads(1))


def test_a_train_state_takes_the_pairs_only_with_the_wrapped_optimiser():
    def stepped(tx):
        state = TrainState.create(apply_fn=None, params=tree(0), tx=tx)
        return state.apply_gradients(grads=grads(1)).params["qkv"]

    assert_close(stepped(paired_optimizer(SGD, clip=None)), tree(0)["qkv"] - masked(1))
    with pytest.raises(TypeError, match="Wrap the whole optimiser"):
        stepped(SGD)


def test_micro_batches_equal_one_batch_and_bad_ones_are_passed_over():
    tx, nans = paired_optimizer(ADAM, every=2), np.full(6, np.nan, "f4")
    state, step, batches = tx.init(tree(0)), stepper(tx), [[1, 2], [3, 4]]
    for (first, second), expected in zip(batches, by_hand(ADAM, batches), strict=True):
        updates, state = step(state, grads(first))
        assert not moves(updates)
        for bad in (PairedGradient(masked(9), nans), PairedGradient(nans, masked(9))):
            updates, after = step(state, tree(9) | {"qkv": bad})
            assert not moves(updates) and same(after.inner_state, state.inner_state)
            state = after
        updates, state = step(state, grads(second))
        assert_close(updates, expected)
    assert state.total_notfinite == 4


def test_gradients_may_be_averaged_by_hand():
    tx, mean = paired_optimizer(ADAM), optax.tree.scale(0.5, optax.tree.add(grads(1), grads(2)))
    assert_close(stepper(tx)(tx.init(tree(0)), mean)[0], next(by_hand(ADAM, [[1, 2]])))


def test_every_follows_a_schedule_of_real_updates():
    tx = paired_optimizer(SGD, every=lambda count: count + 1)
    state, step, seen = tx.init(tree(0)), stepper(tx), []
    for size in range(1, 7):
        plain = optax.tree.full_like(tree(0), size)
        updates, state = step(state, jax.tree.map(lambda g: PairedGradient(g, g / 2), plain))
        seen.append(-float(updates["qkv"][0]))
    assert seen == [0.5, 0, 1.25, 0, 0, 2.5]


@pytest.mark.parametrize("skips", [0, 1])
def test_it_gives_up_skipping_visibly(skips):
    tx = paired_optimizer(ADAM, max_consecutive_errors=skips)
    state, step = tx.init(tree(0)), stepper(tx)
    bad = tree(1) | {"qkv": PairedGradient(masked(1), np.nan * masked(1))}
    for _ in range(skips):
        updates, state = step(state, bad)
        assert not moves(updates)
    assert np.isnan(step(state, bad)[0]["qkv"]).all()


@pytest.mark.parametrize("every", [1, 2])
def test_bfloat16_keeps_every_type(every):
    tx, params = paired_optimizer(ADAM, every=every), tree(0, jnp.bfloat16)
    first = state = tx.init(params)
    step = jax.jit(tx.update)
    for seed in (1, 2):
        updates, state = step(grads(seed, jnp.bfloat16), state, params)
    found, expected = (jax.tree.leaves(one) for one in ((updates, state), (params, first)))
    assert [leaf.dtype for leaf in found] == [leaf.dtype for leaf in expected]
    assert updates["qkv"].value[1:].all()


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="clip must be above 0"):
        paired_optimizer(SGD, clip=0)
    with pytest.raises(ValueError, match="every must be"):
        paired_optimizer(SGD, every=0)
    with pytest.raises(ValueError, match=r"is \(2,\), but its plain one \(3,\)"):
        PairedGradient(np.ones(3), np.ones(2))
    with pytest.raises(TypeError, match="takes no masked_grads"):
        PAIRED.update(tree(1), PAIRED.init(tree(0)), masked_grads=tree(2))
    with pytest.raises(ValueError, match="underflows in float16"):
        PAIRED.update(optax.tree.cast(grads(1), jnp.float16), PAIRED.init(tree(0)))
