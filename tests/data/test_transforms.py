import dataclasses
import random

import numpy as np
import pytest
from PIL import Image

from clvit.data.augment import autoaugment, randaugment
from clvit.data.augment.transforms import Transform

PLAIN = Transform(
    size=8, crop="padded", padding=0, flip=False, policy="none", magnitude=9, eval_crop=1
)
NOISE = np.random.default_rng(0).integers(1, 256, size=(8, 8, 3), dtype=np.uint8)


@pytest.mark.parametrize("shape", [(1, 1), (8, 8), (9, 200), (50, 3)])
@pytest.mark.parametrize("crop", ["padded", "resized"])
def test_any_size_is_brought_to_the_models(shape, crop):
    transform = dataclasses.replace(
        PLAIN, crop=crop, padding=2, policy="randaugment", eval_crop=0.875
    )
    pixels = np.full((*shape, 3), 90, np.uint8)
    assert (transform.plain(pixels) == np.full((8, 8, 3), 90)).all()
    assert {transform.augmented(pixels, seed).shape for seed in range(30)} == {(8, 8, 3)}


def test_evaluation_keeps_the_centre():
    wide = np.pad(NOISE, ((0, 0), (6, 6), (0, 0)))
    np.testing.assert_array_equal(PLAIN.plain(wide), NOISE)
    framed = np.pad(NOISE, ((1, 1), (1, 1), (0, 0)))
    np.testing.assert_array_equal(dataclasses.replace(PLAIN, eval_crop=0.8).plain(framed), NOISE)


def test_crops_and_flips_cover_every_case_and_no_other():
    transform, padded = (
        dataclasses.replace(PLAIN, padding=1, flip=True),
        np.pad(NOISE, ((1, 1), (1, 1), (0, 0))),
    )
    crops = [padded[top : top + 8, left : left + 8] for top in range(3) for left in range(3)]
    expected = {view.tobytes() for crop in crops for view in (crop, crop[:, ::-1])}
    assert {transform.augmented(NOISE, seed).tobytes() for seed in range(300)} == expected


@pytest.mark.parametrize(
    ("name", "strength", "expected"),
    [
        ("invert", 0.9, [235, 155, 55]),
        ("posterize", -0.9, [0, 0, 128]),  # 4 - 3 bits.
        ("posterize", 1.0, [0, 0, 0]),
        ("solarize", 0.5, [20, 100, 55]),
        ("solarize_add", 0.5, [75, 155, 200]),
        ("brightness", -0.5, [11, 55, 110]),
        ("translate_x", 1.0, [20, 100, 200]),
        ("translate_x", -1.0, [124, 116, 104]),
        ("translate_y", -1.0, [124, 116, 104]),
    ],
)
def test_operations_by_hand(name, strength, expected):
    image = randaugment.OPERATIONS[name](Image.new("RGB", (8, 8), (20, 100, 200)), strength)
    assert list(image.getpixel((0, 0))) == expected


def test_every_operation_changes_the_image():
    image = Image.fromarray(np.kron(NOISE // 2, np.ones((4, 4, 1), np.uint8)))
    assert len(randaugment.OPERATIONS) == 15
    for name, operation in randaugment.OPERATIONS.items():
        assert operation(image, 0.9).tobytes() != image.tobytes(), name


def test_a_quarter_of_images_pass_unchanged():
    image = Image.fromarray(NOISE)
    unchanged = sum(
        randaugment.rand_augment(image, random.Random(seed), 9) is image for seed in range(2000)
    )
    assert unchanged == pytest.approx(500, abs=60)


def test_stretching_keeps_the_whole_width():
    wide = np.zeros((8, 80, 3), np.uint8)
    wide[:, :20] = 200
    assert not PLAIN.plain(wide).any()
    assert (dataclasses.replace(PLAIN, eval_stretch=True).plain(wide)[:, 0] == 200).all()


@pytest.mark.parametrize("policy", autoaugment.POLICIES)
def test_autoaugment(policy):
    assert len(autoaugment.POLICIES[policy]) == 25
    transform = dataclasses.replace(PLAIN, policy=policy)
    views = [transform.augmented(NOISE // 2, seed).tobytes() for seed in range(1000)]
    assert len(set(views)) > 25 and views[7] == transform.augmented(NOISE // 2, 7).tobytes()
