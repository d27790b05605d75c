"""The JAX augmentation against Pillow's, and the stateless draws against their definitions."""

import collections
import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageOps

from clvit.data import draws, streams
from clvit.data.augment import autoaugment, canvases, crops, on_device, operations, randaugment
from clvit.data.augment.transforms import Transform
from clvit.data.streams import Pool, Sampling
from tests.helpers import numbered_examples

SIDE = 32
PLAIN = Transform(SIDE, "padded", 0, False, "none", 9, 1, on_device=True)


def pictures():
    """Noise, a dull gradient, one colour, a single pixel, and two that leave canvas unused."""
    rng = np.random.default_rng(0)
    ramp = np.add.outer(np.arange(SIDE), 2 * np.arange(SIDE))[..., None] + np.array([[[40, 70, 9]]])
    noise = [rng.integers(256, size=(*shape, 3)) for shape in [(32, 32), (1, 1), (19, 31), (32, 9)]]
    return [np.uint8(one) for one in (*noise, ramp, np.full((SIDE, SIDE, 3), 77))]


def on_canvases(images):
    """What lies beside an image must not matter, so it is not left black."""
    rows = canvases.stacked(images, SIDE)
    for canvas, (height, width) in zip(rows["canvas"], rows["shape"], strict=True):
        canvas[height:], canvas[:, width:] = 255, 3
    return rows["canvas"], rows["shape"]


APPLY = jax.jit(jax.vmap(operations.apply, (0, 0, None, None)))


@pytest.mark.parametrize("name", autoaugment.OPERATIONS)
def test_each_operation_is_within_a_grey_level_of_pillow(name):
    images = pictures()
    for strength in (-1.0, -0.37, 0.0, 2 / 9, 0.83, 1.0):
        found = APPLY(*on_canvases(images), operations.NAMES.index(name), strength)
        for image, canvas in zip(images, np.asarray(found, int), strict=True):
            expected = np.asarray(autoaugment.OPERATIONS[name](Image.fromarray(image), strength))
            errors = np.abs(canvas[: image.shape[0], : image.shape[1]] - expected).max(axis=-1)
            # A pixel whose source lies exactly on the image's edge may fall to either side of it.
            is_filled = (expected == np.array([[randaugment.FILL]])).all(axis=-1)
            is_filled ^= (canvas == np.array([[randaugment.FILL]])).all(axis=-1)[
                : image.shape[0], : image.shape[1]
            ]
            assert errors[~is_filled].max(initial=0) <= 1 and is_filled.sum() <= 2


def test_the_identity_changes_nothing():
    canvas, shape = on_canvases(pictures())
    np.testing.assert_array_equal(APPLY(canvas, shape, 0, 0.7), canvas)


@pytest.mark.parametrize("size", [7, 32, 75])
def test_crops_are_resized_as_by_pillow(size):
    rng, images, means = np.random.default_rng(size), pictures(), {True: [], False: []}

    @jax.jit
    def both(canvas, shape, uniform):
        box = crops.random_box(shape, 0.08, uniform[1:], uniform[0])
        return box, *(crops.resized(canvas, one, size) for one in (box, crops.central_box(shape)))

    for image, canvas, shape in zip(images, *on_canvases(images), strict=True):
        box, cropped, central = both(canvas, shape, rng.random((11, 2), np.float32))
        (top, left), (bottom, right) = np.int32(box.low), np.int32(box.high)
        fit = functools.partial(ImageOps.fit, size=(size, size), method=Image.Resampling.BICUBIC)
        crop = Image.fromarray(image[top:bottom, left:right])
        is_drawn = np.array_equal(box.length, box.high - box.low)
        drawn = crop.resize((size, size), Image.Resampling.BICUBIC) if is_drawn else fit(crop)
        pairs = (
            (cropped, drawn, crop.height > crop.width),
            (central, fit(Image.fromarray(image)), shape[0] > shape[1]),
        )
        for ours, theirs, is_tall in pairs:
            errors = np.abs(np.asarray(ours, int) - np.asarray(theirs))
            assert errors.max() <= 2
            means[bool(is_tall)].append(errors.mean())
    # Pillow may shrink a tall image vertically first, and so round in another order.
    assert np.mean(means[False]) < 0.05 and np.mean(means[True]) < 0.4


def views(transform, image, count):
    augment = functools.partial(on_device.augmented, transform, jnp.asarray(image), None)
    return np.asarray(jax.jit(jax.vmap(augment))(np.arange(count, dtype=np.uint32)))


def test_padding_and_flipping_give_the_hosts_set_of_views():
    transform, image = dataclasses.replace(PLAIN, padding=1, flip=True), pictures()[0]
    ours = collections.Counter(view.tobytes() for view in views(transform, image, 900))
    assert ours.keys() == {transform.augmented(image, seed).tobytes() for seed in range(900)}
    assert len(ours) == 18 and min(ours.values()) > 25


@pytest.mark.parametrize(
    "recipe",
    [
        {"crop": "resized", "least_area": 0.5, "brightness": 0.4},
        {"policy": "randaugment", "padding": 1},
        {"crop": "resized", "policy": "autoaugment_imagenet"},
    ],
)
def test_a_recipe_has_the_hosts_distribution(recipe):
    transform = dataclasses.replace(PLAIN, size=8, flip=True, **recipe)
    image, count = pictures()[4][::2, ::2], 3000
    ours = views(transform, image, count)
    theirs = np.stack([transform.augmented(image, seed) for seed in range(count)])
    error = np.hypot(ours.std(axis=0), theirs.std(axis=0)) / np.sqrt(count)
    assert (np.abs(ours.mean(axis=0) - theirs.mean(axis=0)) < 4.5 * error).all()
    assert ours.std(axis=0).mean() == pytest.approx(theirs.std(axis=0).mean(), rel=0.06)


@pytest.mark.parametrize("policy", ["randaugment", *autoaugment.POLICIES])
def test_a_policy_draws_each_operation_as_often_and_as_strongly_as_the_host(policy, monkeypatch):
    count, theirs, module = 8000, collections.defaultdict(list), autoaugment
    host = functools.partial(autoaugment.auto_augment, policy=policy)
    choose = functools.partial(on_device.autoaugment_choices, policy)
    if policy == "randaugment":
        module, host = randaugment, functools.partial(randaugment.rand_augment, magnitude=9)
        choose = functools.partial(on_device.randaugment_choices, 9)
    spies = {name: lambda _, v, name=name: theirs[name].append(v) for name in module.OPERATIONS}
    monkeypatch.setattr(module, "OPERATIONS", spies)
    for seed in range(count):
        host(None, random.Random(seed))
    uniform = np.random.default_rng(0).random((count, 2, 4), np.float32)
    indices, strengths = map(np.asarray, jax.vmap(choose)(uniform))
    assert {operations.NAMES[index] for index in np.unique(indices)} == {"identity", *theirs}
    for name, expected in theirs.items():
        ours = strengths[indices == operations.NAMES.index(name)]
        assert len(ours) == pytest.approx(len(expected), abs=6 * np.sqrt(len(expected)))
        assert np.abs(ours).mean() == pytest.approx(np.abs(expected).mean(), abs=0.04)
        assert ours.mean() == pytest.approx(0, abs=4 / np.sqrt(len(ours)))


def test_a_large_image_is_shrunk_to_the_canvas_in_proportion():
    assert canvases.largest_side(224) == 512
    assert canvases.shrunk(np.zeros((1000, 3000, 3), np.uint8), 512).shape == (171, 512, 3)
    assert canvases.shrunk(np.zeros((1, 3000, 3), np.uint8), 512).shape == (1, 512, 3)


@pytest.mark.parametrize("size", [1, 2, 7, 100, 7001])
def test_a_shuffle_is_a_permutation(size):
    indices = np.arange(size, dtype=np.uint32)
    moved = draws.shuffled(indices, np.uint32(size), np.full_like(indices, size))
    assert sorted(moved) == indices.tolist()


def test_all_permutations_are_about_as_likely():
    keys, indices = np.indices((24_000, 4), np.uint32)
    counts = collections.Counter(map(bytes, draws.shuffled(indices, np.uint32(4), keys)))
    assert len(counts) == 24 and all(850 < count < 1150 for count in counts.values())


@pytest.mark.parametrize("seed", range(20))
def test_draws_follow_the_hosts_sampling_but_for_the_order(seed):
    size, batch, repeats, shards = np.random.default_rng(seed).integers(1, (30, 12, 4, 4)).tolist()
    pool = Pool(numbered_examples([0]), np.arange(shards * size).reshape(shards, size))
    sampling = Sampling(2, size, batch, repeats, shuffle=False)
    order = draws.Order.of(sampling, pool, seed)
    steps, rows = np.indices((sampling.steps, min(size, batch)), np.uint32)
    shard, index, seeds = draws.draw(order, steps, rows)
    expected = [sampling.positions(pool, seed, step) for step in range(sampling.steps)]
    np.testing.assert_array_equal(pool.shards[shard, index], expected)
    assert len(np.unique(seeds)) == seeds.size
    partners = streams.mixup_partners(rows.shape[1], shards)
    np.testing.assert_array_equal(draws.partners(order, rows[0]), partners)

    moved = draws.draw(order._replace(shuffle=np.uint32(1)), steps, rows)[1]
    for before, after in zip(*(np.split(one, 2) for one in (index, moved)), strict=True):
        pairs = {*zip(before.flat, after.flat, strict=True)}
        assert len(pairs) == len(np.unique(before)) == len(np.unique(after))


def test_each_epoch_and_each_seed_has_its_own_order():
    pool, (steps, rows) = Pool.of(numbered_examples([0] * 50)), np.indices((2, 50), np.uint32)
    orders = [draws.Order.of(Sampling(2, 50, 50), pool, seed) for seed in (0, 1)]
    assert len({bytes(row) for one in orders for row in draws.draw(one, steps, rows)[1]}) == 4
