import numpy as np
import pytest
from scipy.linalg import sqrtm
from scipy.spatial.distance import cdist

from clvit.config import default_config
from clvit.heads import HEADS, statistics, whitening
from clvit.heads.discriminant import precision
from tests.helpers import of_width


def logits(name, inputs, labels, images):
    head = HEADS[name](default_config(), of_width(inputs.shape[1]))
    return head.logits(head.fit(head.add(None, inputs, labels), {}, 0), images)


def test_it_is_the_cosine_of_whitened_and_centred_features_from_above():
    rng, labels = np.random.default_rng(0), np.repeat(range(40), 2000)
    inputs = (rng.normal(size=(len(labels), 4)) + rng.normal(2, 4, (40, 4))[labels]) * [1, 2, 3, 4]
    kept = statistics.added(statistics.empty(4, has_scatter=True), inputs, labels)
    white, centre = sqrtm(precision(kept, 0.1)), kept["means"].mean(axis=0)
    images, means = (
        np.pad((rows - centre) @ white, ((0, 0), (0, 1)), constant_values=5)
        for rows in (inputs[::999], kept["means"])
    )
    found = (
        logits("cosine", inputs, labels, inputs[::999]) / np.linalg.norm(images, axis=1)[:, None]
    )
    np.testing.assert_allclose(found, 1 - cdist(images, means, "cosine"), atol=1e-4)


def test_the_spread_is_that_of_new_images():
    rng, scales = np.random.default_rng(0), np.geomspace(0.2, 3, 200)
    inputs, new = rng.normal(size=(2, 300, 200)) * scales
    kept = statistics.added(statistics.empty(200, has_scatter=True), inputs, np.arange(300) // 3)
    metric = whitening.metric(kept, 0.1)
    assert metric.spread == pytest.approx(((new @ metric.precision) * new).sum(1).mean(), rel=0.03)


def test_a_class_between_two_others_is_found():
    rng, labels = np.random.default_rng(0), np.repeat(range(3), 300)
    inputs, images = rng.normal(size=(2, 900, 30)) + 4 * np.eye(30)[:1] * labels[:, None]
    answers = logits("cosine", inputs, labels, images).argmax(axis=1)
    assert np.mean(answers[labels == 1] == 1) > 0.92  # At best 0.954, two deviations each way.
