import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from clvit.learners.optimizers import Schedule
from clvit.training import progress
from tests.helpers import golden


def test_dytox_schedule_matches_its_program():
    schedule = Schedule("dytox", 2.5e-4, epochs=500, warmup_epochs=5)
    rates = [schedule(epoch + 0.7) for epoch in range(500)]
    np.testing.assert_allclose(rates, golden("dytox")["lr_by_epoch"], rtol=1e-12)


def test_cosine_moves_within_an_epoch():
    schedule = Schedule("cosine", 2.0, epochs=10, warmup_epochs=1)
    assert [schedule(epoch) for epoch in (0.25, 5, 10)] == pytest.approx([0.5, 1, 0])


def test_arcls_learning_rate_drops_for_the_last_fifth():
    schedule = Schedule("step", 1.0, epochs=50)
    assert [schedule(epoch) for epoch in (0, 39.9, 40, 49.9)] == [1, 1, 0.1, 0.1]


def test_a_stream_says_how_long_it_has_left(monkeypatch, caplog):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    assert list(progress.counted(range(20), 20)) == list(range(20))
    assert caplog.messages == ["Image 6/20, about 15 seconds left."]
