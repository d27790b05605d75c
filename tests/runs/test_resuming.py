"""A stopped run goes on as it began, whatever has become of its recipe or its stages."""

import functools
import shutil

import pytest

import clvit
from clvit.commands import main
from clvit.config import checks, load_config, loading, resuming
from clvit.errors import UserError
from clvit.learners import Finetune, Update
from clvit.runs import experiment
from clvit.storage import files, migrations
from clvit.training.phase import stage_names
from examples.lwf import LwF
from tests.helpers import ROOT, dying_after_save, tiny_config
from tests.small_models import DIGITS


def begun(folder, spec, without=(), **values):
    """Makes `folder` look as if a run of `spec` had begun there with other `values`."""
    shutil.unpack_archive(ROOT / "tests/formats/1/finetune.tar.xz", folder)
    config = loading.as_json(loading.load(spec, values).config)
    files.write_json(
        folder / "stopped/config.json", {k: config[k] for k in config.keys() - without}
    )
    return folder / "stopped"


@pytest.mark.parametrize("without", [set(), {"recipe"}], ids=["format 2", "format 1"])
def test_a_key_that_was_not_given_keeps_its_stored_value(tmp_path, caplog, without):
    older = {"hc2d.lambda_pos": "3", "hc2d.placement": "after", "model.weights": "older"}
    folder, config = (
        begun(tmp_path, "hc2d_cifar:cpu", without, **older),
        load_config("hc2d_cifar:cpu"),
    )
    kept = resuming.config_for_resume(folder, config)
    assert (kept.hc2d.lambda_pos, kept.hc2d.placement, kept.model.weights) == (3, "after", "older")
    assert "keeps the values that it began with" in caplog.text

    with pytest.raises(UserError, match=r"hc2d.lambda_pos: 3.0 -> "):
        resuming.config_for_resume(folder, config, typed=["hc2d.lambda_pos"])
    config.hc2d.lambda_pos = 7  # As a config file or a program would give it.
    with pytest.raises(UserError, match=r"hc2d.lambda_pos: 3.0 -> 7"):
        resuming.config_for_resume(folder, config)
    for other in ("hc2d_cifar:quick", "hc2d_cifar", "demo"):
        with pytest.raises(UserError, match="another config"):
            resuming.config_for_resume(folder, load_config(other))


def test_another_seed_is_another_run(tmp_path):
    with pytest.raises(UserError, match="seed: 1 -> 0"):
        resuming.config_for_resume(begun(tmp_path, "demo", seed="1"), load_config("demo"))


def test_a_key_that_the_method_does_not_read_is_named_and_blocks_nothing(tmp_path, caplog):
    config = tiny_config("average.floor=0.5", "heads.shrinkage=0.5", "memory.size=50", spec="demo")
    checks.warn_of_unused_keys(config, ())
    assert sorted(caplog.messages) == [
        "average.floor has no effect under method=hc2d.",
        "heads.shrinkage has no effect under head=concatenated.",
    ]
    resuming.config_for_resume(begun(tmp_path, "demo", **{"memory.size": "50"}), config)


def test_a_recorded_recipe_never_runs_a_file(tmp_path):
    (tmp_path / "theirs.py").write_text("raise SystemExit")
    assert loading.recipe_values(str(tmp_path / "theirs.py")) == loading.recipe_values("")


def test_stages_go_by_their_names():
    stages = [Update("a", print), functools.partial(print), print, Update("a", print)]
    assert stage_names(stages) == ["a", "print", "print 2", "a 2"]
    names = ["train", "statistics", "fit heads", "drift", "evaluate"]
    assert [migrations.stage(place, names) for place in (2, 3)] == ["drift", "evaluate"]


@pytest.mark.slow
def test_a_run_finds_its_place_after_a_stage_is_added_before_it(tmp_path, monkeypatch):
    config = tiny_config("method=finetune", "checkpoint_seconds=0", "measure.drift=false")
    whole = experiment.run(config, tmp_path / "whole")
    with dying_after_save(1, 2):
        experiment.run(config, tmp_path / "cut")
    monkeypatch.setattr(Finetune, "prepare", lambda self, task: [Update("new", dict)])
    resumed = experiment.run(config, tmp_path / "cut")
    assert (resumed["params_sha256"], resumed["attention_drift"]) == (whole["params_sha256"], [])
    assert main(["report", str(tmp_path / "cut"), f"--out={tmp_path}/report"]) == 0


def test_train_is_the_command_without_a_name(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The default workdir is runs/demo.
    assert main(["train", "--config=demo", "--config.data.num_tasks=11"]) == 2
    assert "more than the 10 classes" in capsys.readouterr().err


@pytest.mark.slow
def test_the_lwf_example_resumes_predicts_and_exports(tmp_path):
    config = tiny_config("checkpoint_seconds=0")
    config.learner = LwF
    whole = clvit.run(config, tmp_path / "whole")
    assert whole["phase_means"]["train"]["distillation"] > 0
    with dying_after_save(1, 2, holding="teacher"):
        clvit.run(config, tmp_path / "cut")
    assert clvit.run(config, tmp_path / "cut")["params_sha256"] == whole["params_sha256"]
    (model := clvit.load(tmp_path / "cut")).export(tmp_path / "export")
    image = (15 * DIGITS.images[0]).astype("u1")
    exported = clvit.load(tmp_path / "export").predict(image, top_k=6)[0].top
    assert exported == pytest.approx(model.predict(image, top_k=6)[0].top, abs=1e-4)
