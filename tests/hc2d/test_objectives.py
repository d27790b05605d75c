import jax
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
