"""HC2D inside the base learner's own training, and its weights in units of a gradient."""

import functools

import jax
import numpy as np
import pytest

from clvit.data import tasks
from clvit.runs.plan import make_plan
from tests.helpers import TINY, same, tiny_config

DURING = "hc2d.placement=during", "hc2d.base_loss=whole", "hc2d.lambda_unit=gradient"
NO_TERMS = "hc2d.lambda_pos=0", "hc2d.lambda_neg=0"


@pytest.fixture(scope="module")
def run(runner):
    return functools.partial(runner, TINY, "method=dytox_hc2d", "train.weight_decay=0.1")


@pytest.mark.slow
def test_without_its_terms_during_is_dytoxs_own_training(run):
    # Under "after", Phase I begins where DyTox's own training has ended.
    dytoxs = run()[2][1, "separate"]["params"]["encoder"]
    control, with_terms = (
        run(*DURING, *more)[2][1, "balance"]["params"]["encoder"] for more in (NO_TERMS, ())
    )

    def distance(encoder):
        return np.abs(encoder["embed"]["kernel"] - dytoxs["embed"]["kernel"]).max()

    assert distance(control) < 1e-5 and distance(with_terms) > 1e-3


@pytest.mark.slow
def test_during_trains_a_copy_of_the_snapshots_top_and_then_the_model(run):
    starts = run(*DURING)[2]
    assert [name for task, name in starts if task == 1] == ["separate", "train", "balance"]
    start = starts[1, "train"]
    assert same(start["params"], start["snapshot"])
    assert same(start["hippocampal"]["encoder"], start["snapshot"]["encoder"])
    assert not same(start["hippocampal"]["readout"], start["snapshot"]["readout"])


def test_a_weight_in_gradient_units_follows_the_scale_of_the_base_loss():
    config = tiny_config("method=hc2d", *DURING)
    state = {"params": make_plan(config).initial_params()}
    state["snapshot"] = state["params"]

    def units(factor):
        plan = make_plan(config)
        plain = plan.learner.base.classification_loss
        plan.learner.base.classification_loss = lambda *pair: factor * plain(*pair)
        task = tasks.cut(plan.dataset, plan.setup.task_sizes)[1]
        (measure,) = (stage for stage in plan.learner.learn(task) if stage.name == "lambda units")
        return measure(state)["lambda_units"]

    once, tenfold = units(1), units(10)
    assert min(once.values()) > 0
    assert tenfold == pytest.approx(jax.tree.map(lambda unit: 10 * unit, once), rel=1e-4)


def test_balancing_by_class_leaves_out_the_newest_exemplars():
    plan = make_plan(tiny_config("method=dytox", "balance.order=by_class"))
    phase = plan.learner.retain(tasks.cut(plan.dataset, plan.setup.task_sizes)[2])[-1]
    stored = {"labels": np.arange(12) // 2, "shards": np.arange(12)[None]}
    stored |= {"pixels": np.zeros(36, np.uint8), "shapes": np.tile([1, 1, 3], (12, 1))}
    assert phase.sampling.steps_per_epoch == 1
    assert phase.sampling.positions(phase.pool({"memory": stored}), 0, 0).tolist() == [*range(10)]
