"""What a notebook's user does and sees."""

import pickle
import shutil
from xml.etree import ElementTree

import pytest

import clvit
from clvit.api.results import Results
from tests.small_models import write_digits

ODD = '<img src=x onerror="a()">&'


@pytest.fixture
def photos(tmp_path):
    folder = write_digits(tmp_path / "photos", {"0": 2, "1": 2}, start=100)
    (folder / "0/broken.png").write_bytes(b"broken")
    (folder / "notes.txt").write_text("no image")
    return folder


def cells(result):
    """Parses its HTML, which fails if a name was not escaped."""
    page = ElementTree.fromstring(result._repr_html_())
    return [[cell.text for cell in row] for row in page.iter("tr")]


def test_predict_takes_folders_and_archives(model_dir, photos, tmp_path):
    model, files = clvit.load(model_dir), sorted(photos.rglob("*.png"))
    answers = model.predict(photos, sort_into=tmp_path / "sorted")
    assert [one.path for one in answers] == [*map(str, files)] and answers == model.predict(files)
    assert [one.label for one in answers] == ["0", "0", "", "1", "1"]
    assert len([*(tmp_path / "sorted").rglob("*.png")]) == 4
    packed = model.predict(shutil.make_archive(tmp_path / "packed", "zip", photos))
    assert packed == answers and model.predict(packed[-1].path) == answers[-1:]


@pytest.mark.parametrize("fast", [False, True])
def test_what_cannot_be_read_keeps_its_place(model_dir, held_out, photos, caplog, fast):
    model, good = clvit.load(model_dir), sorted(held_out.rglob("10[012].png"))
    (photos / "cut.zip").write_bytes(b"PK")
    bad = [photos / "0/broken.png", photos / "gone.png", b"junk", photos / "cut.zip"]
    answers = model.predict([bad[0], *good[:10], *bad[1:3], *good[10:], bad[3]], fast=fast)
    assert [k for k, one in enumerate(answers) if one.error] == [0, 11, 12, 15]
    assert [one.label for one in answers if not one.error] == [p.parent.name for p in good]
    assert (answers[12].path, answers[12].label, answers[12].probability) == (None, "", 0)
    assert "Skipped images[12]" in caplog.text and "4 image(s) could not" in repr(answers)


def test_it_raises_if_nothing_can_be_read(model_dir, photos):
    model, broken = clvit.load(model_dir), photos / "0/broken.png"
    (photos / "empty").mkdir()
    for given, cause in (
        (broken, "Cannot decode"),
        (photos / "typo", "does not exist"),
        ([broken, broken], "no image that can be read"),
        (photos / "empty", "no image that can be read"),
    ):
        with pytest.raises(clvit.UserError, match=cause):
            model.predict(given)
    assert model.predict([]) == []


def test_tables_are_short_and_escaped(model_dir, held_out):
    (model := clvit.load(model_dir)).rename("0", ODD)
    answers, path = model.predict(held_out), held_out / "0/100.png"
    first = ["0", str(path), ODD, f"{answers[0].probability:.3f}"]
    assert cells(answers)[:2] == [[None, "path", "label", "probability"], first]
    assert len(cells(answers)) == 21 and "first 20 of 80" in repr(answers)
    assert len(cells(answers[:2])) == 3 and pickle.loads(pickle.dumps(answers)) == answers
    assert cells(model.similar(path))[1][3] == cells(model.evaluate(held_out))[1][0] == ODD


def test_every_result_reads_well(model_dir, photos):
    model = clvit.load(model_dir)
    assert repr(model) == "<clvit.Model of 4 class(es), from 120 images: '0', '1', '4', '6'>"
    assert "no classes yet" in repr(clvit.Model())
    assert repr(model.learn(photos)).startswith("New images of known classes: 0 (2), 1 (2).")
    assert repr(model.forget(photos / "1")).startswith("Forgot 2 image(s)")
    answer = clvit.Prediction("cat", 2 / 3, {"cat": 2 / 3}, path="\udcff.png")
    assert repr(answer) == r"Prediction(path='\udcff.png', label='cat', probability=0.6667)"
    assert r"\udcff.png" in repr(Results([answer]))
    for plain in ([], [answer, 1]):
        assert repr(Results(plain)) == repr(plain) and Results(plain)._repr_html_() is None
