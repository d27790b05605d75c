import numpy as np

from clvit.data.examples import Examples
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
