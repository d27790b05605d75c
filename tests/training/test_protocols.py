"""The protocols beside plain class-incremental learning."""

import numpy as np
import pytest

from clvit import results
from clvit.config.checks import check
from clvit.errors import UserError
from clvit.lifecycle import saved
from tests.helpers import TINY, tiny_config

LIGHT = ("method=finetune", "measure.drift=false")


def test_stored_bytes_leave_out_measures_and_other_heads():
    floats = np.zeros(5, np.float32)
    state = {"params": {"a": floats, "b": {"c": floats}}, "drift": {"percent": floats}}
    state["statistics"] = {"class_mean": {"means": np.zeros(3)}, "discriminant": {"x": floats}}
    assert results.stored_bytes(state, "class_mean") == {"params": 40, "statistics": 24}
    assert results.stored_bytes(state, "concatenated") == {"params": 40}


def test_only_the_first_task_trains_and_the_head_learns_the_rest(runner):
    outcome, workdir, starts = runner(TINY, *LIGHT, "train.freeze_after=1", "head=class_mean")
    assert [*starts] == [(0, "train")]
    counts = saved.load(workdir).state["statistics"]["class_mean"]["counts"]
    assert counts.tolist() == [12] * 6 and outcome["accuracy_matrix"][-1][-1] > 0
    with pytest.raises(UserError, match="concatenated head needs training"):
        check(tiny_config("train.freeze_after=1"))
