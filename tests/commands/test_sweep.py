import os
import shlex
from pathlib import Path

import pytest

from clvit import commands
from clvit.commands import scheduling
from clvit.config import checks, loading
from clvit.errors import UserError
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


def planned(*flags):
    command, arguments = commands._parse(["sweep", *flags])
    return command._plan(arguments)[1]


def test_each_config_is_a_row_and_varies_only_the_keys_that_it_reads():
    configs = "--config=derpp:quick", "--config=icarl:quick"
    flags = "--grid=derpp.alpha=1,2", "--config.memory.size=200"
    found = {str(job.workdir): job.overrides for job in planned(*configs, *flags)}
    shared, out = {"memory.size": "200", "seed": "0"}, "runs/derpp-quick-sweep"
    assert found == {
        f"{out}/derpp-quick,derpp.alpha=1/seed0": shared | {"derpp.alpha": "1"},
        f"{out}/derpp-quick,derpp.alpha=2/seed0": shared | {"derpp.alpha": "2"},
        f"{out}/icarl-quick/seed0": shared,
    }
    with pytest.raises(UserError, match="Two configs are named demo"):
        planned("--config=demo", "--config=configs/demo.py")


@pytest.mark.parametrize(
    ("jobs", "visible", "expected", "fraction"),
    [
        (2, None, ["0,1", "2,3"], None),
        (3, "7,5,3,1", ["7", "5", "3"], None),
        (6, "7,5,3,1", ["7", "5", "3", "1", "7", "5"], "0.375"),
    ],
)
def test_jobs_share_out_four_gpus(jobs, visible, expected, fraction):
    slots = scheduling.slots(jobs, "gpu", 4, {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert [slot.environment["CUDA_VISIBLE_DEVICES"] for slot in slots] == expected
    assert {slot.environment.get("XLA_PYTHON_CLIENT_MEM_FRACTION") for slot in slots} == {fraction}


def test_jobs_share_out_the_cores_and_never_a_tpu(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {2, 3, 4, 5, 9}, raising=False)
    assert [slot.cores for slot in scheduling.slots(2, "cpu", 1, {})] == [[2, 3], [4, 5]]
    with pytest.raises(UserError, match="TPU host serves one process"):
        scheduling.slots(2, "tpu", 8, {})


@pytest.mark.slow
def test_two_configs_run_at_once_into_one_table(tmp_path):
    for name, method in (("A", "finetune"), ("B", "replay")):
        lines = [
            "from clvit.config import load_config",
            "def get_config():",
            f"    config = load_config({TINY!r})",
            f"    config.update(method={method!r}, display_name='Method {name}')",
            "    return config",
        ]
        (tmp_path / f"{name}.py").write_text("\n".join(lines))
    out, err = run_clvit("sweep", "--config=A.py", "--config=B.py", "--jobs=2", cwd=tmp_path)
    assert err.index("[2] Running replay") < err.index("[1] The results are in")
    assert [line[:8] for line in out.splitlines()[2:-2]] == ["Method  ", "Method A", "Method B"]
    assert "**" in (tmp_path / "runs/A-sweep/report/tables/scores.md").read_text()
