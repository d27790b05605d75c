"""The measurements and controls by which the papers' claims are tested."""

import jax.numpy as jnp
import numpy as np
import pytest

from clvit.data import tasks
from clvit.learners.hc2d_diagnosis import attention_figures, gradients_with_term_norms
from clvit.runs.plan import make_plan
from tests.helpers import TINY, TINY_VIT, tiny_config


def test_term_norms_by_hand():
    def loss(trained, context):
        terms = {"a": trained["w"] @ jnp.array([3.0, 4.0]), "b": trained["w"][0]}
        return terms["a"] + 10 * terms["b"], terms

    found = gradients_with_term_norms(loss, {"w": jnp.ones(2)}, None, {"a": 1, "b": 10})
    assert (found.terms["a_grad_norm"], found.terms["b_grad_norm"]) == (5, 10)
    assert found.grads["w"].tolist() == [13, 4]


def test_attention_figures_by_hand():
    rows = {"snapshot": [0.8, 0.1, 0.1], "hippocampal": [0.1, 0.45, 0.45], "model": [0.6, 0.3, 0.1]}
    # The second token is one that no network has trained, and takes no part.
    attention = {name: jnp.array([[[row], [[0.0, 0.0, 1.0]]]]) for name, row in rows.items()}
    tokens = jnp.array([1.0, 0.0])
    found = attention_figures(attention, tokens, tokens, core_mass=0.8, anchor_mass=0.8)
    assert {name: float(value[0]) for name, value in found.items()} == pytest.approx(
        {
            "model_core_mass": 0.6,
            "hippocampal_core_mass": 0.1,
            "model_divergence": 0.8 * np.log(0.8 / 0.6) + 0.1 * np.log(1 / 3),
            "hippocampal_divergence": 0.8 * np.log(8) + 0.2 * np.log(0.1 / 0.45),
            "model_shortfall": 0.5 * np.log(0.5 / 0.25),
        },
        rel=1e-5,
    )


@pytest.mark.slow
def test_diagnosing_changes_no_score(runner):
    plain, diagnosed = runner(TINY)[0], runner(TINY, "hc2d.diagnose=true")[0]
    assert diagnosed["accuracy_matrix"] == plain["accuracy_matrix"] and not plain["diagnosis"]
    assert [len(row) for row in diagnosed["diagnosis"].values()] == [2] * 8
    means = diagnosed["phase_means"]["consolidate"]
    parts = [means[f"{term}_grad_norm"] for term in ("classification", "positive", "asymmetric")]
    assert min(parts) > 0 and means["grad_norm"] <= sum(parts)
    terms = means["classification"] + 3 * means["positive"] + 4 * means["asymmetric"]
    assert means["loss"] == pytest.approx(terms, rel=1e-5)


def test_the_constant_mask_has_each_layers_mean():
    plan = make_plan(tiny_config("arcl.regions=constant", spec=TINY_VIT))
    phase = plan.learner.train_phase(tasks.cut(plan.dataset, plan.setup.task_sizes)[1])
    masks = {"total": np.float32([[0, 2, 4], [0, 1, 2]]), "images": np.array(4)}
    np.testing.assert_allclose(phase.context({"masks": masks})["masks"], [[0.5] * 3, [0.25] * 3])
