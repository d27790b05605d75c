"""`audit`, `discover`, `explain` and `predict --sort-into`, as a user runs them."""

import csv
import io
import os
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

import clvit
from clvit.commands import main
from clvit.data.sources import reader
from clvit.data.sources.hints import Hints
from clvit.review import suspects
from tests.helpers import ROOT
from tests.small_models import small_model, write_digits
from tests.storage.moments import content


def run(*words):
    return main([*map(str, words)])


def rows_of(capsys, *words):
    capsys.readouterr()
    assert run(*words) == 0
    return [*csv.DictReader(io.StringIO(capsys.readouterr().out))]


def of_kind(rows, problem):
    return [(row["path"], row["suggestion"]) for row in rows if row["problem"] == problem]


@pytest.fixture(scope="module")
def flawed(tmp_path_factory):
    """Images with two wrong labels, three copies and a stranger, and a model that learned them."""
    root = tmp_path_factory.mktemp("flawed")
    train = write_digits(root / "data/train", dict.fromkeys("0146", 25))
    test = write_digits(root / "data/test", dict.fromkeys("0146", 4), start=60)
    (train / "0/3.png").rename(train / "4/was 0.png")
    (test / "6/60.png").rename(test / "1/was 6.png")
    for name in ("4/5", "6/5", "0/5"):  # A copy is known by its detail, which 8 pixels lack.
        Image.open(train / f"{name}.png").resize((32, 32)).save(train / f"{name}.png")
    ImageOps.mirror(Image.open(train / "4/5.png")).save(test / "4/leak.png")
    shutil.copy(train / "6/5.png", train / "6/5 copy.png")
    ImageOps.mirror(Image.open(train / "0/5.png")).save(train / "1/other label.png")
    noise = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    Image.fromarray(noise).save(train / "6/noise.png")
    (model := small_model()).learn(root / "data")
    model.save(root / "model")
    return root


def test_audit_finds_what_was_planted(flawed, capsys, monkeypatch):
    monkeypatch.chdir(flawed)
    rows = rows_of(capsys, "audit", "model", "data")
    assert [*rows[0]] == ["path", "label", "problem", "suggestion", "score"]
    assert {one for one in of_kind(rows, "label") if "noise" not in one[0]} == {
        ("data/train/4/was 0.png", "0"),
        ("data/test/1/was 6.png", "6"),
        ("data/train/1/other label.png", "0"),
    }
    assert of_kind(rows, "duplicate") == [
        ("data/train/1/other label.png", "data/train/0/5.png"),
        ("data/test/4/leak.png", "data/train/4/5.png"),
        ("data/train/6/5 copy.png", "data/train/6/5.png"),
    ]
    assert of_kind(rows, "outlier")[0][0] == "data/train/6/noise.png"
    for problem in ("label", "outlier"):
        scores = [float(row["score"]) for row in rows if row["problem"] == problem]
        assert scores == sorted(scores, reverse=True)
    found = clvit.load("model").audit("data")
    assert [(one.path, one.problem) for one in found] == [(r["path"], r["problem"]) for r in rows]


def test_without_a_source_all_that_was_learned_is_audited(flawed, tmp_path, capsys):
    rows = rows_of(capsys, "audit", flawed / "model")
    named = clvit.load(flawed / "model").audit(flawed / "data/train")
    for problem in ("label", "outlier"):
        assert of_kind(rows, problem) == [
            (one.path, one.suggestion) for one in named if one.problem == problem
        ]
    assert (f"{flawed}/data/train/4/was 0.png", "0") in of_kind(rows, "label")
    assert run("audit", flawed / "model", "--layout=classes") == 2
    assert "name a SOURCE" in capsys.readouterr().err

    # It needs no files, and goes by the model's own names and labels.
    model, more = clvit.load(flawed / "model"), write_digits(tmp_path, {"0": 2, "6": 1}, start=90)
    wrong = (more / "6/90.png").rename(more / "0/a six.png")
    (more / "6").rmdir()
    model.learn(more)
    model.rename("6", "six")
    shutil.rmtree(more)
    found = {(one.path, one.suggestion) for one in model.audit() if one.problem == "label"}
    assert {(str(wrong), "six"), (f"{flawed}/data/train/4/was 0.png", "0")} <= found


def test_a_model_without_paths_asks_for_a_source(tmp_path):
    (model := small_model("heads.keep_features=false")).learn(write_digits(tmp_path, {"0": 3}))
    with pytest.raises(clvit.UserError, match="Name the folder or the table"):
        model.audit()


def test_a_few_new_images_are_judged_by_the_learned_ones(flawed, tmp_path):
    folder = write_digits(tmp_path / "new", {"0": 2, "6": 1}, start=90)
    (folder / "6/90.png").rename(folder / "0/a six.png")
    shutil.copy(flawed / "data/train/1/7.png", (folder / "6").rename(folder / "1") / "same.png")
    found = clvit.load(flawed / "model").audit(folder)
    assert [(one.path, one.suggestion) for one in found if one.problem != "outlier"] == [
        (str(folder / "0/a six.png"), "6"),
        (str(folder / "1/same.png"), str(flawed / "data/train/1/7.png")),
    ]


def test_a_blank_image_is_an_outlier_however_near_it_lies(flawed, tmp_path, monkeypatch):
    monkeypatch.setattr(suspects.Verdicts, "is_outlier", False)
    folder = write_digits(tmp_path, {"1": 3}, start=90)
    Image.new("RGB", (8, 8), (20, 210, 20)).save(folder / "1/blank.png")
    found = clvit.load(flawed / "model").audit(folder)
    assert [one.path for one in found if one.problem == "outlier"] == [str(folder / "1/blank.png")]


def test_a_copy_of_the_learned_folder_is_that_folder(flawed, tmp_path):
    model, moved = clvit.load(flawed / "model"), shutil.copytree(flawed / "data", tmp_path / "data")
    problems = [[one.problem for one in model.audit(data)] for data in (flawed / "data", moved)]
    assert problems[0] == problems[1]


def test_the_last_copy_is_no_duplicate(flawed, tmp_path):
    folder = shutil.copytree(flawed / "data/train", tmp_path / "train")
    ImageOps.mirror(Image.open(folder / "4/5.png")).save(folder / "4/mirrored.png")
    (model := small_model()).learn(folder)
    for name in ("4/5", "6/5 copy", "1/other label"):
        (folder / f"{name}.png").unlink()
    with (folder / "0/5.png").open("ab") as file:  # As a new tag changes a file.
        file.write(b"tag")
    assert [one for one in model.audit(folder) if one.problem == "duplicate"] == []


def test_images_in_memory_and_too_few_images(model_dir, tmp_path, caplog):
    model, folder = small_model(), write_digits(tmp_path, {"0": 1, "1": 1})
    model.learn(folder)
    assert model.audit(folder) == [] and "only copies were looked for" in caplog.text
    pixels = [np.asarray(Image.open(folder / name / "0.png")) + 1 for name in "01"]
    found = clvit.load(model_dir).audit(pixels, ["4", "1"], report=tmp_path / "page")
    assert [(one.label, one.suggestion) for one in found if one.problem == "label"] == [("4", "0")]


def test_discovered_folders_can_be_named_and_learned(model_dir, tmp_path, capsys):
    inbox = write_digits(tmp_path / "inbox", {"0": 10, "4": 10, "3": 14, "7": 9}, start=70)
    before, out = content(inbox), tmp_path / "found"
    assert run("discover", model_dir, inbox, f"--out={out}") == 0
    assert content(inbox) == before and "group-02" in capsys.readouterr().out
    assert sorted(path.name for path in out.iterdir()) == ["group-01", "group-02", "index.html"]
    for group, digit in {"group-01": "3", "group-02": "7"}.items():
        assert {*content(out / group).values()} == {*content(inbox / digit).values()}
        (out / group).rename(out / digit)
    assert run("discover", model_dir, inbox, f"--out={out}") == 2
    assert "must not mix" in capsys.readouterr().err
    model = clvit.load(model_dir)
    assert len(model.discover(inbox / "3", groups=2)) == 2
    for _ in range(2):  # The page of a search that found nothing is not in the way of the next.
        assert model.discover([inbox / "0", inbox / "4"], tmp_path / "none") == []
    assert [path.name for path in (tmp_path / "none").iterdir()] == ["index.html"]
    assert model.learn(out).new_classes == {"3": 14, "7": 9}


def test_sorting_replaces_nothing_and_repeats_nothing(model_dir, tmp_path, capsys):
    inbox, out = write_digits(tmp_path / "inbox", {"0": 2, "0 more": 1, "3": 1}), tmp_path / "out"
    write_digits(tmp_path, {"0": 1}, start=9).joinpath("0/9.png").replace(inbox / "0 more/0.png")
    os.utime(inbox / "0/1.png", (1e9, 1e9))
    (out / "0").mkdir(parents=True)
    (out / "0/0.png").write_text("mine")
    (out / "0/1.png").symlink_to("gone")
    for _ in range(2):
        rows = rows_of(
            capsys, "predict", model_dir, inbox, "--unknown-rate=0.01", f"--sort-into={out}"
        )
        assert [row["label"] for row in rows] == ["0", "0", "0", ""]
        names = sorted(str(path.relative_to(out)) for path in out.glob("*/*"))
        assert names == [*(f"0/{n}.png" for n in ("0-2", "0-3", "0", "1-2", "1")), "_unknown/0.png"]
    assert (out / "0/0.png").read_text() == "mine" and not (out / "0/gone").exists()
    assert (out / "0/0-3.png").read_bytes() == (inbox / "0 more/0.png").read_bytes()
    assert (out / "0/1-2.png").stat().st_mtime == 1e9


def test_links_stay_inside_whatever_a_class_is_called(model_dir, held_out, tmp_path):
    model = clvit.load(model_dir)
    for old, new in {"0": "../up", "1": "..", "4": "_Unknown", "6": "é" * 300}.items():
        model.rename(old, new)
    paths = [held_out / name / "100.png" for name in "0146"]
    model.predict(paths, sort_into=tmp_path / "out", link=True)
    links = {path.parent.name: path.readlink() for path in tmp_path.rglob("*.png")}
    assert links == dict(zip(["%2E.%2Fup", "%2E%2E", "_Unknown-2", "é" * 100], paths, strict=True))
    with pytest.raises(clvit.UserError, match="Only files"):
        model.predict(Image.open(paths[0]), sort_into=tmp_path)


def test_an_archive_is_sorted_into_its_own_folder(model_dir, tmp_path, capsys):
    inbox = write_digits(tmp_path / "inbox", {"1": 2})
    archive = shutil.make_archive(tmp_path / "a", "zip", inbox)
    assert run("predict", model_dir, archive, f"--sort-into={tmp_path}/out", "--link") == 2
    assert "Leave out --link" in capsys.readouterr().err
    assert len(rows_of(capsys, "predict", model_dir, archive, inbox, f"--sort-into={inbox}/z")) == 4
    assert content(inbox / "z/1") == content(inbox / "1")


@pytest.mark.parametrize("command", ["audit", "evaluate"])
def test_a_page_replaces_only_another_such_page(command, model_dir, held_out, tmp_path, capsys):
    assert [run(command, model_dir, held_out, f"--report={tmp_path}") for _ in range(2)] == [0, 0]
    assert [path.name for path in tmp_path.iterdir()] == ["index.html"]
    (tmp_path / "index.html").write_text("mine")
    capsys.readouterr()
    assert run(command, model_dir, held_out, f"--report={tmp_path}") == 2
    assert capsys.readouterr().err.startswith(f"error: {tmp_path} holds another index.html")
    assert (tmp_path / "index.html").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dytox", "arcl", "learned", "export"])
def test_older_models_and_exports_can_be_reviewed(kind, model_dir, held_out, tmp_path, capsys):
    if kind == "export":
        clvit.load(model_dir).export(tmp_path / "finished")
    else:
        shutil.unpack_archive(ROOT / f"tests/formats/1/{kind}.tar.xz", tmp_path)
    folder = shutil.copytree(held_out, tmp_path / "images")
    image = (folder / "0/100.png").rename(folder / "1/wrong.png")
    rows = rows_of(capsys, "audit", tmp_path / "finished", folder)
    assert of_kind(rows, "label")[0] == (str(image), "0")
    model = clvit.load(tmp_path / "finished")
    (why,), (answer,) = model.explain(image), model.predict(image)
    assert why.label == answer.label and why.nearest == [] and 0 < np.ptp(why.evidence) < np.inf


def test_a_saved_table_is_read_exactly_and_follows_moved_images(tmp_path):
    folder = write_digits(tmp_path / "images", {"0": 4})
    labels = {"'=a": "=a", "''@b": "'@b", "nan": "nan", "[1, 2]": "[1, 2]"}
    lines = [f'{folder}/0/{k}.png,"{cell}",train' for k, cell in enumerate(labels)]
    (table := tmp_path / "test.csv").write_text("\n".join(["path,clvit_label,split", *lines]))
    assert [*reader.source_at(table, Hints()).train.classes] == [*labels.values()]
    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(clvit.UserError, match="--images"):
        reader.source_at(table, Hints())
    found = reader.source_at(table, Hints(images=str(moved))).train.classes
    assert [image.name for image in found["nan"]] == [f"{moved}/0/2.png"]
