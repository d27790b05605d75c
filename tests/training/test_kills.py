"""Real processes, stopped by real signals. CLVIT_TEST_KILLS sets the kills for each method."""

import collections
import itertools
import os
import random
import shutil
import signal
import time

import pytest

from clvit.classifier import saved
from clvit.commands import main
from clvit.errors import Stopped, UserError
from clvit.inference.evaluator import Evaluator
from clvit.runs import experiment
from clvit.runs.scoring import Scorer
from clvit.storage import files, provenance, workdir
from clvit.training.checkpoints import Checkpoints
from clvit.training.engine import Training
from tests.helpers import (
    ROOT,
    TINY,
    TINY_VIT,
    run_clvit,
    start_clvit,
    tiny_config,
    wait_for_save,
    write_images,
)

METHODS = {"hc2d": TINY, "dytox_hc2d": TINY, "arcl": TINY_VIT}


def outcome(folder):
    results = files.read_json(folder / "results.json")
    return [results[key] for key in ("params_sha256", "accuracy_matrix", "attention_drift")]


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_kills_at_random_moments_change_nothing(tmp_path, method):
    config, rng = (
        [f"--config={METHODS[method]}", f"--config.method={method}"],
        random.Random(method),
    )
    run_clvit(*config, "--workdir=unbroken", cwd=tmp_path, devices=1)
    wanted, places = int(os.environ.get("CLVIT_TEST_KILLS", 3)), collections.Counter()
    for attempt in itertools.count():
        folder = tmp_path / str(attempt)
        command = *config, f"--workdir={folder}", "--config.checkpoint_seconds=0"
        while not workdir.is_finished(folder) and places.total() < wanted:
            with start_clvit(*command, cwd=tmp_path, devices=1) as process:
                for _ in range(rng.randint(1, 15)):
                    run = wait_for_save(process, folder)
                time.sleep(rng.uniform(0, 0.2))
                process.kill()
            assert process.returncode in (0, -signal.SIGKILL)
            if process.returncode and not workdir.is_finished(folder):
                places[run["task"], run["stage"]] += 1
        run_clvit(*command, cwd=tmp_path, devices=1)
        assert outcome(folder) == outcome(tmp_path / "unbroken")
        if places.total() == wanted:
            break
    print(f"{method}: {wanted} kills in {attempt + 1} runs. By (task, stage): {dict(places)}")


@pytest.mark.slow
@pytest.mark.parametrize(("number", "workers"), [(signal.SIGTERM, 0), (signal.SIGINT, 1)])
def test_a_signal_ends_the_process_with_its_status(tmp_path, number, workers):
    command = f"--config={TINY_VIT}", "--workdir=run", "--config.train.epochs=100000"
    command += (f"--config.data.workers={workers}",)
    with start_clvit(*command, cwd=tmp_path, devices=1) as process:
        next(line for line in process.stderr if "left" in line)
        assert "Another process" in run_clvit(*command, cwd=tmp_path, status=2)[1]
        os.killpg(process.pid, number)
        assert "Traceback" not in process.stderr.read()
    assert (
        process.returncode == 128 + number and Checkpoints(tmp_path / "run").restore()[0].step > 1
    )


@pytest.mark.parametrize(
    ("owner", "name", "call", "place"),
    [
        (Training, "read_metrics", 8, (1, "train", 2)),  # In a step.
        (Evaluator, "collect", 1, (0, "masks", 0)),  # In the mask pass.
        (Scorer, "score", 2, (1, "evaluate", 0)),
    ],
)
def test_a_signal_saves_and_the_run_goes_on_exactly(
    runner, tmp_path, monkeypatch, caplog, owner, name, call, place
):
    original, calls = getattr(owner, name), itertools.count(1)

    def signalled(*arguments):
        if next(calls) == call:
            signal.raise_signal(signal.SIGTERM)
        return original(*arguments)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(owner, name, signalled)
        patch.setattr(provenance, "code_sha256", lambda: "older")
        experiment.run(tiny_config(spec=TINY_VIT), tmp_path)
    record = Checkpoints(tmp_path).restore()[0]
    assert (record.task, record.stage) == place[:2] and record.step >= place[2]
    experiment.run(tiny_config(spec=TINY_VIT), tmp_path)
    assert outcome(tmp_path) == outcome(runner(TINY_VIT)[1])
    assert "The code that made this run differs" in caplog.text


@pytest.mark.parametrize("is_finished", [True, False])
def test_moved_images_are_accepted_and_changed_ones_refused(tmp_path, is_finished):
    images = write_images(tmp_path / "images", {"a": 5, "b": 5})
    overrides = f"data.source={images}", "data.class_order=", "data.num_tasks=2", "head=class_mean"
    experiment.run(tiny_config(*overrides, spec=TINY_VIT), tmp_path / "run")
    if not is_finished:
        (tmp_path / "run/results.json").unlink()
    moved = shutil.copytree(images, tmp_path / "moved")
    elsewhere = tiny_config(*overrides, f"data.source={moved}", spec=TINY_VIT)
    experiment.run(elsewhere, shutil.copytree(tmp_path / "run", tmp_path / "copy"))
    (images / "a/0.png").write_bytes((images / "b/0.png").read_bytes())
    with pytest.raises(UserError, match="data_sha256 differs"):
        experiment.run(tiny_config(*overrides, spec=TINY_VIT), tmp_path / "run")


@pytest.mark.parametrize("name", ["record.json", "results.json"])
def test_a_damaged_finished_run_ends_again(runner, tmp_path, name):
    folder = shutil.copytree(runner(TINY_VIT)[1], tmp_path / "run")
    (folder / name).write_text("{")
    experiment.run(tiny_config(spec=TINY_VIT), folder)
    assert outcome(folder) == outcome(runner(TINY_VIT)[1])
    assert len(saved.load(folder).images.labels) == 72


def test_ending_again_never_undoes_a_later_change(runner, tmp_path):
    folder = shutil.copytree(runner(TINY_VIT)[1], tmp_path / "run")
    assert main(["classes", str(folder), "rename", "3", "three"]) == 0
    (folder / "results.json").unlink()
    with pytest.raises(UserError, match="another model by renaming 3"):
        experiment.run(tiny_config(spec=TINY_VIT), folder)


def test_a_finished_run_refuses_other_weights(runner):
    other = tiny_config(f"model.weights={ROOT}/tests/golden/vit/vit", spec=TINY_VIT)
    with pytest.raises(UserError, match="weights_sha256 differs"):
        experiment.run(other, runner(TINY_VIT)[1])
