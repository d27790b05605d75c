import numpy as np
import pytest

from clvit import files
from clvit.errors import UserError
from clvit.training.checkpoints import Checkpoints, Record


def folders(workdir):
    return sorted(path.name for path in (workdir / "checkpoints").iterdir())


def test_only_what_changed_is_written(tmp_path):
    checkpoints, params = Checkpoints(tmp_path), {"w": np.arange(3.0, dtype="f4")}
    checkpoints.save(Record(), {"params": params, "memory": {"labels": np.arange(2)}})
    state = {"params": params, "snapshot": params, "memory": {"labels": np.arange(5)}}
    checkpoints.save(Record(task=2), state)
    assert folders(tmp_path) == ["memory-2", "params-1"]
    record, restored = Checkpoints(tmp_path).restore()
    assert record == Record(task=2)
    np.testing.assert_equal(restored, state)


def test_a_save_that_dies_before_its_commit_leaves_the_last(tmp_path, monkeypatch):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(Record(task=1), {"params": {"w": np.zeros(2)}})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(files, "write_json", lambda *_: 1 / 0)
        checkpoints.save(Record(task=2), {"params": {"w": np.ones(2)}})
    checkpoints = Checkpoints(tmp_path)
    record, state = checkpoints.restore()
    assert (record.task, state["params"]["w"].tolist()) == (1, [0, 0])
    checkpoints.save(Record(task=2), {"params": {"w": np.full(2, 7)}})
    assert Checkpoints(tmp_path).restore()[1]["params"]["w"].tolist() == [7, 7]


def test_a_newer_format_is_refused(tmp_path):
    files.write_json(tmp_path / "record.json", {"format": 99})
    with pytest.raises(UserError, match="newer clvit"):
        Checkpoints(tmp_path).restore()
