import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics.pairwise import cosine_similarity

from clvit.heads import refinement, statistics

RNG = np.random.default_rng(0)
BY_CLASS = (RNG.normal(0, 2, (3, 1, 5)) + RNG.normal(size=(3, 40, 5))) @ RNG.normal(size=(5, 5))
FEATURES, LABELS = BY_CLASS.reshape(-1, 5), np.repeat(range(3), 40)
MEANS = np.stack([*map(statistics.class_mean, BY_CLASS)])


def logits(head):
    return FEATURES @ head["kernel"] + head["bias"]


def test_the_discriminant_is_scikit_learns():
    head = statistics.discriminant(
        MEANS, sum(map(statistics.scatter, BY_CLASS)), np.full(3, 40), 0.1
    )
    theirs = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1).fit(FEATURES, LABELS)
    # It divides the scatter by n where we take n - classes, and it adds the log prior.
    np.testing.assert_allclose(
        logits(head) * 120 / 117, theirs.decision_function(FEATURES) + np.log(3)
    )


def test_one_image_a_class_gives_the_nearest_mean():
    head = statistics.discriminant(MEANS, np.zeros((5, 5)), np.ones(3, int), 0.1)
    distances = np.linalg.norm(FEATURES[:, None] - MEANS, axis=-1)
    np.testing.assert_array_equal(logits(head).argmax(1), distances.argmin(1))
    np.testing.assert_allclose(statistics.covariance_factor(FEATURES[:1]), 0.01 * np.eye(5))


def test_the_class_mean_head_goes_by_cosine():
    np.testing.assert_array_equal(
        logits(statistics.nearest_mean(MEANS)).argmax(1),
        cosine_similarity(FEATURES, MEANS).argmax(1),
    )


def test_covariance_factor():
    factor = statistics.covariance_factor(BY_CLASS[0])
    np.testing.assert_allclose(factor @ factor.T, np.cov(BY_CLASS[0].T) + 1e-4 * np.eye(5))


def test_refinement_mends_a_head_that_favours_the_newest_class():
    biased = {"kernel": np.zeros((5, 4), "f4"), "bias": np.float32([0, 0, 0.3, 0])}
    factors = [*map(statistics.covariance_factor, BY_CLASS)]
    head = refinement.refine(biased, MEANS, factors, epochs=20, temperature=1.0, seed=0)
    assert (logits(biased)[:, :3].argmax(1) == LABELS).mean() == pytest.approx(1 / 3)
    assert (logits(head)[:, :3].argmax(1) == LABELS).mean() > 0.8
    assert not head["kernel"][:, 3].any()  # The unseen class takes no part.
