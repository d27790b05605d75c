import dataclasses
import pickle
import shutil
import tempfile
import time
import types
from unittest import mock

import cloudpickle
import numpy as np
import pytest

from clvit.data import streams, workers
from clvit.data.examples import Examples
from clvit.data.shared_images import SharedImages
from clvit.errors import UserError
from clvit.training.feeds import Feed
from tests.data.test_transforms import PLAIN

RNG = np.random.default_rng(0)
IMAGES = [RNG.integers(256, size=(*RNG.integers(50, 99, 2), 3), dtype="u1") for _ in range(40)]


def feed_of(examples):
    sampling, share = streams.Sampling(2, 20, batch_size=6), streams.Share(6, range(8))
    transform = dataclasses.replace(PLAIN, crop="resized")
    return Feed(streams.Pool.of(examples), sampling, share, transform, seed=5)


def cached_half():
    return Examples(IMAGES.__getitem__, np.arange(40)).in_memory().take(np.arange(0, 40, 2))


def test_every_phases_workers_get_a_handle_to_one_copy_of_the_cache():
    examples = cached_half()
    with mock.patch.object(tempfile, "TemporaryFile", wraps=tempfile.TemporaryFile) as opened:
        sent = [cloudpickle.dumps(feed_of(examples)) for _ in range(3)]
    assert opened.call_count == 1
    for message in sent:
        assert len(message) < sum(image.nbytes for image in IMAGES) / 50
        for one in (examples, pickle.loads(message).pool.examples):
            np.testing.assert_equal([*map(one.read, range(20))], IMAGES[::2])


def test_a_full_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "wb"))  # noqa: PTH123, SIM115
    with pytest.raises(UserError, match="Set TMPDIR"):
        pickle.dumps(SharedImages(IMAGES))


@pytest.mark.parametrize(
    ("making", "using", "steps", "cores", "count"),
    [
        (0.03, 0.02, 10_000, 16, 3),
        (1.5, 0.1, 10_000, 16, 15),  # One core is the steps' own.
        (1.5, 0.01, 10_000, 96, 32),
        (0.03, 0.02, 100, 16, 0),  # The phase would be over before they had started.
        (0.03, 8.0, 10_000, 16, 0),  # A CPU.
        (1.5, 0.1, 10_000, 2, 0),
    ],
)
def test_as_many_workers_are_chosen_as_keep_up(making, using, steps, cores, count):
    assert workers.choose(making, using, steps, cores) == count


@pytest.mark.parametrize(("free", "is_shared"), [(2**30, True), (2**26, False)])
def test_the_choice_follows_the_phases_own_pace(monkeypatch, caplog, free, is_shared):
    clock = types.SimpleNamespace(now=0.0)

    def load(step):
        clock.now += 0.75
        return {"image": np.broadcast_to(np.int8(step), 2**24)}

    prefetched = mock.Mock(side_effect=lambda load, steps, *_: map(load, steps))
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=free))
    monkeypatch.setattr(workers, "_SHARED_MEMORY", workers.Path.cwd())
    monkeypatch.setattr(streams, "cores", lambda: 16)
    monkeypatch.setattr(streams, "prefetched", prefetched)
    workers._warn_of_pipes.cache_clear()
    seen = []
    for batch in workers.batches(load, range(3, 99), workers.AUTO):
        clock.now += 0.25 if seen else 60  # The first step is compiled.
        seen.append(batch["image"][0])
    assert seen == [*range(3, 99)]
    assert prefetched.call_args.args[2:] == (6, is_shared)
    assert ("--shm-size=1g" in caplog.text) != is_shared


@pytest.mark.parametrize("steps", [range(0), range(2), range(1, 8)])
def test_choosing_keeps_the_stream(steps):
    feed = feed_of(cached_half())
    np.testing.assert_equal([*workers.batches(feed, steps, workers.AUTO)], [*map(feed, steps)])


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_worker_reads_the_cache_and_answers_either_way(shared_memory):
    feed = feed_of(cached_half())
    batches = list(streams.prefetched(feed, range(3), 1, shared_memory))
    np.testing.assert_equal(batches, [*map(feed, range(3))])
    assert (type(batches[0]["image"]) is not np.ndarray) == shared_memory
