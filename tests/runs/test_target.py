"""`clvit check --target`. The real GPU compiler is installed by `make test-slow`."""

import json
import os
from pathlib import Path

import jax
import pytest

from clvit import commands
from clvit.runs.check import cards, target
from clvit.training import flops
from tests.helpers import cifar_archive, run_clvit, tiny_config

HLO = """
%fused (p: f32[]) -> f32[] {
  ROOT %inner = f32[] copy(%p)
}

%twice (p: f32[]) -> f32[] {
  ROOT %a = f32[] fusion(%p), kind=kLoop, calls=%fused
}

%test (p: f32[]) -> pred[] {
  ROOT %b = pred[] parameter(0)
}

%step (p: f32[]) -> f32[] {
  %c = f32[] while(%p), condition=%test, body=%twice, backend_config={"known_trip_count":{"n":"2"}}
  %d = f32[] bitcast(%c)
  ROOT %e = f32[] custom-call(%d), custom_call_target="__cublas$gemm"
}

ENTRY %main (p: f32[]) -> f32[] {
  %f = f32[] all-reduce-start(%p), to_apply=%fused
  %g = f32[] all-reduce-done(%f)
  ROOT %h = f32[] while(%g), condition=%test, body=%step
}
"""


def test_kernels_are_counted_through_loops_but_not_inside_fusions():
    assert cards.kernels(HLO) == 1 + (2 + 1)


@pytest.mark.parametrize("flag", ["--target=a100", "--target=h100:0", "--target=h100:x", "--hlo=x"])
def test_a_bad_target_is_refused_at_once(flag, tmp_path, capsys):
    assert commands.main(["check", flag, f"--out={tmp_path}/check.json"]) == 2
    assert "h100" in capsys.readouterr().err and not [*tmp_path.iterdir()]


def test_a_missing_compiler_is_named_with_its_extra(monkeypatch):
    monkeypatch.setattr(cards, "_NEEDED", ("no-such-package",))
    with pytest.raises(commands.UserError, match=r"pip install '.\[target\]'"):
        cards.Compiler.of(cards.CARDS["h100"], 1)


class CountingCompiler:
    """It only traces, and gives every program 1,000 kernels."""

    def compile(self, program, arguments):
        count = flops.count(program.mapped, *arguments)
        return cards.Compiled(1, 1000, count), jax.eval_shape(program.mapped, *arguments), ""


@pytest.mark.slow
def test_the_estimate_counts_every_step_of_the_whole_run(monkeypatch):
    monkeypatch.setattr(cards.Compiler, "of", lambda *_: CountingCompiler())
    card = cards.CARDS["h100"]._replace(seconds_per_kernel=1e-3)
    found = target.rehearse(tiny_config("method=replay"), card)
    # Epochs of 36, 24 + 12 and 12 + 10 images at batch 10, and a memory of 10 and then of 12.
    assert found["seconds"]["train"] == pytest.approx(2 * (4 + 4 + 3), rel=1e-3)
    assert found["seconds"]["balance"] == pytest.approx(1 + 2, rel=1e-3)
    assert found["seconds"]["evaluation"] == pytest.approx(7 * (3 + 5 + 6) / 12, rel=1e-3)


@pytest.mark.slow
def test_hc2d_cifar_compiles_for_eight_h100s(tmp_path, monkeypatch):
    if not Path(folder := os.environ.get("CLVIT_TEST_TARGET", ""), "jax_plugins").exists():
        pytest.skip("needs the GPU compiler, which `make test-slow` installs on Linux")
    monkeypatch.setenv("PYTHONPATH", folder)
    (tmp_path / "cifar.tar.gz").write_bytes(cifar_archive()[0])
    # One block of the five: they are alike, and each adds to the time.
    own = "data.source=cifar.tar.gz", "model.depth=1", "measure.drift=0", "measure.pictures=0"
    flags = (f"--config.{value}" for value in own)
    out, _ = run_clvit(
        "check", "--config=hc2d_cifar", "--target=h100:8", *flags, cwd=tmp_path, optimized=True
    )
    found = json.loads((tmp_path / "check.json").read_text())
    programs = {program["name"]: program for program in found["programs"]}
    step, sample = programs["task 2, train: steps"], programs["task 1, train: sample"]
    assert {"task 2, separate: steps", "task 2, balance: steps"} < programs.keys()
    # A block has 12 matrices of 384 by 384, for 32 images of 64 patches, in four passes.
    assert 1 < step["flops"] / (2 * 12 * 384**2 * 32 * 64 * 4) < 1.6
    assert sample["kernels"] / sample["steps_per_call"] < step["kernels"] / 10
    assert step["device_bytes"] > 0 and found["host_seconds_per_step"] > 0
    assert "Estimated time, not measured" in out
