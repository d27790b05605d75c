"""The real command line, in processes of its own, away from the checkout."""

import os
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest

from clvit import files
from clvit.training.checkpoints import Checkpoints
from tests.helpers import ROOT, TINY, cifar_archive, run_clvit, start_clvit, write_images


def test_a_folder_of_images_to_results(tmp_path):
    write_images(tmp_path / "my photos", {"a": 5, "b": 5, "ç, d": 5}, size=(30, 50))
    source = [
        "--config.data.source",
        "my photos",
        "--config.data.class_order=",
        "--config.data.task_sizes=2,1",
    ]
    out, err = run_clvit(f"--config={TINY}", *source, cwd=tmp_path)
    assert err.splitlines()[0] == "Running hc2d on 4 x cpu in float32."
    assert "\r" not in err and "After task 2/2" in err
    results = files.read_json(tmp_path / "runs" / "tiny" / "results.json")
    assert sorted(name for names in results["tasks"] for name in names) == ["a", "b", "ç, d"]
    assert f"last {results['last_accuracy']:.1f}%" in out and "runs/tiny/results.json" in out


def test_a_mistake_exits_with_2(tmp_path):
    _, err = run_clvit("--config=demo", "--config.data.num_tasks=11", cwd=tmp_path, status=2)
    assert "data.num_tasks=11 is more than the 10 classes" in err


def test_prepare_only(tmp_path, cache):
    (tmp_path / "cifar.tar.gz").write_bytes(cifar_archive()[0])
    out, _ = run_clvit(
        "--config=hc2d_cifar", "--config.data.source=cifar.tar.gz", "--prepare-only", cwd=tmp_path
    )
    assert not out and not (tmp_path / "runs").exists()
    assert len(list(cache.glob("index/*.npy"))) == 2


@pytest.mark.slow
def test_a_killed_run_goes_on_to_the_same_parameters(tmp_path):
    run_clvit(f"--config={TINY}", "--workdir=unbroken", cwd=tmp_path)
    command = f"--config={TINY}", "--workdir=killed", "--config.checkpoint_seconds=0"
    with start_clvit(*command, cwd=tmp_path) as process:
        while process.poll() is None and not list(
            tmp_path.glob("killed/checkpoints/hippocampal-*")
        ):
            time.sleep(0.01)
        process.kill()
    run_clvit(*command, cwd=tmp_path)
    unbroken, killed = (
        files.read_json(tmp_path / name / "results.json") for name in ("unbroken", "killed")
    )
    assert (killed["resumes"], killed["params_sha256"]) == (1, unbroken["params_sha256"])


@pytest.mark.slow
def test_the_device_count_changes_neither_gradients_nor_memory(tmp_path):
    saved = []
    for devices in (1, 2, 4):
        # At this rate the weights stay put, so that all three herd with the same ones.
        flags = (
            "--config.method=replay",
            "--config.balance.epochs=0",
            "--config.train.learning_rate=1e-12",
        )
        run_clvit(f"--config={TINY}", f"--workdir={devices}", *flags, cwd=tmp_path, devices=devices)
        saved.append(Checkpoints(tmp_path / str(devices)).restore())
    for record, state in saved[1:]:
        np.testing.assert_equal(state["memory"], saved[0][1]["memory"])
        for ours, theirs in zip(record.losses, saved[0][0].losses, strict=True):
            for name in ("loss", "grad_norm"):
                assert ours[name] == pytest.approx(theirs[name], rel=1e-5)


@pytest.mark.slow
def test_the_papers_model_goes_through_every_phase(tmp_path):
    (tmp_path / "cifar.tar.gz").write_bytes(cifar_archive()[0])
    overrides = [
        "data.source=cifar.tar.gz",
        "data.class_order=0,1,2,3",
        "data.num_tasks=2",
        "batch_size=4",
    ]
    overrides += [
        f"{phase}.epochs=2" for phase in ("train", "hc2d.separate", "hc2d.consolidate", "balance")
    ]
    flags = [f"--config.{override}" for override in overrides]
    _, err = run_clvit("--config=hc2d_cifar", *flags, cwd=tmp_path, devices=1, optimized=True)
    assert "left. This config is sized for accelerators" in err and "--config=hc2d_cifar:cpu" in err
    losses = files.read_json(tmp_path / "runs/hc2d_cifar/record.json")["run"]["losses"]
    phases = [*dict.fromkeys((entry["task"], entry["phase"]) for entry in losses)]
    assert phases == [
        (0, "train"),
        (1, "train"),
        (1, "separate"),
        (1, "consolidate"),
        (1, "balance"),
    ]


@pytest.mark.slow
def test_the_demo_remembers_where_finetuning_forgets(tmp_path):
    out, _ = run_clvit("--config=demo", cwd=tmp_path, devices=1, optimized=True)
    suggested = next(line for line in out.splitlines() if "method=finetune" in line).split()[2:]
    run_clvit(*suggested, cwd=tmp_path, devices=1, optimized=True)
    demo, finetune = (
        files.read_json(tmp_path / "runs" / name / "results.json")
        for name in ("demo", "demo-finetune")
    )
    assert demo["last_accuracy"] >= 80
    assert finetune["last_accuracy"] < 40 and finetune["forgetting"] > 60


@pytest.mark.slow
def test_the_wheel_brings_its_configs(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert not (tmp_path / "site" / "configs").exists()
    assert (
        "clvit = clvit.commands:main" in next(tmp_path.glob("site/*/entry_points.txt")).read_text()
    )
    code = "from clvit.commands import main; exit(main(['--config=demo', '--prepare-only']))"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
