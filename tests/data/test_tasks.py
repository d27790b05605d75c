import numpy as np
import pytest

from clvit.data import tasks
from clvit.data.examples import Dataset
from clvit.errors import UserError
from tests.helpers import numbered_examples, numbers_of, tiny_config

EXAMPLES = numbered_examples([0, 1, 2, 3, 0, 1, 2, 3])
DATASET = Dataset(("ant", "bee", "cat", "dog"), EXAMPLES, EXAMPLES)


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ((10, 3, 0, ()), [4, 3, 3]),
        ((100, 6, 50, ()), [50, 10, 10, 10, 10, 10]),
        ((10, 1, 10, ()), [10]),
        ((8, 10, 0, (5, 2, 1)), [5, 2, 1]),
    ],
)
def test_task_sizes(arguments, sizes):
    assert tasks.task_sizes(*arguments) == sizes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((10, 11, 0, ()), "num_tasks=11 is more than the 10 classes"),
        ((10, 4, 8, ()), "first_task_size=8"),
        ((10, 1, 8, ()), "first_task_size=8"),
        ((10, 2, 0, (5, 4)), "adds up to 9"),
    ],
)
def test_impossible_task_sizes(arguments, message):
    with pytest.raises(UserError, match=message):
        tasks.task_sizes(*arguments)


def test_a_listed_order_relabels_and_cuts():
    dataset = tasks.reorder(DATASET, tasks.class_order(DATASET, ("dog", 0, "cat"), seed=0))
    first, second = tasks.cut(dataset, [2, 1])
    assert (first.names, first.classes, numbers_of(first.train)) == (
        ("dog", "ant"),
        range(2),
        [0, 3, 4, 7],
    )
    assert first.train.labels.tolist() == [1, 0, 1, 0]
    assert (second.names, second.classes, numbers_of(second.test)) == (
        ("cat",),
        range(2, 3),
        [2, 6],
    )


def test_a_seeded_order_is_numpys_shuffle():
    expected = list(range(4))
    np.random.default_rng(2025).shuffle(expected)
    assert tasks.class_order(DATASET, (), 2025) == expected


@pytest.mark.parametrize(
    ("listed", "message"),
    [(("dgo",), "Did you mean dog"), ((4,), "0 to 3"), (("ant", 0), "repeats ant")],
)
def test_bad_orders(listed, message):
    with pytest.raises(UserError, match=message):
        tasks.class_order(DATASET, listed, 0)


def test_a_number_that_is_also_a_name_is_refused():
    dataset = Dataset(("1", "10", "2", "3"), EXAMPLES, EXAMPLES)
    with pytest.raises(UserError, match="quote each"):
        tasks.class_order(dataset, (1, 2), 0)
    assert tasks.class_order(dataset, ("1", "2"), 0) == [0, 2]


def test_validation_comes_from_the_training_images_whatever_the_seed():
    def images(*overrides):
        config = tiny_config(
            "data.class_order=", "data.train_per_class=0", "data.test_per_class=0", *overrides
        )
        dataset = tasks.open_dataset(config)
        return [
            {split.read(i).tobytes() for i in range(len(split))}
            for split in (dataset.train, dataset.test)
        ]

    train, test = images()
    fitted, validation = images("data.split=validation")
    assert fitted | validation == train and not fitted & validation and not train & test
    assert len(validation) == pytest.approx(len(train) / 10, abs=5)
    assert images("data.split=validation", "seed=1")[1] == validation


@pytest.mark.parametrize(("megabytes", "in_memory"), [(1, True), (1e-4, False), (0, False)])
def test_only_a_set_that_fits_is_kept_in_memory(megabytes, in_memory):
    train = tasks.cached(DATASET, megabytes).train
    assert (train.read(3) is train.read(3)) == in_memory
