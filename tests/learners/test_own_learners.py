"""A learner of one's own inside HC2D, and the images that such a learner is said to store."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

from clvit.data import tasks
from clvit.errors import UserError
from clvit.learners import HC2D, Replay
from clvit.runs import experiment
from clvit.runs.plan import make_plan
from tests.helpers import tiny_config

DURING = "hc2d.placement=during", "hc2d.base_loss=whole", "hc2d.lambda_unit=gradient"
SHORT = "data.task_sizes=3,3", "balance.epochs=0", "measure.drift=0", "measure.pictures=0"


class Mine(Replay):
    """Replaces its phase's loss and context, and draws a replay batch."""

    replay_batches = ("replay",)

    def train_phase(self, task):
        def context(state):
            return {"seen": np.int32(task.classes.stop), "anchor": state["params"]["head"]}

        return dataclasses.replace(super().train_phase(task), loss=self.tied, context=context)

    def tied(self, params, context, batch):
        loss, _ = self.loss(params, context, batch.get("replay", batch))
        tie = optax.tree.norm(optax.tree.sub(params["head"], context["anchor"]), squared=True)
        return loss + 5 * tie, {"tie": tie}


def wrapped(setup):
    return HC2D(Mine(setup))


def config_of(learner, *overrides):
    config = tiny_config(*SHORT, *overrides)
    config.learner = learner
    return config


@pytest.mark.slow
def test_hc2d_keeps_the_loss_that_a_learner_gives_its_phase(tmp_path):
    def run(name, learner, weight):
        lambdas = f"hc2d.lambda_pos={weight}", f"hc2d.lambda_neg={weight}"
        return experiment.run(config_of(learner, *DURING, *lambdas), tmp_path / name)

    alone, at_0, at_1 = run("alone", Mine, 0), run("0", wrapped, 0), run("1", wrapped, 1)
    assert alone["params_sha256"] == at_0["params_sha256"] != at_1["params_sha256"]
    assert {"tie", "positive", "asymmetric"} <= at_1["phase_means"]["train"].keys()
    assert at_1["stored_images"] == 12


@pytest.mark.slow
def test_phase_two_is_the_learners_loss_plus_the_attention_terms():
    plan = make_plan(config_of(wrapped, "hc2d.placement=during"))
    first, second = tasks.cut(plan.dataset, plan.setup.task_sizes)
    before = plan.initial_params()
    state = plan.learner.retain(first)[0]({"params": before})
    state |= {"snapshot": before, "hippocampal": jax.tree.map(lambda leaf: 3 * leaf, before)}
    own, joined = plan.learner.base.train_phase(second), plan.learner.learn(second)[-2]
    batch = plan.setup.engine().start(own, 1, state).feed(0)
    params = jax.tree.map(lambda leaf: 2 * leaf, before)
    (expected, _), (total, terms) = (
        jax.device_get(jax.jit(phase.loss)(params, phase.context(state), batch))
        for phase in (own, joined)
    )
    assert min(terms["tie"], terms["positive"], terms["asymmetric"]) > 0
    assert total - expected == pytest.approx(
        3 * terms["positive"] + 4 * terms["asymmetric"], rel=0.01
    )
    new_alone = {name: field for name, field in batch.items() if name != "replay"}
    _, fewer = jax.jit(joined.loss)(params, joined.context(state), new_alone)
    assert terms["positive"] > 1.2 * fewer["positive"]  # The exemplars are distilled too.


class Renamed(Replay):
    def train_phase(self, task):
        return dataclasses.replace(super().train_phase(task), name="fit")


class Reordered(Replay):
    def stages(self, task):
        return super().stages(task)[::-1]


@pytest.mark.parametrize(
    ("base", "placement", "message"),
    [
        (Mine, "only", "drop its own loss"),
        (Mine, "whole", "drop"),
        (Renamed, "during", "has none"),
        (Reordered, "after", "would skip"),
    ],
)
def test_a_placement_that_would_drop_a_loss_is_refused(base, placement, message):
    with pytest.raises(UserError, match=message):
        make_plan(config_of(lambda setup: HC2D(base(setup)), f"hc2d.placement={placement}"))


PARAMS = {"head": {"w": np.zeros((2, 3))}}
MEMORY = {"pixels": np.zeros(12, np.uint8), "labels": np.arange(4)}


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ({}, 0),
        ({"memory": MEMORY, "teacher": PARAMS, "drift": {"percent": np.zeros(2)}}, 4),
        ({"memory": MEMORY, "buffer": {"images": np.zeros((5, 8, 8, 3))}}, None),
        ({"kept": {"positions": np.arange(5)}}, None),
        ({"memory": {"x": np.zeros((5, 192))}}, None),
    ],
)
def test_what_might_be_images_makes_their_count_unknown(entries, expected):
    for learner in (Mine, wrapped):
        state = {"params": PARAMS} | entries
        assert make_plan(config_of(learner)).learner.stored_images(state) == expected


def test_images_on_the_learner_itself_are_unknown_too():
    plan = make_plan(config_of(Mine))
    plan.learner.earlier = [plan.dataset.train]
    assert plan.learner.stored_images({"params": PARAMS}) is None
