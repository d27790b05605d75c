"""`clvit check` passes on sound devices, fails on faulty ones, and adds up the right times."""

import dataclasses
import json

import jax
import optax
import pytest

from clvit import commands
from clvit.runs.check import comparisons, report, runs, timing
from clvit.training import devices
from clvit.training.phase import Gradients
from tests.helpers import TINY, tiny_config


def run_check(out, *flags):
    status = commands.main(["check", f"--config={TINY}", f"--out={out}", *flags])
    return status, json.loads(out.read_text())


@pytest.fixture
def only_arcl(monkeypatch):
    compare = comparisons.compare_method

    def unless_hc2d(method, *rest):
        return [] if method == "hc2d" else compare(method, *rest)

    monkeypatch.setattr(comparisons, "compare_method", unless_hc2d)


def failures(found):
    return {one["name"].rpartition("/")[2] for one in found["comparisons"] if not one["passed"]}


@pytest.mark.slow
def test_sound_devices_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "WINDOW_SECONDS", 0.1)
    status, found = run_check(tmp_path / "check.json", "--config.method=finetune")
    assert (status, failures(found), len(found["comparisons"])) == (0, set(), 15)
    assert found["phases"]["train"]["steps"] == 2 * (4 + 3 + 2)  # Of 36, 24 and 12 images.
    assert found["projected_seconds"] == pytest.approx(sum(found["seconds"].values()))


@pytest.mark.slow
def test_each_fault_fails_its_own_comparison(tmp_path, monkeypatch, only_arcl):
    total, apply, restored = devices.total, optax.apply_updates, runs.saved_and_restored

    def off(tree):
        return jax.tree.map(lambda leaf: leaf * 1.01, tree)

    def wrongly_masked(tree):
        if isinstance(tree, Gradients):
            tree = tree._replace(extra_args=off(tree.extra_args))
        return total(tree)

    monkeypatch.setattr(devices, "total", wrongly_masked)
    monkeypatch.setattr(optax, "apply_updates", lambda params, steps: apply(params, off(steps)))
    monkeypatch.setattr(runs, "saved_and_restored", lambda state: off(restored(state)))
    status, found = run_check(tmp_path / "check.json")
    assert (status, failures(found)) == (1, {"masked_gradient", "update", "restore"})
    assert found["comparisons"][2]["error"] == pytest.approx(0.01, rel=0.01)
    assert found["projected_seconds"] is None


@pytest.mark.slow
def test_devices_that_do_not_add_up_fail(tmp_path, monkeypatch, only_arcl):
    monkeypatch.setattr(devices, "total", lambda tree: tree)
    status, found = run_check(tmp_path / "check.json")
    assert status == 1 and failures(found) >= {"loss", "gradient", "masked_gradient", "update"}


def test_a_drivers_refusal_is_a_failed_comparison():
    def refuse(precision):
        raise RuntimeError("No kernel image is available")

    [result] = comparisons.compare_method("arcl", refuse, "float32")
    assert (result.passed, result.error) == (False, None) and "No kernel image" in result.note


def test_another_file_is_not_overwritten(tmp_path, capsys):
    (notes := tmp_path / "notes.json").write_text("{}")
    assert run_check(notes) == (2, {})
    assert "Choose another --out" in capsys.readouterr().err


PACE = timing.PhaseCost(1.0, 1.0, 0.1, start_seconds=0.0, device_bytes=None)


def test_the_projection_counts_every_phase_of_every_task(monkeypatch):
    first = timing._Costs({"train": PACE}, other_stages=5, each_test_image=0.5)
    paces = {
        "train": timing.PhaseCost(2, 2, 0, 0, None),
        "balance": timing.PhaseCost(3, 3, 0, 10, None),
    }
    later = timing._Costs(paces, other_stages=7, each_test_image=0.5)
    monkeypatch.setattr(timing, "_time_first_tasks", lambda *_: ([first, later], {}, True))
    monkeypatch.setattr(runs, "save", lambda state: None)
    seconds = timing.project(tiny_config("method=replay"), 60).seconds
    # Epochs of 36, 24 + 12 and 12 + 10 images at batch 10, and a memory of 10 and then of 12.
    assert seconds["train"] == 2 * (4 * 1 + 4 * 2 + 3 * 2)
    assert seconds["balance"] == (10 + 1 * 3) + (10 + 2 * 3)
    assert (seconds["other stages"], seconds["evaluation"]) == (19, 0.5 * 7 * (3 + 5 + 6))


@pytest.mark.parametrize(
    ("step", "making", "workers", "kind", "advice"),
    [
        (1.05, 0.5, 0, "compute", "More devices"),
        (3.0, 3.0, 0, "input", "--config.data.workers=6"),
        (3.0, 30.0, -1, "input", "about 61 cores, and this process has 16"),
    ],
)
def test_the_bottleneck_is_named_with_what_to_change(step, making, workers, kind, advice):
    pace = dataclasses.asdict(PACE) | {"steps": 9, "step_seconds": step, "input_seconds": making}
    found = report.bottleneck(timing.Projection({}, {"train": pace}, True), workers, 16, False)
    assert found["bottleneck"] == kind and advice in found["advice"]
