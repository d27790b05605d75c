"""`--fast` answers in 8 bits only where they are seen to agree with float32."""

import csv
import io
import shutil

import numpy as np
import pytest

import clvit
from clvit.classifier.checked_int8 import CHECK_EVERY, FIRST_IMAGES
from clvit.commands import main
from clvit.inference.runtime import Runtime
from tests.small_models import small_model, write_digits


@pytest.fixture(scope="module")
def paths(held_out):
    return sorted(held_out.rglob("*.png"))


@pytest.fixture
def distort(monkeypatch):
    """Passes each embedding in 8 bits through a function, as a worse quantiser would."""

    def install(change):
        class Distorted(Runtime):
            def embed(self, pixels, cores):
                return change(super().embed(pixels, cores))

        monkeypatch.setattr("clvit.classifier.checked_int8.Runtime", Distorted)

    return install


def novelty(model, paths, fast):
    return np.array([one.novelty for one in model.predict(paths, unknown=True, fast=fast)])


def test_the_first_images_get_float32_even_one_at_a_time(model_dir, paths, caplog):
    model = clvit.load(model_dir)
    exact = novelty(model, paths[:20], fast=False)
    gaps = abs(np.concatenate([novelty(model, one, fast=True) for one in paths[:20]]) - exact)
    assert (gaps[:FIRST_IMAGES] < 1e-6).all() and (gaps[FIRST_IMAGES:] > 0).all()
    assert "8 bits" not in caplog.text


@pytest.mark.parametrize("change", [np.flip, lambda row: row * np.nan])
def test_8_bits_that_disagree_give_no_answer(change, model_dir, held_out, distort, capsys):
    assert main(["predict", str(model_dir), str(held_out), "--unknown"]) == 0
    expected = capsys.readouterr().out
    distort(change)
    assert main(["predict", str(model_dir), str(held_out), "--unknown", "--fast"]) == 0
    printed = capsys.readouterr()
    assert printed.out == expected and printed.err.count("goes on in float32") == 1


def test_later_images_are_checked_too(model_dir, paths, distort, caplog):
    model, is_broken = clvit.load(model_dir), []
    distort(lambda row: np.flip(row) if is_broken else row)
    model.predict(paths[:1] * (FIRST_IMAGES + CHECK_EVERY - 1), fast=True)
    assert "float32" not in caplog.text
    is_broken.append(True)
    np.testing.assert_allclose(novelty(model, paths, True), novelty(model, paths, False), atol=1e-6)
    assert "goes on in float32" in caplog.text


def test_close_calls_are_settled_in_float32(tmp_path, distort, caplog):
    model = small_model()
    write_digits(tmp_path / "train", {"0": 20, "1": 20})
    model.learn(write_digits(tmp_path / "train", {"0b": 20, "1b": 20}, start=20))
    paths = sorted(write_digits(tmp_path / "test", {"0": 100}, start=60).rglob("*.png"))
    expected = [one.label for one in model.predict(paths)]
    distort(lambda row: row + 0.02 * np.sin(1e4 * row))
    assert [one.label for one in model.predict(paths, fast=True)] == expected
    assert "goes on in float32" not in caplog.text
    with pytest.MonkeyPatch.context() as patch:  # Without that, this noise does change labels.
        patch.setattr("clvit.classifier.checked_int8._SAFETY", 0)
        model.save(tmp_path / "model")
        rounded = clvit.load(tmp_path / "model").predict(paths, fast=True)
    assert [one.label for one in rounded] != expected


def test_an_int8_export_that_fails_its_check_is_not_written(
    model_dir, held_out, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(
        "clvit.inference.graphs.quantising._rotated_columns", lambda kernel, _: kernel
    )
    monkeypatch.setattr(
        "clvit.inference.graphs.quantising._rotation", lambda size: 50 * np.eye(size, dtype="f")
    )
    command = ["export", str(model_dir), f"--out={tmp_path / 'out'}", "--format=onnx", "--int8"]
    for extra in ([], [f"--check-on={held_out}"]):
        assert main([*command, *extra]) == 2
        assert "Export it without --int8" in capsys.readouterr().err
        assert not (tmp_path / "out").exists()


def test_a_carriage_return_in_a_name_stays_in_its_cell(model_dir, paths, tmp_path, capsys):
    path = shutil.copy(paths[0], tmp_path / "a\r=1+1.png")
    assert main(["predict", str(model_dir), str(tmp_path)]) == 0
    rows = [*csv.reader(io.StringIO(capsys.readouterr().out, newline=""))]
    assert [row[:2] for row in rows] == [["path", "label"], [str(path), "0"]]
