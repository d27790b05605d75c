import shlex
from pathlib import Path

import pytest

from clvit.config import checks, loading
from clvit.runs.sweeps import jobs
from clvit.runs.sweeps.named import SWEEPS
from clvit.storage import files
from tests.helpers import ROOT, TINY, run_clvit


@pytest.mark.parametrize("name", SWEEPS)
def test_named_sweeps_expand_to_valid_and_distinct_configs(name):
    planned = jobs.expand(SWEEPS[name].rows, SWEEPS[name].seeds, Path("out"))
    configs = [loading.load(row.config, row.overrides).config for row in SWEEPS[name].rows]
    for config in configs:
        checks.check(config)
    assert len({*map(str, configs)}) == len(configs)
    assert len({job.workdir for job in planned}) == len(planned) >= 6


def test_a_grids_values_stay_inside_one_folder_name():
    grid = ["data.source=../a b," + "x" * 300, "data.task_sizes=(3,3),[2,4]"]
    planned = jobs.expand(jobs.crossed([jobs.Row("", "demo", {})], grid), [7], Path("out"))
    assert planned[0].overrides == {
        "data.source": "../a b",
        "data.task_sizes": "(3,3)",
        "seed": "7",
    }
    assert len({job.workdir for job in planned}) == 4
    assert all(len(job.workdir.parts) == 3 and len(str(job.workdir)) < 200 for job in planned)


@pytest.mark.slow
def test_printed_commands(tmp_path):
    flags = "--only=dytox*-10", "--seeds=0,2", "--config.data.source=my data", "--print"
    out, err = run_clvit("sweep", "hc2d_table1:cpu", *flags, cwd=tmp_path)
    assert "same run" not in err
    assert len(out.splitlines()) == 4 and not list(tmp_path.iterdir())
    assert shlex.split(out.splitlines()[-1])[2:] == [
        "--config=hc2d_cifar:cpu",
        "--workdir=runs/hc2d_table1-cpu/dytox_hc2d-10/seed2",
        "--config.method=dytox_hc2d",
        "--config.data.num_tasks=10",
        "--config.data.source=my data",
        "--config.seed=2",
    ]


@pytest.mark.slow
def test_rows_that_a_flag_makes_the_same_are_named(tmp_path):
    flags = "--only=dytox-*", "--config.data.num_tasks=2", "--print"
    _, err = run_clvit("sweep", "hc2d_table1:cpu", *flags, cwd=tmp_path)
    assert "dytox-10, dytox-20, dytox-50 are one and the same run" in err


@pytest.mark.slow
def test_a_mistake_in_the_last_run_stops_the_first(tmp_path):
    _, err = run_clvit(
        "sweep", "--config=demo", "--grid=method=replay,hcd2", cwd=tmp_path, status=2
    )
    assert "method=hcd2" in err and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_grid_of_methods_is_refused_where_a_learner_replaces_them(tmp_path):
    config = f"--config={ROOT / 'examples/weight_aligning.py'}"
    _, err = run_clvit("sweep", config, "--grid=method=replay,hc2d", cwd=tmp_path, status=2)
    assert "replaces its method" in err


@pytest.mark.slow
def test_a_sweep_goes_on_after_a_failure_and_into_a_report(tmp_path):
    command = ["sweep", f"--config={TINY}", "--config.method=finetune", "--seeds=0,1", "--out=s"]
    _, err = run_clvit(*command, "--grid=train.learning_rate=1e38,0.01", cwd=tmp_path, status=1)
    assert "2 of 4 runs failed" in err
    finished = tmp_path / "s/train.learning_rate=0.01/seed1"
    before = (finished / "results.json").stat().st_mtime_ns
    out, _ = run_clvit(*command, "--grid=train.learning_rate=0.01,0.02", cwd=tmp_path)
    assert out.splitlines()[-3].split()[:3] == ["finetune,", "train.learning_rate=0.02", "2"]
    assert (finished / "results.json").stat().st_mtime_ns == before
    assert files.read_json(finished / "results.json")["config"]["seed"] == 1
    assert "<img" in (finished / "report.html").read_text()
    run_clvit("report", "s", "--out=again", cwd=tmp_path)
    for folder in ("s/report", "again"):
        line = (tmp_path / folder / "tables/differences.csv").read_text().splitlines()[1]
        assert line.startswith(
            '"finetune, train.learning_rate=0.02","finetune, train.learning_rate=0.01",2,'
        )
