import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from clvit.errors import UserError
from clvit.storage import files
from clvit.training import devices
from clvit.training.checkpoints import Checkpoints
from tests.helpers import ROOT, TINY, TINY_VIT, run_clvit, start_clvit, wait_for_save

ALL_FOUR = "train separate consolidate balance"


# The other methods' phases are among these.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "phases"),
    [
        ([TINY, "hc2d.views=2"], ALL_FOUR),
        ([TINY, "method=dytox_hc2d", "dytox.mixup=0.8", "memory.shards=2"], ALL_FOUR),
        ([TINY_VIT], "train"),
        ([TINY_VIT, "method=seq_ft"], "train"),
        ([TINY_VIT, "method=frozen"], "train"),
    ],
)
def test_losses_and_gradients_do_not_depend_on_devices_or_micro_batches(arguments, phases):
    flags = f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count=8"
    done = subprocess.run(
        [sys.executable, "-m", "tests.training.same_gradients", *arguments],
        cwd=ROOT,
        env=os.environ | {"XLA_FLAGS": flags},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout.split()) == (0, phases.split()), done.stderr


@pytest.mark.slow
def test_the_memory_does_not_depend_on_the_devices(tmp_path):
    # At this learning rate the weights stay put, so that both herd with the same ones.
    flags = "method=replay", "balance.epochs=0", "train.learning_rate=1e-12"
    command = [f"--config={TINY}", *(f"--config.{flag}" for flag in flags)]
    for count in (1, 4):
        run_clvit(*command, f"--workdir={count}", cwd=tmp_path, devices=count)
    np.testing.assert_equal(*(Checkpoints(tmp_path / name).restore()[1]["memory"] for name in "14"))


@pytest.mark.slow
def test_a_run_saved_on_four_devices_goes_on_with_one(runner, tmp_path):
    command = f"--config={TINY_VIT}", "--workdir=run", "--config.checkpoint_seconds=0"
    with start_clvit(*command, cwd=tmp_path) as process:
        wait_for_save(process, tmp_path / "run", lambda run: run["task"] >= 1 and run["step"])
        process.kill()
    run_clvit(*command, "--config.micro_batches=2", cwd=tmp_path, devices=1)
    ours, theirs = (
        Checkpoints(path).restore()[0] for path in (tmp_path / "run", runner(TINY_VIT)[1])
    )
    assert (
        ours.resumes == 1 and files.read_json(tmp_path / "run/results.json")["devices"] == "1 x cpu"
    )
    assert ours.losses[-1]["loss"] == pytest.approx(theirs.losses[-1]["loss"], rel=1e-2)


def test_running_out_of_memory_points_to_micro_batches():
    with pytest.raises(UserError, match="micro_batches=4"), devices.computing("float32", 2):
        jax.numpy.ones(2**58, "u1").block_until_ready()
    with pytest.raises(ValueError, match="a bug"), devices.computing("float32", 1):
        raise ValueError("a bug")
