import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from arcl_jax import accumulate_paired_gradients, scale_by_gradient_ratio

OPTIMIZERS = {
    "sgd": optax.sgd(0.1, momentum=0.9),
    "adam": optax.adam(0.1),
    "adamw": optax.adamw(0.1, weight_decay=0.1),
    "lion": optax.lion(0.1),
}


def tree(seed, dtype=jnp.float32):
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda size: jnp.asarray(rng.normal(size=size), dtype), {"qkv": 6, "head": {"w": 2, "b": 1}}
    )


def masked_tree(seed, dtype=jnp.float32):
    return {"qkv": tree(seed, dtype)["qkv"].at[0].set(0), "head": None}


def with_ratio(optimizer):
    return optax.chain(optimizer, scale_by_gradient_ratio())


def update(tx, state, grads, masked, params=None):
    return tx.update(grads, state, params or tree(0), plain_grads=grads, masked_grads=masked)


def assert_close(ours, theirs, **tolerance):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, **{"rtol": 1e-5} | tolerance), ours, theirs
    )


def test_the_ratio_by_hand():
    plain, masked = jnp.array([2.0, 0, 0, 0, 1e-3, -1e-3, 4]), jnp.array([1.0, 0, 5, -5, 1, 1, 0])
    with jax.debug_nans():
        updates, _ = scale_by_gradient_ratio(clip=10.0).update(
            jnp.full(7, 3.0), (), plain_grads=plain, masked_grads=masked
        )
    assert updates.tolist() == [1.5, 3, 30, -30, 30, -30, 0]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_moments_see_the_plain_gradient_and_the_whole_update_is_scaled(name):
    bare, tx = OPTIMIZERS[name], with_ratio(OPTIMIZERS[name])
    bare_state, state, step = (
        bare.init(tree(0)),
        tx.init(tree(0)),
        jax.jit(update, static_argnums=0),
    )
    for seed in range(1, 4):
        grads, masked = tree(seed), masked_tree(10 + seed)
        expected, bare_state = bare.update(grads, bare_state, tree(0))
        expected["qkv"] *= np.clip(masked["qkv"] / grads["qkv"], -10, 10)
        updates, state = step(tx, state, grads, masked)
        assert_close(updates, expected)
        assert updates["qkv"][0] == 0  # Despite warm momentum and weight decay.


def test_under_pmap_the_means_are_divided():
    tx = with_ratio(optax.sgd(1.0))

    def step(grads, masked):
        return update(tx, tx.init(tree(0)), *jax.lax.pmean((grads, masked), "devices"))[0]

    grads, masked = (
        jax.tree.map(lambda *x: jnp.stack(x), *map(make, range(4))) for make in (tree, masked_tree)
    )
    masked["qkv"] *= jnp.arange(4.0)[:, None] / 4
    updates = jax.pmap(step, "devices")(grads, masked)
    assert_close(np.asarray(updates["qkv"])[2], -masked["qkv"].mean(0), atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"mask_compatible_extra_args": True}])
@pytest.mark.parametrize(
    "labels",
    [{"qkv": "arcl", "head": "plain"}, {"qkv": "arcl", "head": {"w": "arcl", "b": "plain"}}],
)
def test_inside_partition(labels, options):
    tx = optax.partition(
        {"arcl": with_ratio(optax.sgd(1.0)), "plain": optax.sgd(1.0)}, labels, **options
    )
    grads = tree(1)
    updates, _ = update(
        tx, tx.init(grads), grads, optax.tree.scale(0.5, grads) | {"qkv": grads["qkv"] / 4}
    )
    assert_close(updates["qkv"], -grads["qkv"] / 4)
    assert_close(updates["head"]["b"], -grads["head"]["b"])


def test_the_clip_can_be_injected():
    tx = optax.inject_hyperparams(scale_by_gradient_ratio)(clip=2.0)
    ones = jnp.ones(1)
    state = tx.init(ones)
    assert tx.update(ones.copy(), state, plain_grads=ones, masked_grads=9 * ones)[0] == 2
    state.hyperparams["clip"] = 5.0
    assert tx.update(ones.copy(), state, plain_grads=ones, masked_grads=9 * ones)[0] == 5


def test_inside_apply_if_finite():
    tx = optax.apply_if_finite(with_ratio(optax.sgd(1.0)), max_consecutive_errors=3)
    bad = tree(1) | {"qkv": jnp.full(6, jnp.nan)}
    updates, state = update(tx, tx.init(tree(0)), bad, masked_tree(2))
    assert not any(leaf.any() for leaf in jax.tree.leaves(updates))
    assert_close(update(tx, state, tree(1), masked_tree(1))[0]["qkv"], -masked_tree(1)["qkv"])


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    "wrap",
    [lambda tx: tx, lambda tx: accumulate_paired_gradients(tx, 2)],
    ids=["alone", "accumulated"],
)
def test_bfloat16_keeps_every_type(name, wrap):
    tx, params = wrap(with_ratio(OPTIMIZERS[name])), tree(0, jnp.bfloat16)
    first = state = tx.init(params)
    step = jax.jit(update, static_argnums=0)
    for seed in (1, 2):
        with jax.numpy_dtype_promotion("strict" if name == "sgd" else "standard"):
            updates, state = step(
                tx, state, tree(seed, jnp.bfloat16), masked_tree(3, jnp.bfloat16), params
            )
    assert jax.tree.map(jnp.result_type, (updates, state)) == jax.tree.map(
        jnp.result_type, (params, first)
    )
    assert updates["qkv"][1:].all() and np.isfinite(updates["qkv"].astype("f4")).all()


def test_micro_batches_equal_one_whole_batch():
    inner = with_ratio(optax.adam(0.1))
    tx = accumulate_paired_gradients(inner, every=3)
    state, whole_state, step = (
        tx.init(tree(0)),
        inner.init(tree(0)),
        jax.jit(update, static_argnums=0),
    )
    for start in (1, 4):
        batches = [(tree(seed), masked_tree(10 + seed)) for seed in range(start, start + 3)]
        for index, (grads, masked) in enumerate(batches):
            updates, state = step(tx, state, grads, masked)
            assert any(leaf.any() for leaf in jax.tree.leaves(updates)) == (index == 2)
        expected, whole_state = update(
            inner, whole_state, *jax.tree.map(lambda *x: sum(x) / 3, *batches)
        )
        assert_close(updates, expected, rtol=1e-4)


@pytest.mark.parametrize(
    "tx", [with_ratio(optax.sgd(1.0)), accumulate_paired_gradients(with_ratio(optax.sgd(1.0)), 2)]
)
def test_mistakes_are_explained(tx):
    grads, state = tree(1), tx.init(tree(0))
    with pytest.raises(
        TypeError,
        match=r"tx.update\(grads, state, params, plain_grads=grads, masked_grads=masked\)",
    ):
        tx.update(grads, state)
    with pytest.raises(ValueError, match=r"\['params'\]\['qkv'\]"):
        update(tx, state, grads, {"params": masked_tree(2)})
    update(tx, state, grads, None)


def test_a_transform_before_the_accumulation_leaves_the_ratio_alone():
    tx = optax.chain(optax.scale(0.5), accumulate_paired_gradients(with_ratio(optax.sgd(1.0)), 1))
    updates, _ = update(tx, tx.init(tree(0)), tree(1), masked_tree(1))
    assert_close(updates["qkv"], -0.5 * masked_tree(1)["qkv"])


def test_bad_settings():
    with pytest.raises(ValueError, match="clip must be above 0"):
        scale_by_gradient_ratio(clip=0)
    with pytest.raises(ValueError, match="every must be"):
        accumulate_paired_gradients(optax.sgd(1.0), every=0)


@pytest.mark.parametrize(("skips", "expected"), [(True, 0.0), (False, np.nan)])
def test_a_nan_in_the_masked_gradient_is_skipped_or_shown(skips, expected):
    ratio, grads = scale_by_gradient_ratio(skip_nonfinite=skips), jnp.ones(1)
    updates, _ = ratio.update(
        -grads, ratio.init(grads), plain_grads=grads, masked_grads=grads * np.nan
    )
    np.testing.assert_equal(float(updates[0]), expected)
