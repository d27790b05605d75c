import numpy as np
import pytest

from clvit.data import streams
from clvit.data.streams import Pool, Sampling, Share
from clvit.training.feeds import Feed
from tests.data.test_transforms import PLAIN
from tests.helpers import numbered_examples


def epoch(sampling, pool, index=0):
    steps = range(index * sampling.steps_per_epoch, (index + 1) * sampling.steps_per_epoch)
    return np.concatenate([sampling.positions(pool, 0, step) for step in steps])


def pool_of(size):
    return Pool.of(numbered_examples(np.zeros(size, int)))


def test_an_epoch_is_the_new_images_and_the_memory_once_each():
    sampling, pool = Sampling(epochs=2, epoch_size=10 + 1000, batch_size=128), pool_of(1010)
    first, second = epoch(sampling, pool), epoch(sampling, pool, 1)
    assert (sampling.steps, len(first)) == (16, 1024)
    assert sorted(first[:1010]) == list(range(1010))
    np.testing.assert_array_equal(first[1010:], first[:14])
    assert (first != second).mean() > 0.9


def test_a_task_smaller_than_a_batch_is_one_short_batch():
    assert sorted(epoch(Sampling(1, 3, batch_size=8), pool_of(3))) == [0, 1, 2]


def test_repeated_augmentation_sees_a_third_three_times():
    drawn = epoch(Sampling(1, 36, batch_size=12, repeats=3), pool_of(36))
    assert np.unique(drawn, return_counts=True)[1].tolist() == [3] * 12


def test_each_half_of_a_batch_has_its_own_shard():
    pool = Pool(numbered_examples(np.zeros(16, int)), np.arange(16).reshape(2, 8))
    drawn = epoch(Sampling(1, 8, batch_size=4), pool)
    assert (drawn[::2] < 8).all() and (drawn[1::2] >= 8).all()


def test_seeds_differ_by_every_part():
    paths = [(0,), (0, 0), (1,), (0, 1), (1, 0), (0, "train"), (0, "balance")]
    assert len({streams.seed_for(*path) for path in paths}) == len(paths)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_prefetching_keeps_the_stream(workers):
    feed = Feed(pool_of(20), Sampling(2, 20, batch_size=6), Share(6, range(8)), PLAIN, seed=5)
    batches = list(streams.prefetched(feed, range(3, 8), workers))
    np.testing.assert_equal(batches, [feed(step) for step in range(3, 8)])
