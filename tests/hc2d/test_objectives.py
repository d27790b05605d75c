import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hc2d_jax
from tests.helpers import golden

GOLDEN = golden("hc2d")
LOGITS = np.log(np.float32([[0.5, 0.5], [0.25, 0.75], [0.9, 0.1]]))
BATCH = {"image": np.zeros(3), "label": np.array([0, 1, 1])}
CROSS_ENTROPY = -np.log([0.5, 0.75, 0.1])
STUDENT, SNAPSHOT, HIPPOCAMPAL = (
    {"logits": LOGITS, "attention": GOLDEN[name]} for name in ("student", "snapshot", "hippocampal")
)


def apply_fn(params, inputs):
    return params["logits"], params["attention"]


def test_separation_is_equation_8():
    (loss, terms), (grads, teacher_grads) = jax.value_and_grad(
        hc2d_jax.separation_loss, (0, 1), has_aux=True
    )(STUDENT, SNAPSHOT, BATCH, apply_fn=apply_fn, lambda_ind=3.0)
    assert loss == pytest.approx(CROSS_ENTROPY.mean() + 3 * GOLDEN["introspection"], rel=1e-5)
    for name in ("core", "uniformity", "cosine", "introspection"):
        assert terms[name] == pytest.approx(GOLDEN[name], rel=1e-5)
    np.testing.assert_allclose(grads["attention"], 3 * GOLDEN["introspection_grad"], atol=1e-5)
    assert not any(leaf.any() for leaf in jax.tree.leaves(teacher_grads))


@pytest.mark.parametrize(("lambda_pos", "lambda_neg"), [(2.0, 0.5), (0.0, 1.0), (1.0, 0.0)])
def test_consolidation_is_equation_12(lambda_pos, lambda_neg):
    (loss, terms), grads = jax.value_and_grad(hc2d_jax.consolidation_loss, has_aux=True)(
        STUDENT,
        SNAPSHOT,
        HIPPOCAMPAL,
        BATCH,
        apply_fn=apply_fn,
        lambda_pos=lambda_pos,
        lambda_neg=lambda_neg,
    )
    distillation = lambda_pos * GOLDEN["positive"] + lambda_neg * GOLDEN["asymmetric"]
    assert loss == pytest.approx(CROSS_ENTROPY.mean() + distillation, rel=1e-5)
    assert terms["positive"] == pytest.approx(GOLDEN["positive"], rel=1e-5)  # Logged even when off.
    expected = lambda_pos * GOLDEN["positive_grad"] + lambda_neg * GOLDEN["asymmetric_grad"]
    np.testing.assert_allclose(grads["attention"], expected, rtol=1e-4, atol=1e-5)


def test_attention_in_the_batch_replaces_the_teachers():
    batch = BATCH | {f"{name}_attention": GOLDEN[name] for name in ("snapshot", "hippocampal")}
    loss, _ = hc2d_jax.consolidation_loss(STUDENT, None, None, batch, apply_fn=apply_fn)
    at_default_weights = 3 * GOLDEN["positive"] + 4 * GOLDEN["asymmetric"]
    assert loss == pytest.approx(CROSS_ENTROPY.mean() + at_default_weights, rel=1e-5)


def test_own_classification_loss_and_weights():
    _, terms = hc2d_jax.separation_loss(
        STUDENT,
        SNAPSHOT,
        BATCH | {"weight": np.float32([3, 1, 0])},
        apply_fn=apply_fn,
        classification_loss=lambda logits, labels: 10.0 * labels,
    )
    assert terms["classification"] == pytest.approx(2.5)


def with_noise_and_state(params, inputs, key=None, calls=0):
    logits = params["logits"] if key is None else jax.random.normal(key, (3, 2))
    return logits, jnp.roll(params["attention"], calls, axis=-1), calls + 1


def test_each_network_gets_its_own_keys_and_state():
    key = jax.random.key(1)
    own = {
        "student": {"key": key, "calls": 2},
        "snapshot": {"calls": 1},
        "hippocampal": {"calls": 3},
    }
    batch = BATCH | {f"{name}_kwargs": options for name, options in own.items()}
    student, snapshot, hippocampal = (np.roll(GOLDEN[k], own[k]["calls"], -1) for k in own)
    logits = np.asarray(jax.random.normal(key, (3, 2)))
    cross_entropy = np.log(np.exp(logits).sum(1)) - logits[range(3), BATCH["label"]]

    _, first = hc2d_jax.separation_loss(STUDENT, SNAPSHOT, batch, apply_fn=with_noise_and_state)
    _, second = hc2d_jax.consolidation_loss(
        STUDENT, SNAPSHOT, HIPPOCAMPAL, batch, apply_fn=with_noise_and_state
    )
    for terms in (first, second):
        assert terms["state"] == 3
        assert terms["classification"] == pytest.approx(cross_entropy.mean(), rel=1e-5)
    np.testing.assert_allclose(
        [first["introspection"], second["positive"], second["asymmetric"]],
        [
            hc2d_jax.introspection_loss(student, snapshot),
            hc2d_jax.positive_loss(student, snapshot),
            hc2d_jax.asymmetric_loss(student, hippocampal),
        ],
        rtol=1e-5,
    )


WITH_MASS = {
    "introspection": lambda mass: hc2d_jax.introspection_loss(*[GOLDEN["student"]] * 2, mass=mass),
    "asymmetric": lambda mass: hc2d_jax.asymmetric_loss(*[GOLDEN["student"]] * 2, mass=mass),
    "separation": lambda mass: hc2d_jax.separation_loss(
        STUDENT, SNAPSHOT, BATCH, apply_fn=apply_fn, mass=mass
    )[0],
    "consolidation": lambda mass: hc2d_jax.consolidation_loss(
        STUDENT, SNAPSHOT, HIPPOCAMPAL, BATCH, apply_fn=apply_fn, mass=mass
    )[0],
    "mask": lambda mass: hc2d_jax.top_mass_mask(GOLDEN["student"], mass),
}


@pytest.mark.parametrize("name", WITH_MASS)
def test_a_mass_that_is_no_share_is_refused(name):
    for mass in (80, -0.1, float("nan"), jnp.float32(1.5)):
        with pytest.raises(ValueError, match="mass must be a share"):
            WITH_MASS[name](mass)


@pytest.mark.parametrize("name", ["separation", "consolidation"])
def test_a_traced_mass_that_is_no_share_gives_nan(name):
    loss = jax.jit(WITH_MASS[name])
    assert np.isnan(loss(80.0)) and np.isfinite(loss(1.0))


def test_checked_functions_still_behave_as_jitted_ones():
    assert "sort" in hc2d_jax.top_mass_mask.lower(GOLDEN["student"], 0.8).as_text()
    assert pickle.loads(pickle.dumps(hc2d_jax.separation_loss)) is hc2d_jax.separation_loss
