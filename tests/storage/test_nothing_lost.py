"""clvit deletes only what it wrote, and says what is wrong when it cannot read or write."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import subprocess
import sys

import pytest

import clvit
from clvit.commands import main
from clvit.storage import attempts, files, store, workdir
from tests.helpers import ROOT
from tests.small_models import FLAGS, write_digits
from tests.storage.moments import content


@pytest.fixture
def model(model_dir, tmp_path):
    return shutil.copytree(model_dir, tmp_path / "model")


@pytest.fixture
def format_1(tmp_path):
    shutil.unpack_archive(ROOT / "tests/formats/1/learned.tar.xz", tmp_path / "old")
    return tmp_path / "old/finished"


def run(*words):
    return main([*map(str, words)])


def test_photographs_in_the_scratch_folder_stay(model):
    photos = content(write_digits(model / "learning", {"7": 3, "0123456789abcdef": 2}, start=40))
    assert run("learn", model, model / "learning") == 0
    assert content(model / "learning") == photos


def test_only_attempts_are_discarded(tmp_path):
    (theirs := tmp_path / ("c" * 16)).mkdir()
    (theirs / "record.json").write_text("{}")
    with pytest.raises(KeyboardInterrupt), attempts.tidying(tmp_path):
        for identity in ("a" * 16, "b" * 16):
            store.Store(attempts.begin(tmp_path, identity)).commit({}, {"params": {"w": 1.0}})
        raise KeyboardInterrupt
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["b", "c"]
    with attempts.tidying(tmp_path):
        pass
    assert content(tmp_path) == {"c" * 16: None, f"{'c' * 16}/record.json": b"{}"}


def test_files_among_the_checkpoints_stay(model):
    shutil.copytree(model / "checkpoints/heads-1", model / "checkpoints/best-1")
    (model / "checkpoints/heads-1/d/notes.txt").write_text("mine")
    copied = content(model / "checkpoints/best-1")
    assert run("classes", model, "rename", "0", "zero") == 0
    assert content(model / "checkpoints/best-1") == copied
    assert content(model / "checkpoints/heads-1") == {"d": None, "d/notes.txt": b"mine"}


def test_a_failure_leaves_no_mark(tmp_path):
    photos = write_digits(tmp_path / "photos", {"0": 2, "1": 2})
    (tmp_path / "mine").mkdir()
    for folder in ("mine", "new"):
        assert run("learn", tmp_path / folder, photos, *FLAGS, "--config.head=none") == 2
    assert content(tmp_path / "mine") == {} and not (tmp_path / "new").exists()


def test_a_mark_without_a_save_vouches_for_nothing(tmp_path):
    with workdir.claim(tmp_path):  # As a kill before the first save leaves it.
        (tmp_path / "results.json").write_text("{}")
    with pytest.raises(clvit.UserError, match="another program's results"), workdir.claim(tmp_path):
        pass


def test_an_export_replaces_only_its_own_files(format_1, capsys):
    assert run("export", format_1, f"--out={format_1.with_name('export')}") == 2  # No manifest.
    out = format_1.with_name("new")
    assert run("export", format_1, f"--out={out}") == run("export", format_1, f"--out={out}") == 0
    (out / "config.json").write_text("edited")
    before = content(out)
    assert run("export", format_1, f"--out={out}") == 2
    assert "config.json" in capsys.readouterr().err and content(out) == before


def test_format_1_keeps_its_undo_version(format_1):
    for expected in (["0", "1"], ["0", "1", "4", "7"]):
        assert run("classes", format_1, "undo") == 0 and clvit.load(format_1).classes == expected


def without_one(value):
    """Yields each copy of a JSON value that lacks one key, at any depth."""
    for key in value if isinstance(value, dict) else ():
        yield {name: own for name, own in value.items() if name != key}
        yield from (value | {key: less} for less in without_one(value[key]))


@pytest.mark.parametrize("age", ["model", "format_1"])
def test_a_record_that_lacks_any_key_or_a_name_is_damaged(request, age):
    path = request.getfixturevalue(age) / "record.json"
    record = files.read_json(path)
    arrays, about = record["arrays"], record["model"]
    lacking = [*without_one(about), about | {"names": about["names"][1:]}]
    records = [record | {"model": less} for less in lacking]
    for name in ("params", "heads", "learned"):
        records += [
            record | {"arrays": arrays | {name: less}} for less in without_one(arrays[name])
        ]
    records += [{k: record[k] for k in record if k != key} for key in ("format", "model", "arrays")]
    for damaged in records:
        path.write_text(json.dumps(damaged))
        with pytest.raises(store.Damaged):
            store.Store(path.parent).record()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_storage_without_locks_is_named_and_blocks_no_restart(
    tmp_path, monkeypatch, caplog, number
):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    with workdir.claim(tmp_path / "run"), workdir.claim(tmp_path / "run"):
        assert "without file locks" in caplog.text
    assert files.build_once(tmp_path / "index", lambda path: path.write_text("1")).exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_stdout_gives_one_message(model, held_out, capsys):
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):  # noqa: PTH123
        assert run("predict", model, held_out / "0/100.png") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "No space left" in line


@pytest.mark.slow
def test_a_limit_on_file_sizes_gives_one_message(model, tmp_path):
    photos, before = write_digits(tmp_path / "photos", {"7": 3}), content(model)
    command = ["sh", "-c", 'ulimit -f 1; exec "$@"', "-", sys.executable, ROOT / "main.py"]
    done = subprocess.run([*command, "learn", model, photos], capture_output=True, text=True)
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    assert done.stderr.count("error:") == 1 and content(model) == before


def test_opening_a_model_needs_no_jax(model_dir):
    code = (
        "import pathlib, sys; from clvit.classifier import saved;"
        f"assert saved.load(pathlib.Path({str(model_dir)!r})).params;"
        "assert not {'jax', 'orbax', 'flax'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
