"""The commands for a user's own images, through the real command line."""

import csv
import dataclasses
import io
import json
import os
import shutil
import subprocess
import sys

import pytest
from PIL import Image

import clvit
from clvit.commands import main
from clvit.storage import workdir
from tests.helpers import ROOT, run_clvit
from tests.small_models import FLAGS, write_digits


def test_learn_twice_move_and_predict(tmp_path):
    weights = shutil.copytree(ROOT / "tests/golden/vit/dinov2", tmp_path / "weights")
    photos = write_digits(tmp_path / "my photos", {"0, ноль": 9, "1": 9})
    (photos / "1").rename(photos / "=1+1")
    (photos / "=1+1/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    command = "learn", "model", "my photos"
    out, err = run_clvit(*command, *FLAGS, "--config.model.weights=./weights", cwd=tmp_path)
    assert (
        "New classes: 0, ноль (9), =1+1 (9)." in out and "1 skipped" in out and "phone.HEIC" in err
    )
    shutil.rmtree(weights)
    record = (tmp_path / "model/record.json").read_bytes()
    assert "nothing new" in run_clvit(*command, cwd=tmp_path)[0]
    assert (tmp_path / "model/record.json").read_bytes() == record

    (tmp_path / "model").rename(tmp_path / "moved")
    with workdir.claim(tmp_path / "moved"):  # As a `learn` would.
        out, err = run_clvit("predict", "moved", "my photos", cwd=tmp_path)
    header, *rows = csv.reader(io.StringIO(out))
    assert header == ["path", "label", "probability"] and "1 file(s) were skipped" in err
    assert len(rows) == 18 and rows[0][:2] == ["my photos/0, ноль/0.png", "0, ноль"]
    assert rows[-1][1] == "'=1+1" and 0.5 < float(rows[-1][2]) <= 1


def test_a_model_is_never_written_among_images(model_dir, tmp_path, capsys):
    photos, more = (write_digits(tmp_path / name, {"0": 2, "1": 2}) for name in ("old", "more"))
    before = sorted(photos.rglob("*"))
    for folder, cause in ((more, f"{photos} holds images"), (model_dir, "It comes first")):
        assert main(["learn", str(photos), str(folder)]) == 2
        assert cause in capsys.readouterr().err
    with pytest.raises(clvit.UserError, match="holds images"):
        clvit.load(model_dir).save(photos)
    assert sorted(photos.rglob("*")) == before


def test_a_model_is_not_taken_for_a_recipe(model_dir):
    with pytest.raises(clvit.UserError, match=r"Open it with clvit\.load"):
        clvit.Model(str(model_dir))


def test_top_k_as_csv_and_json_lines(model_dir, held_out, capsys):
    command = ["predict", str(model_dir), str(held_out / "0/100.png"), "--top-k=3"]
    assert main(command) == main([*command, "--format=jsonl"]) == 0
    _, *rows, line = capsys.readouterr().out.splitlines()
    answer = json.loads(line)
    assert [row.split(",")[1] for row in rows] == [one["label"] for one in answer["top"]]
    assert len(rows) == 3 and answer["probability"] == max(
        one["probability"] for one in answer["top"]
    )


def test_evaluate(model_dir, held_out, tmp_path, capsys):
    folder = write_digits(shutil.copytree(held_out, tmp_path / "test"), {"9": 1, "0": 2})
    (folder / "1/100.png").rename(folder / "4/misfiled.png")
    assert main(["predict", str(model_dir), *(str(folder / name) for name in "46")]) == 0
    rows = list(csv.reader(capsys.readouterr().out.splitlines()))[1:]
    accuracy = 100 * sum(path.split("/")[-2] == label for path, label, _ in rows) / 41
    assert main(["evaluate", str(model_dir), str(folder)]) == 0
    out, err = capsys.readouterr()
    assert ["2", "41", f"{accuracy:.1f}"] in [line.split() for line in out.splitlines()]
    assert "on 80 images" in out and out.split()[-3:] == ["4", "1", "1"]
    assert "does not know: 9" in err and "Another 2 were left out" in out
    assert main(["evaluate", str(model_dir), str(folder), "--format=json"]) == 0
    scores = clvit.load(model_dir).evaluate(folder)
    assert json.loads(capsys.readouterr().out) == dataclasses.asdict(scores)
    assert (scores.images, scores.learned) == (80, 2)
    assert (21 * scores.by_class["4"] + 20 * scores.by_class["6"]) / 41 == pytest.approx(accuracy)


def test_explain_keeps_images_of_one_name_apart(model_dir, held_out, tmp_path):
    paths = [str(held_out / name / "100.png") for name in "01"]
    assert main(["explain", str(model_dir), *paths, f"--out={tmp_path}"]) == 0
    first, second = (Image.open(tmp_path / f"{name}.attention.png") for name in ("100", "100-2"))
    assert first.tobytes() != second.tobytes()


def test_a_name_that_is_not_utf8_and_a_reader_that_leaves(model_dir, held_out, tmp_path):
    if sys.platform == "darwin":
        pytest.skip("its file system refuses such names")
    shutil.copy(held_out / "0/100.png", os.fsencode(tmp_path) + b"/caf\xe9.png")
    command = [sys.executable, ROOT / "main.py", "predict", model_dir, tmp_path]
    assert b"/caf\xe9.png," in subprocess.run(command, capture_output=True, check=True).stdout
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert not process.stderr.read()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("predict nowhere digits", "nowhere does not exist"),
        ("predict digits digits", "digits holds no model"),
        ("predict digits/0/0.png digits", "not a model or an export"),
        ("predict MODEL missing.png", "missing.png does not exist"),
        ("predict MODEL empty", "no image that can be read"),
        ("evaluate MODEL digits/0", "no class folders. Expected FOLDER/<class>/<image>"),
        ("classes digits remove 0", "digits holds no model"),
        ("export MODEL --out=MODEL", "Choose another --out"),
        ("learn new nowhere", "nowhere does not exist"),
        ("learn new digits/0", "no class folders"),
        ("learn digits/new digits", "would pass for a class"),
        ("learn new digits --config.metod=arcl", "Did you mean method"),
        ("learn new digits --config.model.weights=./nowhere", "./nowhere is not a folder"),
        ("lern new digits", "Did you mean learn"),
    ],
)
def test_mistakes_exit_with_2_and_leave_nothing(
    model_dir, tmp_path, monkeypatch, capsys, words, message
):
    monkeypatch.chdir(tmp_path)
    write_digits(tmp_path / "digits", {"0": 1})
    (tmp_path / "empty").mkdir()
    before = sorted(tmp_path.rglob("*"))
    assert main(words.replace("MODEL", str(model_dir)).split()) == 2
    assert message in capsys.readouterr().err and sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "command",
    [
        "",
        "learn",
        "predict",
        "evaluate",
        "embed",
        "similar",
        "audit",
        "discover",
        "classes",
        "explain",
        "export",
        "sweep",
        "report",
    ],
)
def test_help_is_short_and_needs_no_heavy_import(command):
    arguments = [sys.executable, "-X", "importtime", ROOT / "main.py", *command.split(), "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert len(done.stdout.splitlines()) < 40 and "numpy" not in done.stderr
    assert ("--workdir" in done.stdout) == (not command)
