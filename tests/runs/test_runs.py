"""Whole runs of the tiny config, in this process, on four devices."""

import functools

import jax
import numpy as np
import pytest

from clvit.errors import UserError
from clvit.learners.finetune import Finetune
from clvit.runs import experiment
from clvit.storage import files
from clvit.training import step
from clvit.training.checkpoints import Checkpoints
from clvit.training.engine import Engine
from tests.helpers import TINY, dying_after_save, same, tiny_config


@pytest.fixture(scope="module")
def run(runner):
    return functools.partial(runner, TINY)


def test_what_a_run_leaves(run):
    results, workdir, _ = run()
    assert results == files.read_json(workdir / "results.json")
    assert results["tasks"] == [["3", "0", "4"], ["1", "7"], ["6"]]
    assert results["test_counts"] == [21, 14, 7]
    assert [len(row) for row in results["accuracy_matrix"]] == [1, 2, 3]
    assert (results["stored_images"], results["resumes"], results["head"]) == (
        12,
        0,
        "concatenated",
    )
    assert results["first_step"]["loss"] == pytest.approx(np.log(3), abs=0.5)
    assert files.read_json(workdir / "config.json")["memory"]["size"] == 12
    assert files.read_json(workdir / "environment.json")["versions"]["jax"] == jax.__version__
    assert "encoder/block0/attend/gate" in (workdir / "parameters.txt").read_text()
    events = b"".join(path.read_bytes() for path in (workdir / "events").iterdir())
    for tag in (
        "separate/core",
        "separate/uniformity",
        "separate/cosine",
        "consolidate/positive",
        "consolidate/asymmetric",
        "balance/loss",
        "evaluation/accuracy",
    ):
        assert tag.encode() in events
    assert sorted(Checkpoints(workdir).restore()[1]) == [
        "drift",
        "gallery",
        "learned",
        "memory",
        "params",
    ]


def test_who_teaches_and_what_trains(run):
    starts = run()[2]
    assert [name for task, name in starts if task == 0] == ["train"]
    assert [name for task, name in starts if task == 1] == [
        "train",
        "separate",
        "consolidate",
        "balance",
    ]
    train, separate, consolidate, balance = (
        state for (task, _), state in starts.items() if task == 1
    )
    assert same(consolidate["snapshot"], train["params"])
    assert not same(separate["params"]["encoder"], train["params"]["encoder"])
    assert same(consolidate["params"], separate["params"])
    for after in (consolidate["hippocampal"], balance["params"], starts[2, "train"]["params"]):
        assert same(after["encoder"], separate["params"]["encoder"])
        assert not same(after["readout"], separate["params"]["readout"])
        new_rows = (params["head"]["linear"]["bias"][3:5] for params in (after, train["params"]))
        assert (np.subtract(*new_rows) != 0).all()


@pytest.mark.slow
@pytest.mark.parametrize(("placement", "encoder_moves"), [("only", False), ("whole", True)])
def test_other_placements(run, placement, encoder_moves):
    _, workdir, starts = run(
        f"hc2d.placement={placement}",
        "hc2d.anchor=head_mean",
        "balance.epochs=0",
        "model.drop_path=0",
    )
    assert [name for task, name in starts if task == 1] == ["separate", "consolidate"]
    encoders = (starts[task, "separate"]["params"]["encoder"] for task in (1, 2))
    assert same(*encoders) != encoder_moves
    # Here Phase II starts from the snapshot, so the shared pass must give the student's attention.
    losses = files.read_json(workdir / "record.json")["run"]["losses"]
    first = next(entry for entry in losses if entry["phase"] == "consolidate")
    assert first["positive"] == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
def test_streaming_gives_the_same_parameters(run):
    assert run("data.cache_mb=0")[0]["params_sha256"] == run()[0]["params_sha256"]


def test_steps_are_compiled_once_for_all_tasks(tmp_path, monkeypatch):
    traced, join = [], step.join_params
    monkeypatch.setattr(step, "join_params", lambda *parts: traced.append(1) or join(*parts))
    experiment.run(tiny_config("method=finetune", "data.task_sizes=2,1,1,1,1"), tmp_path)
    assert len(traced) == 1


def test_the_bounds(run):
    finetune, joint = run("method=finetune")[0], run("method=joint")[0]
    assert finetune["stored_images"] == joint["stored_images"] == 0
    assert finetune["first_step"] == run()[0]["first_step"]
    assert (joint["tasks"], joint["forgetting"]) == ([["3", "0", "4", "1", "7", "6"]], 0)


def test_a_config_may_bring_its_own_learner(tmp_path):
    class Idle(Finetune):
        def learn(self, task):
            return [lambda state: state | {"notes": {"task": np.array([task.index])}}]

    config = tiny_config()
    config.learner = Idle
    experiment.run(config, tmp_path)
    assert Checkpoints(tmp_path).restore()[1]["notes"]["task"] == 2


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        pytest.param(
            ("hc2d.views=2", "balance.views=2", "memory.shards=2"), marks=pytest.mark.slow
        ),
    ],
)
def test_resuming_inside_phase_two_is_exact(run, tmp_path, monkeypatch, overrides):
    with dying_after_save(1, 2, holding="hippocampal"):
        experiment.run(tiny_config("checkpoint_seconds=0", *overrides), tmp_path)
    resumed, unbroken = experiment.run(tiny_config(*overrides), tmp_path), run(*overrides)[0]
    assert resumed["resumes"] == 1
    for key in ("params_sha256", "accuracy_matrix", "first_step"):
        assert resumed[key] == unbroken[key]


def test_a_finished_run_trains_nothing_and_refuses_another_config(run, monkeypatch):
    results, workdir, _ = run()
    monkeypatch.delattr(Engine, "start")
    assert experiment.run(tiny_config("checkpoint_seconds=5"), workdir) == results
    with pytest.raises(UserError, match="method: hc2d -> replay"):
        experiment.run(tiny_config("method=replay"), workdir)


def test_a_nan_never_replaces_a_good_checkpoint(tmp_path):
    with pytest.raises(UserError, match=r"NaN or infinity .* 'balance'"):
        experiment.run(
            tiny_config(
                "method=replay",
                "balance.learning_rate=1e38",
                "balance.epochs=3",
                "checkpoint_seconds=0",
            ),
            tmp_path,
        )
    record, state = Checkpoints(tmp_path).restore()
    assert record.task == 1
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


@pytest.mark.slow
def test_bfloat16_keeps_float32_parameters(run):
    results, workdir, _ = run("precision=bfloat16")
    assert results["first_step"] != run()[0]["first_step"]
    assert results["first_step"] == pytest.approx(run()[0]["first_step"], rel=0.05)
    assert {
        leaf.dtype.name for leaf in jax.tree.leaves(Checkpoints(workdir).restore()[1]["params"])
    } == {"float32"}
