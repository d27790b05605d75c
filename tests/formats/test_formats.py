import shutil
from pathlib import Path

import numpy as np
import pytest

import clvit
from clvit.classifier import groups, saved
from clvit.commands import main
from clvit.runs import experiment
from clvit.runs.reports import runs, tables
from clvit.storage import files, migrations, store
from tests.formats import make
from tests.formats.make import answers, config_of
from tests.helpers import ROOT, arrays_of, tiny_config
from tests.small_models import SMALL, write_digits

ARCHIVES = sorted(Path(__file__).parent.glob("*/*.tar.xz"))
RUNS = [archive for archive in ARCHIVES if archive.name.partition(".")[0] in make.RUNS]


def name_of(archive):
    return f"{archive.parent.name}-{archive.name.removesuffix('.tar.xz')}"


def assert_answers(model, folder, tolerance=1e-4):
    for ours, theirs in zip(answers(model), files.read_json(folder / "answers.json"), strict=True):
        assert ours == pytest.approx(theirs, abs=tolerance)


def test_the_current_format_has_every_method():
    assert {f"{store.FORMAT}-{name}" for name in (*make.RUNS, "learned", "kernel")} <= {
        *map(name_of, ARCHIVES)
    }


@pytest.mark.parametrize("archive", ARCHIVES, ids=name_of)
def test_a_finished_model_gives_the_answers_that_it_gave(archive, tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "_NEAR", 0)  # This tiny backbone embeds many digits nearly alike.
    shutil.unpack_archive(archive, tmp_path)
    assert_answers(tmp_path / "finished", tmp_path)
    if archive in RUNS:
        assert tables.tables(*runs.group(runs.find([tmp_path / "finished"])), None)
    elif archive.name == "kernel.tar.xz":
        assert len(clvit.load(tmp_path / "finished").history) == 1
    else:
        assert_answers(tmp_path / "export", tmp_path)
        lesson = clvit.load(tmp_path / "finished").learn(write_digits(tmp_path / "more", {"6": 3}))
        assert lesson.scored == 5  # Its two held-out images that were not carried, and these.


def test_format_2_forgets_an_image_by_its_path(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "2/learned.tar.xz", tmp_path)
    assert clvit.load(tmp_path / "finished").forget("/digits/4/2.png").images == {"4": 1}


def test_format_2_loses_its_absolute_paths_at_the_next_change(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "2/learned.tar.xz", tmp_path)
    folder = tmp_path / "finished"
    before = arrays_of(saved.load(folder))
    assert main(["classes", str(folder), "rename", "4", "four"]) == 0
    kept = store.Store(folder)
    stored = kept.arrays(record := kept.record())["learned"]
    assert record["format"] == 3 and stored["paths"][0].tobytes() == b"0/0.png"
    np.testing.assert_equal(arrays_of(saved.load(folder)), before)


@pytest.mark.slow
@pytest.mark.parametrize("archive", RUNS, ids=name_of)
def test_a_stopped_run_goes_on_to_the_same_model(archive, tmp_path, monkeypatch):
    shutil.unpack_archive(archive, tmp_path)
    monkeypatch.chdir(ROOT)
    assert (
        experiment.run(config_of(archive.name.partition(".")[0]), tmp_path / "stopped")["resumes"]
        == 1
    )
    assert_answers(tmp_path / "stopped", tmp_path, tolerance=0.02)


def test_format_2_may_hold_squares_and_paths_at_the_top_of_a_bucket():
    square, path = np.tril(np.arange(9.0).reshape(3, 3)), np.frombuffer(b"gs://b/a.png", np.uint8)
    stored = {
        "statistics": {"refined": {"covariances": {"0": square, "1": np.arange(6.0)}}},
        "learned": {"paths": path[None], "digests": np.zeros((1, 16), np.uint8)},
    }
    found = migrations.entries(stored, {"format": 2})
    expected = {"0": [0, 3, 4, 6, 7, 8], "1": range(6)}
    np.testing.assert_equal(found["statistics"]["refined"]["covariances"], expected)
    assert [found["learned"][key].tobytes() for key in ("routes", "paths")] == [b"gs://b", b"a.png"]


def test_a_model_keeps_config_keys_of_its_users_own(tmp_path):
    config = tiny_config(*SMALL, spec="frozen")
    with config.unlocked():
        config.gamma, config.mine = 2.0, {"layers": (1, 2)}
    (model := clvit.Model(config)).learn(write_digits(tmp_path / "first", {"0": 3, "1": 3}))
    model.save(tmp_path / "model")
    (model := clvit.load(tmp_path / "model")).learn(write_digits(tmp_path / "more", {"4": 3}))
    model.save(tmp_path / "model")
    stored = saved.load(tmp_path / "model").config
    assert (stored.gamma, stored.mine.layers) == (2.0, (1, 2))
