"""The devices' enlargement against Pillow's."""

import dataclasses

import numpy as np
import pytest

from clvit.config import load_config
from clvit.data import streams
from clvit.data.examples import Examples
from clvit.data.streams import Pool
from clvit.data.transforms import Transform
from clvit.training import devices, resizing
from clvit.training.engine import Engine
from tests.training.test_engine import finish, phase_of

ARCL = Transform(224, "resized", 0, False, "autoaugment_cifar", 9, 1, on_device=True)


def noise(shapes):
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=(*shape, 3), dtype=np.uint8) for shape in shapes]
    return Examples(images.__getitem__, np.arange(len(images)))


def both_ways(examples, transform):
    arguments = examples, examples.labels, transform, streams.example_seeds(0, len(examples))
    return streams.load_crops(*arguments), streams.load_batch(*arguments)


@pytest.mark.parametrize("shapes", [[(32, 32)] * 12, [(1, 1), (20, 31), (27, 19), (5, 5)] * 3])
def test_the_devices_give_pillows_pixels(shapes):
    small, expected = both_ways(noise(shapes), dataclasses.replace(ARCL, flip=True))
    assert ARCL.sends_crops and small["image"].shape == (12, 32, 32, 3)
    batch = resizing.at_full_size(devices.shard(small), 224)
    assert batch.keys() == expected.keys() and batch["image"].dtype == np.uint8
    errors = np.abs(np.reshape(batch["image"], (12, 224, 224, 3)) - expected["image"].astype(int))
    assert errors.max() <= 2 and errors.mean() < 0.01


def test_a_large_image_keeps_its_batch_on_the_host():
    np.testing.assert_equal(*both_ways(noise([(32, 32), (100, 300)]), ARCL))


@pytest.mark.parametrize(
    ("policy", "mixup", "is_sent_small"),
    [("none", 0, True), ("randaugment", 0, False), ("none", 0.8, False)],
)
def test_a_phase_trains_the_same_either_way(policy, mixup, is_sent_small):
    phase = phase_of(10, pool=lambda state: Pool.of(noise([(4, 4)] * 10)))
    phase = dataclasses.replace(phase, sampling=dataclasses.replace(phase.sampling, mixup=mixup))
    host, device = (
        finish(
            phase, Engine(0, dataclasses.replace(ARCL, size=8, policy=policy, on_device=on), 0, 1)
        )
        for on in (False, True)
    )
    assert ("crop_shape" in device.feed(0)) == is_sent_small
    assert device.read_metrics() == pytest.approx(host.read_metrics(), rel=1e-2)


def test_only_arcl_cifar_at_the_papers_scale_opts_in():
    assert Transform(224, **load_config("arcl_cifar").augment).sends_crops
    for name in ("arcl_cifar:cpu", "arcl_imagenet_r", "arcl_domainnet", "recommended"):
        assert not load_config(name).augment.on_device
