"""The audit's, the discovery's and the charts' arithmetic, on arrays."""

import collections

import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.datasets import load_digits
from sklearn.metrics import confusion_matrix

from clvit.classifier.scores import Scores
from clvit.review import charts, grouping, suspects
from clvit.review.left_out import Gaussians


def blobs(rng, sizes, width=24, spread=0.35):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    centres = rng.standard_normal((len(sizes), width))
    return centres[labels] + spread * rng.standard_normal((len(labels), width)), labels


@pytest.mark.parametrize("seed", range(4))
def test_distances_equal_those_of_a_fit_without_the_image(seed):
    rng = np.random.default_rng(seed)
    features, labels = blobs(rng, [1, *rng.integers(2, 9, 3)], width=int(rng.integers(3, 40)))
    fitted = Gaussians.fit(features, labels, 4)
    found = fitted.distances(features, labels, np.ones(len(labels), bool))

    def scatter(kept):
        parts = [features[kept & (labels == k)] for k in np.unique(labels[kept])]
        return sum(len(part) * np.cov(part.T, bias=True) for part in parts if len(part) > 1)

    everything = np.linalg.inv(fitted.whitening @ fitted.whitening.T)
    sphere = everything - fitted.weight * scatter(labels >= 0)  # The shrinkage stays as it is.
    np.testing.assert_allclose(sphere, sphere[0, 0] * np.eye(len(sphere)), atol=1e-10)
    for image in range(len(labels)):
        kept = np.arange(len(labels)) != image
        inverse = np.linalg.inv(sphere + fitted.weight * scatter(kept))
        for label in range(4):
            peers = features[kept & (labels == label)]
            if not len(peers):
                assert found[image, label] == np.inf
                continue
            gap = features[image] - peers.mean(axis=0)
            assert found[image, label] == pytest.approx(gap @ inverse @ gap / (1 + 1 / len(peers)))


def test_flipped_digits_come_first_with_their_true_class():
    rng, (features, truth) = np.random.default_rng(0), load_digits(return_X_y=True)
    flipped, labels = rng.choice(len(truth), 90, replace=False), truth.copy()
    labels[flipped] = (truth[flipped] + rng.integers(1, 10, 90)) % 10
    found = suspects.judge(features, labels)
    assert np.isin(np.argsort(-found.odds)[:90], flipped).mean() > 0.88
    assert found.is_mislabelled[flipped].mean() > 0.95
    assert (found.answers[flipped] == truth[flipped]).mean() > 0.9


def test_a_stranger_is_an_outlier_and_a_lone_image_is_not_judged():
    rng = np.random.default_rng(0)
    features, labels = blobs(rng, [30, 30, 3, 1])
    features[5] = rng.standard_normal(24)
    found = suspects.judge(features, labels)
    assert found.strangeness[:-1].argmax() == 5 and found.is_outlier[5]
    assert found.is_outlier[:-1].sum() <= 2
    assert np.flatnonzero(np.isnan(found.odds)).tolist() == [63]
    assert set(np.flatnonzero(found.is_mislabelled)) <= {5}


def test_one_class_and_equal_features_give_no_doubts():
    features, labels = blobs(np.random.default_rng(0), [20])
    assert not suspects.judge(features, labels).is_mislabelled.any()
    found = suspects.judge(np.ones((6, 4)), np.arange(6) % 2)
    assert not found.is_mislabelled.any() and not found.is_outlier.any()


def scores_of(classes, rng):
    """Most mistakes are among classes that are equal modulo 50."""
    truth = np.repeat(np.arange(classes), 12)
    shifts = rng.choice([0, 50, 100, 1], len(truth), p=[0.7, 0.18, 0.1, 0.02])
    names = [f"class {k}" for k in range(classes)]
    return Scores(names, truth, (truth + shifts) % classes, rng.uniform(0.2, 1, len(truth)))


@pytest.mark.parametrize("classes", [7, 500])
def test_the_blocks_hold_the_confusion_matrix(classes):
    scores = scores_of(classes, np.random.default_rng(0))
    expected, inside = confusion_matrix(scores.truth, scores.answers), 0
    seen = collections.Counter()
    for block in charts.matrix(scores)["blocks"]:
        own = [scores.classes.index(name) for name in block["names"]]
        cells = np.array([[cell.images for cell in row["cells"]] for row in block["rows"]])
        np.testing.assert_array_equal(cells, expected[np.ix_(own, own)])
        rests = [row["rest"].images for row in block["rows"]]
        np.testing.assert_array_equal(cells.sum(axis=1) + rests, expected[own].sum(axis=1))
        assert len(own) <= charts.BLOCK
        inside += cells.sum() - cells.trace()
        seen.update(own)
    assert seen == dict.fromkeys(range(classes), 1)
    assert inside > 0.9 * (expected.sum() - expected.trace())


def test_reliability_agrees_with_scikit_learn():
    scores = scores_of(30, np.random.default_rng(0))
    expected = calibration_curve(scores.truth == scores.answers, scores.confidence, n_bins=10)
    bins = charts.reliability(scores)
    found = [[one[name] for one in bins] for name in ("accuracy", "confidence")]
    np.testing.assert_allclose(found, expected)
    assert all(one["low"] < one["accuracy"] < one["high"] for one in bins)


@pytest.mark.parametrize("most_linked", [4000, 60])
def test_a_new_class_is_found_whole_though_half_of_it_passes(most_linked, monkeypatch):
    monkeypatch.setattr(grouping, "MOST_LINKED", most_linked)
    features, labels = blobs(np.random.default_rng(0), [40, 40, 40, 12, 30])
    is_unknown = np.arange(len(labels)) % np.where(labels < 3, 10, 2) == 0
    expected = np.array([grouping.NONE] * 3 + [1, 0])[labels]
    np.testing.assert_array_equal(grouping.candidates(features, is_unknown), expected)
    np.testing.assert_array_equal(
        grouping.candidates(features, is_unknown, 1), expected.clip(max=0)
    )


@pytest.mark.parametrize("count", [None, 1, 5])
@pytest.mark.parametrize("images", [1, 2, 4, 9])
def test_few_or_equal_images_can_be_grouped(images, count):
    features, everything = np.ones((images, 4)), np.ones(images, bool)
    assert (grouping.candidates(features, ~everything, count) == grouping.NONE).all()
    found = grouping.candidates(features, everything, count)
    assert (found != grouping.NONE).all() == (images >= grouping.FEWEST or bool(count))


def test_one_far_wrong_label_does_not_hide_itself():
    labels = np.repeat(np.arange(4), 20)
    features = np.random.default_rng(0).standard_normal((80, 6))
    features[:, 0] += np.array([0, 12, 300, 600])[labels]
    labels[[0, 79]] = 1
    assert np.flatnonzero(suspects.judge(features, labels).is_mislabelled).tolist() == [0, 79]
