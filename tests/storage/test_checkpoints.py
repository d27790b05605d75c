"""The store, and what a run does when a save fails or is damaged."""

import resource
import shutil
import signal
import threading

import numpy as np
import pytest

from clvit.errors import UserError
from clvit.storage import files, store
from clvit.training.checkpoints import Checkpoints, Record


def folders(workdir):
    return sorted(path.name for path in (workdir / "checkpoints").iterdir())


def save(checkpoints, task, **state):
    checkpoints.save(Record(task=task), state)
    checkpoints.wait()


def params(value):
    return {"frozen": np.arange(3.0), "trained": np.full(2, value)}


def test_only_what_changed_is_written_and_two_saves_are_kept(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for task in (1, 2, 3, 4):
        save(checkpoints, task, params=params(task), snapshot=params(max(task - 1, 1)))
    assert folders(tmp_path) == ["params-1", "params-2", "params-3", "params-4"]
    save(checkpoints, 5, params=params(4))
    assert folders(tmp_path) == ["params-1", "params-3", "params-4"]
    places = files.read_json(tmp_path / "record.json")["arrays"]["params"]
    assert {key: folder for key, (folder, _) in places.items()} == {
        "frozen": "params-1",
        "trained": "params-4",
    }
    record, restored = Checkpoints(tmp_path).restore()
    assert record == Record(task=5)
    np.testing.assert_equal(restored, {"params": params(4)})


def test_a_save_runs_in_the_background_on_the_record_as_it_stood(tmp_path, monkeypatch):
    go, commit = threading.Event(), store.Store.commit
    monkeypatch.setattr(
        store.Store, "commit", lambda *arguments: go.wait(60) and commit(*arguments)
    )
    checkpoints, record = Checkpoints(tmp_path), Record(step=1)
    checkpoints.save(record, {"params": params(1)})
    assert not (tmp_path / "record.json").exists()
    record.step = 2
    record.losses.append({})
    go.set()
    checkpoints.wait()
    assert Checkpoints(tmp_path).restore()[0] == Record(step=1)


def test_a_save_that_dies_before_its_commit_leaves_the_last(tmp_path, monkeypatch):
    save(checkpoints := Checkpoints(tmp_path), 1, params=params(1))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(files, "write_json", lambda *_, **__: 1 / 0)
        save(checkpoints, 2, params=params(2))
    checkpoints = Checkpoints(tmp_path)
    assert checkpoints.restore()[0].task == 1
    save(checkpoints, 2, params=params(7))
    np.testing.assert_equal(Checkpoints(tmp_path).restore()[1], {"params": params(7)})


def test_a_full_disk_costs_no_save(tmp_path):
    save(checkpoints := Checkpoints(tmp_path), 1, params=params(1))
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Could not save .*\nThe last save is whole"):
            save(checkpoints, 2, params={"large": np.random.default_rng(0).random(2**20)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert Checkpoints(tmp_path).restore()[0].task == 1 and folders(tmp_path) == ["params-1"]


def empty_every_file(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            path.write_bytes(b"")


def swap_in_other_values(workdir):
    shutil.rmtree(workdir / "checkpoints/params-2")
    shutil.copytree(workdir / "checkpoints/params-1", workdir / "checkpoints/params-2")


@pytest.mark.parametrize(
    "damage",
    [
        lambda workdir: (workdir / "record.json").write_text('{"form'),
        lambda workdir: (workdir / "record.json").unlink(),
        lambda workdir: shutil.rmtree(workdir / "checkpoints/params-2"),
        lambda workdir: empty_every_file(workdir / "checkpoints/params-2"),
        swap_in_other_values,
    ],
)
def test_a_damaged_save_gives_way_to_the_one_before(tmp_path, caplog, damage):
    checkpoints = Checkpoints(tmp_path)
    for task in (1, 2):
        save(checkpoints, task, params=params(task))
    damage(tmp_path)
    checkpoints = Checkpoints(tmp_path)
    assert checkpoints.restore()[0].task == 1 and "is damaged" in caplog.text
    save(checkpoints, 2, params=params(2))
    np.testing.assert_equal(Checkpoints(tmp_path).restore()[1], {"params": params(2)})


def test_no_whole_save_is_an_error_and_not_a_fresh_start(tmp_path):
    save(Checkpoints(tmp_path), 1, params=params(1))
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(UserError, match="no earlier undamaged save"):
        Checkpoints(tmp_path).restore()


def test_a_newer_format_is_refused(tmp_path):
    files.write_json(tmp_path / "record.json", {"format": 99})
    with pytest.raises(UserError, match="newer clvit"):
        Checkpoints(tmp_path).restore()


def test_saving_over_damage_reuses_none_of_it(tmp_path):
    save(Checkpoints(tmp_path), 1, params=params(1))
    empty_every_file(tmp_path / "checkpoints")
    save(Checkpoints(tmp_path), 1, params=params(1))
    np.testing.assert_equal(Checkpoints(tmp_path).restore()[1], {"params": params(1)})
