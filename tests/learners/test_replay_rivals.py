"""DER++ and ER-ACE against their formulas, and the parts of a learner that they rely on."""

import jax
import numpy as np
import optax
import pytest
from scipy.special import log_softmax

import clvit.learners
from clvit.data import tasks
from clvit.errors import UserError
from clvit.learners import memory
from clvit.runs.plan import make_plan
from tests.helpers import ROOT, TINY, tiny_config
from tests.manual.test_layers import imported

RNG = np.random.default_rng(0)
CONTEXT = {"task": 1, "first": 3, "seen": 5}


def learner_of(*overrides):
    """Returns a learner whose model answers with the logits that a batch has as its image."""
    learner = make_plan(tiny_config("train.label_smoothing=0", *overrides)).learner
    learner.forward = lambda params, context, batch: batch["image"]
    return learner


def batch_of(labels):
    """The last row is padding, and the last class has not been seen."""
    logits = np.where(np.arange(6) < 5, RNG.normal(size=(4, 6)), -np.inf).astype("f4")
    return {"image": logits, "label": np.array(labels), "weight": np.float32([1, 1, 1, 0])}


def cross_entropy(batch, first=0):
    rows = log_softmax(batch["image"][:3, first:5], axis=1)
    return -rows[range(3), batch["label"][:3] - first].mean()


@pytest.mark.parametrize("stored_columns", [6, 4])
def test_derpp_is_its_formula(stored_columns):
    new, one, other = batch_of([3, 4, 4, 3]), batch_of([0, 1, 2, 0]), batch_of([2, 2, 1, 0])
    one["is_seen"] = np.tile(np.arange(stored_columns) < 3, (4, 1))
    one["logits"] = RNG.normal(size=(4, stored_columns)) * one["is_seen"]
    learner = learner_of("method=derpp", "derpp.alpha=0.3", "derpp.beta=0.7")
    loss, _ = learner.loss({}, CONTEXT, new | {"for_logits": one, "for_labels": other})
    matching = np.mean((one["image"][:3, :3] - one["logits"][:3, :3]) ** 2)
    assert loss == pytest.approx(cross_entropy(new) + 0.3 * matching + 0.7 * cross_entropy(other))


def test_er_ace_is_its_formula():
    new, replay = batch_of([3, 4, 4, 3]), batch_of([0, 4, 2, 0])
    loss, _ = learner_of("method=er_ace").loss({}, CONTEXT, new | {"replay": replay})
    assert loss == pytest.approx(cross_entropy(new, first=3) + cross_entropy(replay))


@pytest.mark.parametrize("name", ["derpp", "er_ace"])
def test_it_imports_public_names_only_and_needs_a_memory(name):
    names = imported(ROOT / f"clvit/learners/rivals/{name}.py")
    public = {f"clvit.learners.{name}" for name in clvit.learners.__all__}
    assert {name for name in names if name.startswith("clvit")} <= public
    with pytest.raises(UserError, match=r"Set memory\.size above 0"):
        learner_of(f"method={name}", "memory.size=0")


def test_er_ace_replays_the_tasks_own_classes_within_its_memory():
    plan = make_plan(tiny_config("method=er_ace"))
    first, second, _ = tasks.cut(plan.dataset, plan.setup.task_sizes)
    train = plan.learner.train_phase(second)
    pool = train.pool({"memory": plan.learner.memory.update(None, first.train, None)})
    assert np.bincount(pool.examples.labels[pool.replay["replay"][0]]).tolist() == [2] * 5
    assert {*pool.examples.labels[pool.shards[0]]} == {3, 4} and train.sampling.epoch_size == 24


@pytest.mark.slow
def test_derpp_keeps_the_logits_that_each_exemplar_had_after_its_own_task(runner):
    starts = runner(TINY, "method=derpp")[2]
    stored, learner = starts[2, "train"]["memory"], make_plan(tiny_config("method=derpp")).learner
    exemplars = memory.examples_of(stored)
    images = np.stack([exemplars.read(k) for k in range(len(exemplars))])
    logits_of = jax.jit(learner.logits)
    for task, classes in enumerate([range(3), range(3, 5)]):
        rows, params = np.isin(stored["labels"], classes), starts[task + 1, "train"]["params"]
        logits = logits_of(params, images, classes.stop)[rows]
        expected = np.where(np.isfinite(logits), logits, 0)
        np.testing.assert_allclose(stored["arrays"]["logits"][rows], expected, atol=1e-5)


@pytest.mark.parametrize(("clip_norm", "expected"), [(0, [3, 4]), (10, [3, 4]), (1, [0.6, 0.8])])
def test_gradients_are_clipped_to_their_global_norm(clip_norm, expected):
    keys = "train.optimizer=sgd", "train.weight_decay=0", f"train.clip_norm={clip_norm}"
    optimizer = learner_of("method=replay", *keys).optimizer(1.0)
    grads = {"a": np.float32(3), "b": np.float32(4)}
    updates, _ = optimizer.update(grads, optimizer.init(grads), optax.tree.zeros_like(grads))
    assert [-updates["a"], -updates["b"]] == pytest.approx(expected)
