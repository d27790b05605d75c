"""Whole runs of DyTox, with and without HC2D, in tasks of 3, 2 and 1 classes."""

import functools

import jax
import numpy as np
import pytest

from clvit.config import loading
from clvit.errors import UserError
from clvit.runs import experiment
from clvit.storage import files
from clvit.training.checkpoints import Checkpoints
from tests.helpers import ROOT, TINY, TINY_VIT, same, tiny_config


@pytest.fixture(scope="module")
def run(runner):
    return functools.partial(runner, TINY, "method=dytox_hc2d", "train.weight_decay=0.1")


def logged(workdir, task, phase):
    losses = files.read_json(workdir / "record.json")["run"]["losses"]
    return [entry for entry in losses if (entry["task"], entry["phase"]) == (task, phase)]


def test_old_tokens_and_heads_rest_until_balancing(run):
    _, workdir, starts = run()
    assert [name for task, name in starts if task == 1] == [
        "train",
        "separate",
        "consolidate",
        "balance",
    ]
    begun, learned, balanced = (
        starts[key]["params"] for key in ((1, "train"), (1, "balance"), (2, "train"))
    )

    def of_task(params, task, classes):
        norm = jax.tree.map(lambda leaf: leaf.reshape(3, -1)[task], params["head"]["norm"])
        linear = jax.tree.map(lambda leaf: leaf[..., classes], params["head"]["linear"])
        return jax.tree.leaves([params["readout"]["tokens"][task], norm, linear])

    old, new = (0, slice(0, 3)), (1, slice(3, 5))
    assert same(of_task(begun, *old), of_task(learned, *old))
    assert not any(map(np.array_equal, of_task(begun, *new), of_task(learned, *new)))
    assert not any(map(np.array_equal, of_task(learned, *old), of_task(balanced, *old)))
    assert same(learned["encoder"], balanced["encoder"])
    assert same(starts[1, "train"]["teacher"], {k: v for k, v in begun.items() if k != "slot"})
    state = Checkpoints(workdir).restore()[1]
    assert "teacher" not in state and "slot" not in state["params"]


def test_the_terms_of_each_phase(run):
    workdir = run()[1]
    first, second = logged(workdir, 0, "train")[0], logged(workdir, 1, "train")[0]
    assert first["loss"] == pytest.approx(first["bce"]) and "divergence" not in first
    total = 0.4 * second["bce"] + 0.6 * second["distillation"] + 0.1 * second["divergence"]
    assert second["loss"] == pytest.approx(total)


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "agrees"), [("shared", True), ("newest", False)])
def test_which_tokens_are_compared_with_the_snapshot(run, tokens, agrees):
    # Phase II starts at the snapshot, so a token that both have attends alike.
    options = "hc2d.placement=only", "model.drop_path=0", "balance.epochs=0", "data.task_sizes=4,2"
    first = logged(run(f"hc2d.tokens={tokens}", *options)[1], 1, "consolidate")[0]
    assert (abs(first["positive"]) < 1e-6) == agrees


@pytest.mark.slow
def test_dytox_plus_without_distillation(run):
    options = "dytox.mixup=0.8", "dytox.distillation=false", "memory.shards=2", "hc2d.views=1"
    results, workdir, starts = run(*options, "head=discriminant", "other_heads=concatenated")
    entry = logged(workdir, 1, "train")[0]
    assert entry["loss"] == pytest.approx(entry["bce"] + 0.1 * entry["divergence"])
    assert "teacher" not in starts[1, "train"]
    assert results["first_step"] != run()[0]["first_step"]


@pytest.mark.slow
def test_compilations_do_not_grow_with_the_tasks(tmp_path, caplog):
    config = tiny_config(
        "method=dytox_hc2d", "data.class_order=", "data.task_sizes=2,1,1,2,1,1,2", "memory.size=20"
    )
    with jax.log_compiles():
        experiment.run(config, tmp_path)
    early, late = caplog.text.split("After task 2/7")
    assert early.count("Compiling ") >= 5 and late.count("Compiling ") == 0


@pytest.mark.slow
def test_a_users_learner_gets_hc2ds_phases(tmp_path):
    config = loading.load(str(ROOT / "examples" / "own_learner.py"), {}).config
    results = experiment.run(config, tmp_path)
    assert results["last_accuracy"] > 50 and results["config"]["learner"] == "focal_hc2d"
    assert logged(tmp_path, 1, "separate") and logged(tmp_path, 1, "train")[-1]["positive"] > 0


@pytest.mark.parametrize(
    ("spec", "override", "message"),
    [
        (TINY_VIT, "head=concatenated", "needs ConViT"),
        (TINY, "head=refined", "refined head cannot"),
    ],
)
def test_what_dytox_refuses(spec, override, message):
    with pytest.raises(UserError, match=message):
        experiment.prepare(tiny_config("method=dytox", override, spec=spec))
