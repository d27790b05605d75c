"""The property that pins each closed-form rival, against scikit-learn and SciPy."""

import jax
import numpy as np
import pytest
from scipy import linalg, special
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge

import clvit
from clvit.config import load_config
from clvit.config.loading import overridden
from clvit.errors import UserError
from clvit.heads import HEADS, anacp, fecam, random_features, ranpac, ridge
from tests.helpers import of_width
from tests.small_models import recall, small_model, write_digits

RNG = np.random.default_rng(0)
WIDTH, LABELS = 8, np.tile(range(5), 20)
CENTRES = 2 * RNG.normal(size=(5, WIDTH))
INPUTS, TEST = (CENTRES[LABELS] + RNG.normal(size=(100, WIDTH)) for _ in range(2))
RIVALS = ("simplecil", "ranpac", "fecam", "anacp")


def make(name, **overrides):
    small = {"ranpac.units": "41", "ranpac.ridge": "3", "anacp.units": "40", "anacp.ridge": "1"}
    config = overridden(load_config(name), small | overrides)
    return HEADS[config.head](config, of_width(WIDTH))


def learned(head, tasks=([0, 1], [2, 3, 4])):
    kept = None
    for classes in tasks:
        own = np.isin(LABELS, classes)
        kept = head.add(kept, head.inputs(INPUTS[own]), LABELS[own])
    return kept, head.fit(kept, {}, len(tasks) - 1)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("name", RIVALS)
def test_the_answers_are_right_and_the_same_for_any_split_into_tasks(name):
    head = make(name)
    one, other = (
        head.logits(learned(head, own)[1], TEST) for own in ([range(5)], [[4, 1], [0], [3, 2]])
    )
    np.testing.assert_allclose(one, other, atol=1e-4)
    assert np.mean(one.argmax(axis=1) == LABELS) > 0.9


@pytest.mark.parametrize("name", RIVALS)
def test_served_columns_give_the_same_logits_in_jax_and_for_an_image_alone(name):
    head = make(name)
    fitted = learned(head)[1]
    served, right = head.served(fitted, [3, 0], 2), head.logits(fitted, TEST)[:1, [3, 0]] / 2
    np.testing.assert_allclose(head.logits(served, TEST[:1]), right, atol=1e-4)
    np.testing.assert_allclose(jax.jit(head.logits)(served, TEST[:1]), right, atol=1e-4)


@pytest.mark.parametrize("name", RIVALS)
def test_a_dropped_class_leaves_the_others_their_answers(name):
    head = make(name)
    fitted = head.fit(head.drop(learned(head)[0], 4), {}, 0)
    answers = head.logits(head.served(fitted, range(4), 1), TEST).argmax(axis=1)
    assert np.mean((answers == LABELS)[LABELS < 4]) > 0.9


@pytest.mark.parametrize("name", RIVALS)
def test_one_image_a_class_is_enough(name):
    head, kept = make(name, **{"ranpac.ridge": "0"}), None
    for label in range(5):
        kept = head.add(kept, head.inputs(INPUTS[[label]]), LABELS[[label]])
        logits = head.logits(head.fit(kept, {}, label), TEST)
        assert logits.shape == (100, label + 1) and np.isfinite(logits).all()


def test_simplecil_normalises_the_means_and_not_the_features():
    head, means = make("simplecil"), [INPUTS[k == LABELS].mean(axis=0) for k in range(5)]
    cosines = head.logits(learned(head)[1], unit(TEST))
    np.testing.assert_allclose(cosines, 1 - cdist(TEST, means, "cosine"), atol=1e-6)


@pytest.mark.parametrize("units", [1, 2, 7, 8])
def test_the_packed_solve_is_the_dense_one(units):
    hidden, right = RNG.normal(size=(5, units)), RNG.normal(size=(units, 3))
    found = ridge.solve(ridge.with_rows(ridge.no_rows(units), hidden), right, 0.5)
    np.testing.assert_allclose((hidden.T @ hidden + 0.5 * np.eye(units)) @ found, right)


def test_ranpac_ends_as_one_ridge_fit_on_all_the_data(monkeypatch):
    monkeypatch.setattr(random_features, "_ROWS_AT_ONCE", 17)
    head = make("ranpac")
    fitted = learned(head)[1]
    train, test = (np.maximum(rows @ fitted["projection"], 0) for rows in (INPUTS, TEST))
    right = Ridge(3, fit_intercept=False).fit(train, np.eye(5)[LABELS]).predict(test)
    np.testing.assert_allclose(head.logits(fitted, TEST), right, atol=1e-5)


def test_ranpac_chooses_the_ridge_that_errs_least_on_a_fifth():
    hidden = np.maximum(INPUTS @ np.random.default_rng(1).normal(size=(WIDTH, 90)), 0)

    def error(alpha):
        fit = Ridge(alpha, fit_intercept=False, solver="svd").fit(
            hidden[:80], np.eye(5)[LABELS[:80]]
        )
        return np.square(fit.predict(hidden[80:]) - np.eye(5)[LABELS[80:]]).sum()

    best = min(10.0 ** np.arange(-8, 9), key=error)
    assert ranpac.best_ridge(hidden, LABELS) == best and 1e-8 < best < 1e8


def test_ranpac_bears_the_least_ridge_with_fewer_images_than_units():
    head = make("ranpac", **{"ranpac.units": "300", "ranpac.ridge": "1e-8"})
    fitted = head.fit(head.add(None, 1e3 * INPUTS, LABELS), {}, 0)
    assert (head.logits(fitted, 1e3 * INPUTS).argmax(axis=1) == LABELS).all()


def test_heads_with_other_random_layers_are_not_merged():
    head, other = make("ranpac"), make("ranpac", seed="1")
    with pytest.raises(UserError, match="same seed"):
        head.merge(learned(head)[0], learned(other)[0], np.arange(5))


def test_fecams_correlation_by_hand():
    scatter = np.array([[1.0, 0.5], [0.5, 3.0]])  # It shrinks to [[3, 2], [2, 5]].
    for scale in (1, 7):
        found = fecam.correlation(scale * scatter, shrinkage=1, off_diagonal=3)
        np.testing.assert_allclose(found, [[1, 2 / 15**0.5], [2 / 15**0.5, 1]])


def test_fecam_scores_the_mahalanobis_distance_of_unit_features(monkeypatch):
    monkeypatch.setattr(fecam, "_CLASSES_AT_ONCE", 2)
    head = make("fecam")
    logits = head.logits(learned(head)[1], TEST)
    for label in range(5):
        own = unit(INPUTS[label == LABELS])
        inverse = np.linalg.inv(fecam.correlation(np.cov(own.T), 1, 0))
        distances = cdist(unit(TEST), [own.mean(axis=0)], "mahalanobis", VI=inverse)[:, 0]
        np.testing.assert_allclose(-logits[:, label], distances**2, rtol=1e-4)


def test_anacps_targets_by_hand():
    # Whitened, the centred means are ±(1.5, 0), with a singular value of 1.5√2.
    found = anacp.targets(np.array([[3.0, 1], [-3, 1]]), np.diag([4.0, 9]))
    reach = (1.5 + 0.5**0.5) / 2
    np.testing.assert_allclose(found, unit(np.array([[reach, 1], [-reach, 1]])))


def test_anacps_layers_are_ridge_fits_of_all_images_onto_their_targets():
    kept, fitted = learned(make("anacp"))
    inputs = unit(INPUTS)
    means = np.array([inputs[label == LABELS].mean(axis=0) for label in range(5)])
    covariance = np.cov((inputs - means[LABELS]).T, ddof=5) + 1e-4 * np.eye(WIDTH)
    goals = anacp.targets(means, covariance)
    for layer in kept["layers"]:
        x = inputs @ fitted[f"projection{layer}"]
        right = Ridge(1, fit_intercept=False).fit(
            x * (1 + special.erf(x / 2**0.5)) / 2, goals[LABELS]
        )
        np.testing.assert_allclose(fitted[f"contrast{layer}"], right.coef_.T, atol=1e-6)
    assert linalg.norm(fitted["projection0"] - fitted["projection1"]) > 1


@pytest.mark.parametrize("name", ["ranpac", "fecam", "anacp", "wide"])
def test_a_users_model_learns_merges_and_reopens_under_it(name, tmp_path):
    model = small_model(f"head={name}", "ranpac.units=64", "anacp.units=64", "wide.units=64")
    for names in ("01", "46"):
        model.learn(write_digits(tmp_path / names, dict.fromkeys(names, 10)))
    model.merge("0", "6", into="round")
    model.save(tmp_path / "model")
    test = write_digits(tmp_path / "test", {"4": 10}, start=50)
    assert recall(clvit.load(tmp_path / "model"), test, "4") == recall(model, test, "4") >= 0.5
