import numpy as np
import pytest

from clvit.data.examples import Examples
from clvit.errors import UserError
from clvit.learners import memory
from hc2d_jax import herd
from tests.helpers import numbered_examples, numbers_of

FEATURES = np.random.default_rng(0).normal(1, size=(2, 80, 5))
EXAMPLES = numbered_examples(np.arange(80) // 10)


def remember(store, sizes):
    stored = None
    for stop, size in zip(np.cumsum(sizes), sizes, strict=True):
        new = EXAMPLES.of_classes(range(stop - size, stop))
        stored = store.update(stored, new, lambda shard, new=new: FEATURES[shard, numbers_of(new)])
    return stored


def best(shard, quota):
    return [
        10 * label + i
        for label in range(8)
        for i in herd(FEATURES[shard, 10 * label :][:10], quota)
    ]


def test_uneven_tasks_leave_each_class_its_best():
    pool = memory.balanced_pool(remember(memory.Memory(size=25, shards=1), [5, 2, 1]))
    exemplars = pool.examples.take(pool.shards[0])
    assert numbers_of(exemplars) == best(0, quota=3)
    assert exemplars.labels.tolist() == np.repeat(range(8), 3).tolist()


def test_shards_are_herded_apart_and_share_the_size():
    store = memory.Memory(size=32, shards=2)
    stored = remember(store, [4, 4])
    pool = memory.mixed_pool(EXAMPLES.take(np.array([79])), stored)
    for shard in range(2):
        assert numbers_of(pool.examples.take(pool.shards[shard])) == [79, *best(shard, quota=2)]
    assert len(stored["labels"]) == len({*best(0, 2), *best(1, 2)})
    assert store.shard_size([10] * 8) == 16


def test_small_classes_and_images_of_any_size():
    images = [np.full((2 + i, 5 - i, 3), i, np.uint8) for i in range(3)]
    store = memory.Memory(size=100, shards=1)
    stored = store.update(
        None, Examples(images.__getitem__, np.array([0, 1, 1])), lambda _: FEATURES[0, :3]
    )
    np.testing.assert_equal([memory.examples_of(stored).read(i) for i in range(3)], images)
    assert store.shard_size([1, 2]) == 3


def with_numbers(exemplars):
    """Each exemplar's number, once for each class so far, as a head that grows would give it."""
    numbers = np.array(numbers_of(exemplars))
    return {"number": numbers[:, None].repeat(exemplars.labels.max() + 1, axis=1)}


@pytest.mark.parametrize("shards", [1, 2])
def test_an_exemplars_arrays_stay_with_it_and_leave_with_it(shards):
    store, stored = memory.Memory(size=50, shards=shards), None
    for task, classes in enumerate([range(5), range(5, 7), range(7, 8)]):
        stored = store.update(stored, EXAMPLES.of_classes(classes), None, 1, with_numbers, task)
    for kept in (stored, memory.by_merit(stored), memory.without(stored, np.array([1, 6]))[0]):
        numbers = np.array(numbers_of(memory.examples_of(kept)))[:, None]
        widths = np.select([numbers < 50, numbers < 70], [5, 7], 8)
        np.testing.assert_array_equal(kept["arrays"]["number"], numbers * (np.arange(8) < widths))
    pool = memory.mixed_pool(EXAMPLES.take(np.arange(3)), stored)
    found = pool.arrays_at(np.arange(len(pool.examples)))["number"][:, 0]
    assert found.tolist() == [0, 0, 0, *numbers_of(pool.examples)[3:]]


def test_random_exemplars_are_balanced_and_follow_the_seed():
    def chosen(seed):
        return numbers_of(
            memory.examples_of(memory.Memory(24, 1).update(None, EXAMPLES, None, seed=seed))
        )

    assert chosen(0) == chosen(0) != chosen(1)
    assert np.bincount(np.array(chosen(0)) // 10).tolist() == [3] * 8


def test_arrays_cannot_change_their_names_or_take_a_batchs():
    store = memory.Memory(24, 1)
    stored = store.update(None, EXAMPLES.of_classes(range(2)), None)
    with pytest.raises(UserError, match="same names in every task"):
        store.update(stored, EXAMPLES.of_classes(range(2, 4)), None, arrays=with_numbers)
    for names in (["label"], ["logits", "logits"], ["a/b"]):
        with pytest.raises(UserError, match="cannot name"):
            memory.check_names(names)
