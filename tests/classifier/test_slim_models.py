"""What is done without JAX, without reading images again, and without holding the backbone."""

import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy

import clvit
from clvit.classifier import saved
from clvit.commands import main
from tests.helpers import ROOT, arrays_of, same
from tests.small_models import FLAGS, probabilities, write_digits

PUBLIC = [*FLAGS, "--config.model.weights=someone/tiny"]


def run(*words):
    return main([*map(str, words)])


def stored_params(folder):
    """Returns the paths that any checkpoint on the disk holds."""
    notes = "".join(path.read_text() for path in folder.glob("checkpoints/*/_METADATA"))
    return {path for path in ("encoder/positions", "encoder/block0/qkv_kernel") if path in notes}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A cache of the Hub with one checkpoint, whose weights file it returns, and no network."""
    repository = tmp_path / "hub/models--someone--tiny"
    snapshot = shutil.copytree(
        ROOT / "tests/golden/vit/dinov2", repository / "snapshots" / ("0" * 40)
    )
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)

    def offline(*arguments, **options):
        raise OSError("no route")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    return snapshot / "model.safetensors"


def test_listing_renaming_and_undoing_import_no_jax(model_dir, tmp_path):
    before = arrays_of(saved.load(model := shutil.copytree(model_dir, tmp_path / "model")))
    code = (
        "import sys; from clvit.commands import main\n"
        "def run(*words): assert main(['classes', sys.argv[1], *words]) == 0\n"
        "run(); assert not {'tensorstore', 'PIL', 'scipy'} & sys.modules.keys()\n"
        "run('rename', '0', 'zero'); run(); run('undo')\n"
        "assert not {'jax', 'orbax', 'flax'} & sys.modules.keys()"
    )
    out = subprocess.check_output([sys.executable, "-c", code, model], cwd=ROOT, text=True)
    rows = [line.split() for line in out.splitlines()]
    assert ["4", "30", "2"] in rows and ["zero", "30", "1", "0"] in rows
    assert same(arrays_of(saved.load(model)), before)


def test_only_the_added_images_are_opened(tmp_path, monkeypatch):
    photos = write_digits(tmp_path / "photos", {"0": 12, "1": 12})
    assert run("learn", tmp_path / "model", photos, *FLAGS) == 0
    before = {*photos.rglob("*.png")}
    write_digits(photos, {"1": 5}, start=50)
    opened, open_file = set(), Path.open

    def spy(path, *arguments, **options):
        opened.add(path)
        return open_file(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", spy)
    assert run("learn", tmp_path / "model", photos) == 0
    assert {path for path in opened if path.suffix == ".png"} == {*photos.rglob("*.png")} - before


def test_a_slim_model_answers_alike_and_stays_slim(hub, held_out, tmp_path):
    photos, slim = write_digits(tmp_path / "photos", {"0": 6, "1": 6}), tmp_path / "slim"
    assert run("learn", slim, photos, *PUBLIC, "--slim") == 0
    assert run("classes", slim, "rename", "0", "zero") == 0
    assert run("learn", slim, write_digits(photos, {"4": 6})) == 0
    assert stored_params(slim) == {"encoder/positions"}
    expected = probabilities(clvit.load(slim), held_out)
    clvit.load(slim).save(tmp_path / "whole")
    hub.unlink()
    np.testing.assert_array_equal(probabilities(clvit.load(tmp_path / "whole"), held_out), expected)
    with pytest.raises(clvit.UserError, match="no route\nA slim model does not hold its backbone"):
        clvit.load(slim)
    assert run("classes", slim) == 0


def test_a_whole_model_turns_slim_and_back(hub, tmp_path):
    photos, model = write_digits(tmp_path / "photos", {"0": 6, "1": 6}), tmp_path / "model"
    assert run("learn", model, photos, *PUBLIC) == 0
    state = arrays_of(saved.load(model))
    assert run("learn", model, photos, "--slim") == run("classes", model, "rename", "0", "o") == 0
    assert stored_params(model) == {"encoder/positions"}
    assert run("learn", model, photos, "--no-slim") == 0
    hub.unlink()
    assert same(arrays_of(saved.load(model)), state)


def test_a_slim_model_keeps_what_trained_and_refuses_other_weights(hub, tmp_path):
    photos, slim = write_digits(tmp_path / "photos", {"0": 6, "1": 6}), tmp_path / "slim"
    assert run("learn", slim, photos, *PUBLIC, "--slim") == 0
    model = saved.load(slim)
    model.params["encoder"]["block0"]["qkv_kernel"] += 1
    saved.save(model, slim)
    assert same(arrays_of(saved.load(slim)), arrays_of(model)) and len(stored_params(slim)) == 2
    tensors = safetensors.numpy.load_file(hub)
    safetensors.numpy.save_file({name: 2 * leaf for name, leaf in tensors.items()}, hub)
    with pytest.raises(clvit.UserError, match="is not the one that the model was made with"):
        clvit.load(slim)


def test_weights_in_a_folder_cannot_be_borrowed(tmp_path, capsys):
    photos = write_digits(tmp_path / "photos", {"0": 2, "1": 2})
    assert run("learn", tmp_path / "model", photos, *FLAGS, "--slim") == 2
    err = capsys.readouterr().err
    assert "is a folder" in err and "Learning" not in err and not (tmp_path / "model").exists()
