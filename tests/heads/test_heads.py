import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics.pairwise import cosine_similarity

from clvit.heads import gaussian_training, refined, statistics
from clvit.heads.class_mean import nearest_mean
from clvit.heads.discriminant import discriminant, precision

RNG = np.random.default_rng(0)
BY_CLASS = (RNG.normal(0, 2, (3, 1, 5)) + RNG.normal(size=(3, 40, 5))) @ RNG.normal(size=(5, 5))
FEATURES, LABELS = BY_CLASS.reshape(-1, 5), np.repeat(range(3), 40)
MEANS = BY_CLASS.mean(axis=1)
KEPT = statistics.added(statistics.empty(5, has_scatter=True), FEATURES, LABELS)


def logits(head):
    return FEATURES @ head["kernel"] + head["bias"]


def test_the_discriminant_is_scikit_learns():
    head = discriminant(KEPT, precision(KEPT, 0.1))
    theirs = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1).fit(FEATURES, LABELS)
    # It divides the scatter by n where we take n - classes, and it adds the log prior.
    np.testing.assert_allclose(
        logits(head) * 120 / 117, theirs.decision_function(FEATURES) + np.log(3)
    )


def test_one_image_a_class_gives_the_nearest_mean():
    kept = statistics.added(statistics.empty(5, has_scatter=True), MEANS, np.arange(3))
    head = discriminant(kept, precision(kept, 0.1))
    distances = np.linalg.norm(FEATURES[:, None] - MEANS, axis=-1)
    np.testing.assert_array_equal(logits(head).argmax(1), distances.argmin(1))
    np.testing.assert_allclose(refined.covariance_factor(FEATURES[:1]), 0.01 * np.eye(5))


def test_the_class_mean_head_goes_by_cosine():
    np.testing.assert_array_equal(
        logits(nearest_mean(KEPT)).argmax(1),
        cosine_similarity(FEATURES, MEANS).argmax(1),
    )


@pytest.mark.parametrize("seed", range(5))
def test_statistics_do_not_depend_on_how_the_images_came_and_went(seed):
    rng, kept = np.random.default_rng(seed), statistics.empty(5, has_scatter=True)
    strays, stray_labels = rng.normal(size=(6, 5)), rng.integers(3, size=6)
    kept = statistics.added(kept, strays, stray_labels)
    split_labels = np.where((LABELS == 1) & (rng.random(120) < 0.5), 3, LABELS)
    for part in np.array_split(rng.permutation(120), 7):
        kept = statistics.added(kept, FEATURES[part], split_labels[part])
    kept = statistics.merged(statistics.added(kept, strays, stray_labels, sign=-1), 3, 1)
    deviations = FEATURES - MEANS[LABELS]
    np.testing.assert_allclose(kept["scatter"], deviations.T @ deviations)
    np.testing.assert_allclose(kept["means"][:3], MEANS)
    assert (kept["counts"].tolist(), kept["degrees"]) == ([40, 40, 40, 0], 117)


def test_a_covariance_factor_takes_more_images():
    first, second = BY_CLASS[0, :9], BY_CLASS[0, 9:]
    earlier = 9, first.mean(axis=0), refined.covariance_factor(first)
    factor = refined.covariance_factor(second, earlier)
    np.testing.assert_allclose(factor @ factor.T, np.cov(BY_CLASS[0].T) + 1e-4 * np.eye(5))


def test_a_stored_triangle_gives_its_factor():
    factor = refined.covariance_factor(BY_CLASS[0]).astype(np.float32)
    factors = refined.Factors(dict.fromkeys(("10", "2"), factor[np.tril_indices(5)]))
    assert [*factors] == [2, 10] and all(np.array_equal(own, factor) for own in factors.values())


def test_no_step_of_a_grouped_refinement_has_more_columns_than_a_group(monkeypatch):
    step, widths = gaussian_training._refine_step, []

    def spy(carry, *rest):
        widths.append(len(carry[0]["bias"]))
        return step(carry, *rest)

    monkeypatch.setattr(gaussian_training, "_refine_step", spy)
    head = {"kernel": np.zeros((11, 11), "f4"), "bias": np.zeros(11, "f4")}
    factors = dict.fromkeys(range(11), 0.01 * np.eye(11))
    fitted = gaussian_training.refine(
        head, np.eye(11), factors, 3, temperature=1.0, seed=0, group=4
    )
    assert widths == [4] * 3 * 11 and not head["kernel"].any()
    assert fitted["kernel"].argmax(axis=0).tolist() == [*range(11)]


@pytest.mark.parametrize("group", [0, 2])
def test_refinement_fixes_a_head_that_favours_the_newest_class(group):
    biased = {"kernel": np.zeros((5, 4), "f4"), "bias": np.float32([0, 0, 0.3, 0])}
    factors = dict(enumerate(map(refined.covariance_factor, BY_CLASS)))
    head = gaussian_training.refine(
        biased, MEANS, factors, 20, temperature=1.0, seed=0, group=group
    )
    assert (logits(biased)[:, :3].argmax(1) == LABELS).mean() == pytest.approx(1 / 3)
    assert (logits(head)[:, :3].argmax(1) == LABELS).mean() > 0.8
    assert not head["kernel"][:, 3].any()  # The unseen class takes no part.
