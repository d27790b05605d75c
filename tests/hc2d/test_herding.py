import numpy as np
import pytest

from hc2d_jax import herd
from tests.helpers import golden


def test_matches_dytox():
    values = golden("dytox")
    np.testing.assert_array_equal(herd(values["herd_features"], 24), values["herd_indices"])


def test_identical_examples_still_fill_the_quota():
    assert herd(np.ones((5, 3)), 4).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("seed", range(3))
def test_a_smaller_quota_is_a_prefix(seed):
    features = np.random.default_rng(seed).normal(1, size=(30, 6))
    everything = herd(features, 99)
    assert sorted(everything) == list(range(30))
    np.testing.assert_array_equal(herd(features, 7), everything[:7])
