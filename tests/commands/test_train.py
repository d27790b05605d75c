"""The real command line, in processes of its own, away from the checkout."""

import os
import subprocess
import sys
import zipfile

import pytest

from clvit.storage import files, provenance
from tests.helpers import ROOT, TINY, cifar_archive, run_clvit, write_images
from tests.small_models import FLAGS, write_digits


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_mistake_exits_with_2(tmp_path):
    _, err = run_clvit("--config=demo", "--config.data.num_tasks=11", cwd=tmp_path, status=2)
    assert "data.num_tasks=11 is more than the 10 classes" in err


@pytest.mark.slow
def test_prepare_only(tmp_path, cache):
    (tmp_path / "cifar.tar.gz").write_bytes(cifar_archive()[0])
    out, _ = run_clvit(
        "--config=hc2d_cifar", "--config.data.source=cifar.tar.gz", "--prepare-only", cwd=tmp_path
    )
    assert not out and not (tmp_path / "runs").exists()
    assert len(list(cache.glob("index/*.npy"))) == 2


@pytest.mark.slow
def test_the_papers_model_goes_through_every_phase(tmp_path):
    (tmp_path / "cifar.tar.gz").write_bytes(cifar_archive()[0])
    overrides = [
        "data.source=cifar.tar.gz",
        "data.class_order=0,1,2,3",
        "data.num_tasks=2",
        "batch_size=4",
    ]
    overrides += [f"{phase}.epochs=2" for phase in ("train", "hc2d.separate", "balance")]
    flags = [f"--config.{override}" for override in overrides]
    _, err = run_clvit("--config=hc2d_cifar", *flags, cwd=tmp_path, devices=1, optimized=True)
    assert "left. This config is sized for accelerators" in err and "--config=hc2d_cifar:cpu" in err
    losses = files.read_json(tmp_path / "runs/hc2d_cifar/record.json")["run"]["losses"]
    phases = [*dict.fromkeys((entry["task"], entry["phase"]) for entry in losses)]
    assert phases == [
        (0, "train"),
        (1, "separate"),
        (1, "train"),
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
def test_the_wheel_works_away_from_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert not (tmp_path / "site" / "configs").exists()
    assert (
        "clvit = clvit.commands:main" in next(tmp_path.glob("site/*/entry_points.txt")).read_text()
    )

    def clvit(*arguments):
        return subprocess.run(
            [sys.executable, "-c", "from clvit.commands import main; exit(main())", *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout

    clvit("--config=demo", "--config.method=joint", "--config.train.epochs=3")
    results = files.read_json(tmp_path / "runs/demo/results.json")
    assert results["code_sha256"] == provenance.code_sha256()
    clvit("learn", "model", write_digits(tmp_path / "digits", {"0": 3, "1": 3}), *FLAGS)
    assert "digits/1/2.png,1," in clvit("predict", "model", "digits")
