"""A pool's replay batches and arrays, on the host and on the devices."""

import dataclasses
import math

import jax
import numpy as np
import pytest

from clvit.data.augment.transforms import Transform
from clvit.data.examples import Examples
from clvit.data.streams import ExampleArrays, Pool, Sampling
from clvit.learners import batch_mean
from clvit.training.device_feeds import Uploads
from clvit.training.engine import Engine
from clvit.training.phase import FrozenPass
from tests.helpers import same
from tests.training.test_engine import STATE, phase_of

# An image's label is its position. The first 11 are new, and the other 14 are exemplars.
IMAGES = np.random.default_rng(0).integers(256, size=(25, 6, 6, 3), dtype=np.uint8)
EXEMPLARS = np.arange(11, 25)[None]
POOL = Pool(
    Examples(IMAGES.__getitem__, np.arange(25)),
    np.arange(11)[None],
    ExampleArrays({"double": np.float32([0, *2 * EXEMPLARS[0]])}, np.arange(-10, 15).clip(0)),
    {"first": EXEMPLARS, "second": EXEMPLARS},
)
WAYS = {"host": (False, 0), "streamed": (True, 0), "resident": (True, math.inf)}


def loss(params, context, batch):
    errors = params["head"]["w"].sum() - batch["first"]["double"]
    terms = {"pixels": batch["first"]["image"].mean((1, 2, 3)), "loss": errors**2 / 2}
    terms = {name: batch_mean(term, batch["first"]["weight"]) for name, term in terms.items()}
    return terms.pop("loss"), terms


def start(way, micro_batches=1, **changes):
    on_device, most_bytes = WAYS[way]
    transform = Transform(6, "padded", 0, True, "none", 9, 1, on_device=on_device)
    engine = Engine(0, transform, 0, 1, micro_batches, uploads=Uploads(most_bytes))
    phase = phase_of(11, epochs=20, pool=lambda state: POOL, loss=loss)
    return engine.start(dataclasses.replace(phase, **changes), 0, STATE)


def batches(training):
    """Returns the real rows of all 40 batches, as [steps, 10, ...]."""
    if training.resident:
        block = jax.device_get(training.resident.block(0))
        stacked = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1)[:40], block)
    else:
        steps = [training.feed.on_devices(training.feed(step)) for step in range(40)]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *jax.device_get(steps))
    return jax.tree.map(lambda leaf: leaf.reshape(40, 12, *leaf.shape[3:])[:, :10], stacked)


@pytest.mark.parametrize("way", ["host", "resident"])
def test_each_step_draws_and_augments_exemplars_anew(way):
    found = batches(start(way))
    assert found["label"].max() == 10 and not found["double"].any()
    for drawn in (found["first"], found["second"]):
        labels = drawn["label"]
        assert all(len({*row}) == 10 for row in labels) and len({*map(tuple, labels)}) == 40
        counts = np.bincount(labels.ravel())
        assert not counts[:11].any() and np.abs(counts[11:] - 400 / 14).max() < 10
        np.testing.assert_array_equal(drawn["double"], 2 * labels)
        is_plain, is_flipped = (
            (drawn["image"] == views[labels]).all((2, 3, 4))
            for views in (IMAGES, IMAGES[:, :, ::-1])
        )
        assert (is_plain ^ is_flipped).all() and 0.4 < is_flipped.mean() < 0.6
    assert (found["first"]["label"] != found["second"]["label"]).mean() > 0.8


def test_a_streamed_pool_draws_what_a_resident_one_does():
    assert same(batches(start("streamed")), batches(start("resident")))


def test_replay_batches_leave_the_steps_own_batch_as_it_was():
    alone = batches(start("host", pool=lambda state: dataclasses.replace(POOL, replay={})))
    together = batches(start("host"))
    assert same(alone, {name: together[name] for name in alone})


def test_mixup_keeps_the_arrays_of_each_rows_first_image():
    drawn = batches(start("host", sampling=Sampling(20, 11, 10, mixup=0.8)))["first"]
    np.testing.assert_array_equal(drawn["double"], 2 * drawn["label"])
    np.testing.assert_array_equal(drawn["other_label"], drawn["label"][:, ::-1])


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_step_averages_over_the_replay_batch(micro_batches):
    labels, training = batches(start("host"))["first"]["label"][0], start("host", micro_batches)
    training.take(training.feed(0))
    assert training.params()["head"]["w"].item() == pytest.approx(1 - 0.1 * np.mean(1 - 2 * labels))


def blank(params, context, batch):
    return {"image": 0 * batch["image"] + 7}


def test_a_frozen_pass_covers_the_replay_batches():
    training = start("host", frozen_pass=FrozenPass("blank", blank))
    training.take(training.feed(0))
    assert training.read_metrics()["pixels"] == pytest.approx(7)
