import jax
import numpy as np
import pytest
from scipy import ndimage

import arcl_jax
from tests.helpers import golden

GOLDEN = golden("arcl")
ATTENTION = GOLDEN["attention"]
READINGS = ["paper", "released"]


@pytest.mark.parametrize("reading", READINGS)
def test_matches_golden(reading):
    maps = arcl_jax.rollout(ATTENTION, order=reading)
    np.testing.assert_allclose(maps, GOLDEN[f"maps_{reading}"], atol=1e-6)
    np.testing.assert_allclose(
        arcl_jax.threshold(maps, rule=reading), GOLDEN[f"threshold_{reading}"], atol=1e-4
    )
    masks = arcl_jax.image_masks(ATTENTION, reading=reading)
    np.testing.assert_array_equal(masks[..., 1:], GOLDEN[f"mask_{reading}"])
    assert not masks[..., 0].any()


@pytest.mark.parametrize("patches", [36, 196])
def test_the_released_threshold_agrees_with_scipy_in_float64(patches):
    maps = np.random.default_rng(patches).dirichlet(np.full(patches, 2.0), size=40).astype("f4")
    for values, ours in zip(np.sort(maps).astype("f8"), arcl_jax.threshold(maps), strict=True):
        grid = np.linspace(values[0], values[-1], 10_000)
        rank = ndimage.gaussian_filter1d(np.interp(grid, values, np.arange(patches)), 20)
        expected = grid[np.argmin(np.gradient(np.gradient(rank)))] - 0.001
        assert ours == pytest.approx(expected, abs=1.5 * (grid[1] - grid[0]))


def test_the_ablations_maps():
    np.testing.assert_allclose(
        arcl_jax.rollout(ATTENTION, kind="raw"), ATTENTION.mean(2)[:, :, 0, 1:], atol=1e-6
    )
    naive = arcl_jax.rollout(ATTENTION, kind="naive", order="paper")
    np.testing.assert_allclose(naive, GOLDEN["maps_paper"][:, [2, 2, 2]], atol=1e-6)


def test_the_ablations_regions():
    fifth_greatest = np.sort(GOLDEN["maps_released"])[..., -5, None]
    fixed = arcl_jax.image_masks(ATTENTION, rule="fixed")
    np.testing.assert_array_equal(fixed[..., 1:], GOLDEN["maps_released"] < fifth_greatest)
    inverse = arcl_jax.image_masks(ATTENTION, regions="non_attention")
    np.testing.assert_array_equal(inverse[..., 1:], ~GOLDEN["mask_released"])
    shuffled = arcl_jax.image_masks(ATTENTION, regions="random", key=jax.random.key(0))
    np.testing.assert_array_equal(shuffled.sum(-1), GOLDEN["mask_released"].sum(-1))
    assert (shuffled[..., 1:] != GOLDEN["mask_released"]).any()
    assert not (inverse + shuffled)[..., 0].any()


def test_masks_per_head_are_each_heads_own():
    masks = arcl_jax.image_masks(ATTENTION, per_head=True, reading="paper")
    for head in range(2):
        np.testing.assert_array_equal(
            masks[:, :, head], arcl_jax.image_masks(ATTENTION[:, :, head, None], reading="paper")
        )


def test_without_a_class_token_all_queries_count():
    first = (np.eye(26) + ATTENTION[0, 0].mean(0)) / 2
    np.testing.assert_allclose(
        arcl_jax.rollout(ATTENTION, prefix_tokens=0)[0, 0], first.mean(0), atol=1e-6
    )
    assert arcl_jax.image_masks(ATTENTION, prefix_tokens=0).shape == (2, 3, 26)


@pytest.mark.parametrize("rule", ["paper", "released", "fixed"])
def test_flat_and_one_hot_maps_have_finite_thresholds(rule):
    assert np.isfinite(
        arcl_jax.threshold(np.stack([np.zeros(9), np.full(9, 1 / 9), np.eye(9)[4]]), rule=rule)
    ).all()


def test_the_mean_weighs_every_image_alike_and_padding_not_at_all():
    masks = np.random.default_rng(0).random((7, 2, 5)) < 0.5
    mean = arcl_jax.update_mask_mean(
        arcl_jax.update_mask_mean(None, masks[:2]), masks[2:], np.array([1, 1, 1, 1, 0])
    )
    np.testing.assert_allclose(mean.mask, masks[:6].mean(0), rtol=1e-6)


def test_nan_attention_does_not_pass_for_a_mask():
    assert np.isnan(arcl_jax.image_masks(ATTENTION * np.nan)[..., 1:]).all()


def test_drift_by_hand():
    assert arcl_jax.attention_drift(
        np.array([[3.0, 5], [1, 0]]), np.array([[3.0, 4], [1, 0]])
    ) == pytest.approx(10)


@pytest.mark.parametrize(
    "options", [{"reading": "ours"}, {"kind": "deep"}, {"rule": "otsu"}, {"regions": "random"}]
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        arcl_jax.image_masks(ATTENTION, **options)
