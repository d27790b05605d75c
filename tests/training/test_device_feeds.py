"""Resident pools, streamed ones and calls of many steps all train alike."""

import dataclasses
import math

import jax
import numpy as np
import optax
import pytest

from clvit import hardware
from clvit.config import load_config
from clvit.data.augment.transforms import Transform
from clvit.data.examples import Examples
from clvit.data.streams import Pool, Sampling
from clvit.errors import UserError
from clvit.learners.losses import batch_mean
from clvit.runs import experiment
from clvit.training import device_feeds, devices
from clvit.training.device_feeds import Uploads
from clvit.training.engine import Engine
from clvit.training.phase import FrozenPass
from tests.helpers import dying_after_save, same, tiny_config
from tests.training.test_engine import STATE, phase_of

TRANSFORM = Transform(6, "resized", 0, True, "none", 9, 1, on_device=True)
RNG = np.random.default_rng(0)
IMAGES = [RNG.integers(256, size=(*RNG.integers(3, 12, 2), 3), dtype=np.uint8) for _ in range(13)]
POOL = Pool(Examples(IMAGES.__getitem__, np.arange(13)), np.array([range(11), range(2, 13)]))


def loss(params, context, batch):
    """Every field of a batch moves it."""
    target = batch["image"].mean((1, 2, 3)) / 99 + batch["label"] / 9 + batch["seed"] / 2.0**32
    if "share" in batch:
        target += batch["share"] * batch["other_label"] / 9
    return batch_mean((params["head"]["w"].sum() - target) ** 2, batch["weight"]), {}


def halve(params, context, batch):
    return {"image": batch["image"] / 2}


PHASE = phase_of(
    0,
    pool=lambda state: POOL,
    sampling=Sampling(20, 11, 10),  # Four devices do not divide its batches.
    loss=loss,
    optimizer=optax.adam,
    schedule=lambda epoch: 0.1 / (1 + epoch),
)
MIXUP = dataclasses.replace(PHASE, sampling=dataclasses.replace(PHASE.sampling, mixup=0.8))
VIEWS = dataclasses.replace(PHASE, frozen_pass=FrozenPass("halve", halve, views=2))


def start(phase=PHASE, most_bytes=math.inf, token_cache_mb=1, at=()):
    engine = Engine(0, TRANSFORM, 0, token_cache_mb, uploads=Uploads(most_bytes))
    return engine.start(phase, 0, STATE, *at)


def outcome(training, **options):
    ends = list(training.steps(**options))
    return ends, (training.save(), training.read_metrics())


def assert_close(found, expected):
    """A resizing of another shape may round a few pixels to the next grey level."""
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)


def test_the_result_does_not_depend_on_the_steps_in_a_call(monkeypatch):
    ends, expected = outcome(start(), call_seconds=0)
    assert ends == list(range(1, 41))
    ends, found = outcome(start(), call_seconds=math.inf)
    assert ends == [40] and same(found, expected)
    ends, found = outcome(start(), call_seconds=1e6)
    assert ends == [1, 2, 3, 5, 9, 17, 33, 40] and same(found, expected)
    ends, found = outcome(start(), interval=15, call_seconds=1e6)
    assert ends == [1, 2, 3, 5, 9, 15, 29, 30, 40] and same(found, expected)
    monkeypatch.setattr(device_feeds, "_MOST_STEPS_IN_BLOCK", 7)
    ends, found = outcome(start(), interval=10, call_seconds=1e6)
    assert ends == [1, 2, 3, 5, 7, 10, 14, 20, 21, 28, 30, 35, 40]
    assert_close(found, expected)


def test_a_phase_resumes_inside_a_block_bit_for_bit():
    stopped = start()
    next(step for step in stopped.steps(interval=11) if step == 11)
    resumed = start(at=(11, stopped.save()))
    assert same(outcome(resumed)[1][0], outcome(start())[1][0])


@pytest.mark.parametrize(
    ("phase", "token_cache_mb"),
    [(PHASE, 1), (MIXUP, 1), (VIEWS, 1), (VIEWS, 0)],
    ids=["plain", "mixup", "cached views", "views"],
)
def test_a_streamed_pool_trains_as_a_resident_one(phase, token_cache_mb):
    resident, streamed = start(phase), start(phase, 0, token_cache_mb)
    assert resident.resident and not streamed.resident
    assert_close(outcome(streamed)[1], outcome(resident)[1])
    assert devices.parallel(streamed.feed.finish) is devices.parallel(resident.feed.finish)


def test_mixup_blends_each_shards_rows_with_their_reverse():
    plain, mixed = (
        jax.tree.map(
            lambda leaf: np.asarray(leaf)[:, 0].reshape(12, *leaf.shape[3:])[:10],
            start(phase).resident.block(3),
        )
        for phase in (PHASE, MIXUP)
    )
    partners, share = [8, 9, 6, 7, 4, 5, 2, 3, 0, 1], mixed["share"][:, None, None, None]
    assert len({*mixed["share"][::2]}) == 1 and len({*mixed["share"]}) == 2
    np.testing.assert_array_equal(mixed["other_label"], plain["label"][partners])
    blend = share * plain["image"] + (1 - share) * plain["image"][partners]
    np.testing.assert_allclose(mixed["image"], blend, atol=0.501)


def test_a_tasks_phases_share_one_upload():
    read = []
    counted = Examples(lambda i: read.append(i) or IMAGES[i], np.arange(13), lambda i: bytes([i]))
    engine = Engine(0, TRANSFORM, 0, 1)
    for name in ("first", "second"):
        pool = Pool.of(counted.take(np.arange(13)))
        engine.start(dataclasses.replace(PHASE, name=name, pool=lambda _, p=pool: p), 0, STATE)
    assert sorted(read) == list(range(13))


def test_the_paper_scale_configs_augment_on_the_devices():
    on = ("hc2d_cifar", "dytox_cifar", "hc2d_imagenet100", "arcl_cifar", "arcl_domainnet")
    assert all(load_config(name).augment.on_device for name in (*on, "arcl_imagenet_r"))
    assert not any(load_config(f"{name}:cpu").augment.on_device for name in on)


@pytest.mark.slow
def test_a_killed_run_ends_as_the_whole_one(tmp_path):
    config = tiny_config("method=dytox_hc2d", "augment.on_device=true", "hc2d.views=1")
    config.hc2d.update(placement="during", base_loss="whole")
    whole = experiment.run(config, tmp_path / "whole")
    config.checkpoint_seconds = 0
    with dying_after_save(1, 3):
        experiment.run(config, tmp_path / "cut")
    resumed = experiment.run(config, tmp_path / "cut")
    assert (resumed["params_sha256"], resumed["resumes"]) == (whole["params_sha256"], 1)


@pytest.mark.parametrize(("platform", "started"), [("cpu", 1), ("gpu", 4)])
def test_an_accelerator_keeps_batches_in_flight(platform, started):
    made = []

    def batches():
        for number in range(6):
            made.append(number)
            yield devices.shard({"x": np.full(4, number), "weight": np.arange(4.0) < number})

    with hardware.assuming(platform):
        results = devices.map_batches(lambda batch: batch["x"], (), batches())
        assert len(next(results)) == 0 and len(made) == started
        assert [rows.tolist() for rows in results] == [[k] * min(k, 4) for k in range(1, 6)]


def test_weights_that_do_not_fit_are_named_and_micro_batches_are_not_advised(monkeypatch):
    monkeypatch.setattr(devices, "memory_bytes", lambda: 10**9)
    state = {"params": {"head": {"w": np.broadcast_to(np.float32(0), (10**4, 10**4))}}}
    with pytest.raises(UserError, match=r"0.4 GB for the weights.*0.8 GB for the optim") as error:
        Engine(0, TRANSFORM, 0, 1).start(PHASE, 0, state)
    assert "micro_batches" not in str(error.value)
