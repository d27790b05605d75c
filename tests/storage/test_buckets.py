"""gs:// paths, against a stand-in in this process."""

import json

import pytest

import clvit
from clvit.commands import main
from clvit.runs import experiment
from clvit.storage import files
from tests.helpers import TINY_VIT, dying_after_save, tiny_config
from tests.small_models import FLAGS, write_digits
from tests.storage.bucket import serving


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    with serving() as bucket:
        yield bucket
    assert not [*(tmp_path / "cwd").iterdir()]  # No folder gs: has appeared.


@pytest.mark.slow
def test_learning_editing_and_exporting(bucket, tmp_path, capsys):
    model, photo = "gs://bucket/model", write_digits(tmp_path / "a", {"0": 4, "1": 4}) / "1/0.png"
    bucket.objects |= {f"photos/4/{k}.png": path.read_bytes() for k, path in enumerate(
        write_digits(tmp_path / "b", {"4": 4}).rglob("*.png"))}  # fmt: skip
    assert main(["learn", model, str(tmp_path / "a"), "--config=frozen", *FLAGS]) == 0
    bucket.objects["model/checkpoints/notes-1/mine.txt"] = b"mine"
    assert main(["learn", model, "gs://bucket/photos"]) == 0
    assert main(["classes", model, "rename", "1", "one"]) == 0
    assert main(["export", model, "--out=gs://bucket/export"]) == 0
    assert json.loads(bucket.objects["export/classes.json"]) == ["0", "one", "4"]
    assert clvit.load("gs://bucket/export").predict(photo)[0].label == "one"
    assert main(["classes", model, "undo"]) == 0
    assert clvit.load(model).classes == ["0", "1", "4"]
    kept = {name.split("/")[2] for name in bucket.objects if name.startswith("model/checkpoints/")}
    assert "notes-1" in kept and "heads-1" not in kept and "heads-2" in kept
    assert "without file locks" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_that_is_stopped_and_resumed(bucket, runner):
    short = "data.class_order=3,0", "data.num_tasks=1", "train.epochs=1", "head=class_mean"
    config = tiny_config(*short, "checkpoint_seconds=0", spec=TINY_VIT)
    with dying_after_save(task=0, step=1):
        experiment.run(config, files.as_path("gs://bucket/run"))
    flags = [f"--config.{override}" for override in short]
    assert main([f"--config={TINY_VIT}", "--workdir=gs://bucket/run", *flags]) == 0
    results = json.loads(bucket.objects["run/results.json"])
    assert results["resumes"] == 1
    assert results["params_sha256"] == runner(TINY_VIT, *short)[0]["params_sha256"]
    events = b"".join(own for name, own in bucket.objects.items() if name.startswith("run/events/"))
    assert b"evaluation/accuracy" in events and "run/report.html" in bucket.objects


@pytest.mark.parametrize(
    ("url", "refusal", "message"),
    [
        ("gs://bucket/model", 403, "credentials"),
        ("gs://other/model", None, "Cannot write to gs://other/model"),
        ("gs://bucket/model*", None, "in its name"),
        ("ftp://bucket/model", None, "cannot open"),
    ],
)
def test_a_bucket_that_will_not_do_gives_a_message(bucket, model_dir, url, refusal, message):
    bucket.refusal = refusal
    with pytest.raises(clvit.UserError, match=message):
        clvit.load(model_dir).save(url)
    assert not bucket.objects
