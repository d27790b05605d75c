"""The mathematics of the rivals that train a pretrained ViT, away from any run."""

import jax
import numpy as np
import optax
import pytest
from scipy.special import log_softmax
from sklearn.decomposition import PCA

from clvit.config import default_config
from clvit.heads import gaussian_training
from clvit.heads.aligned import Aligned, scaled_by_age
from clvit.learners.optimizers import SGD, Clipped, Schedule
from clvit.learners.rivals import inflora, ranks
from clvit.learners.rivals.coda_prompt import orthonormal_to
from tests.helpers import of_width, same


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_sgd_has_momentum_an_l2_term_and_a_faster_head():
    params = {"encoder/w": np.float32(2), "slot/bias": np.float32(2)}
    optimizer, grads = SGD(0.5, head_factor=10)(0.1), dict.fromkeys(params, np.float32(3))
    first, state = optimizer.update(grads, optimizer.init(params), params)
    second, _ = optimizer.update(grads, state, params)
    assert [*first.values()] == pytest.approx([-0.4, -4])
    assert [*second.values()] == pytest.approx([-0.76, -7.6])


def test_clipping_comes_before_the_optimiser():
    optimizer, grads = Clipped(optax.sgd, 1.0)(0.1), np.float32([3, 4])
    np.testing.assert_allclose(optimizer.update(grads, optimizer.init(grads))[0], [-0.06, -0.08])


def test_the_published_schedules():
    assert [*map(Schedule("late_step", 1, 20), (0, 17.9, 18))] == [1, 1, 0.1]
    coda = [*map(Schedule("coda", 1, 3), (0.9, 1, 2.5))]
    assert coda == pytest.approx([1, 0.71264, 0.01571], abs=1e-5)


def test_the_alignment_loss_divides_by_the_mean_norm_of_the_tasks_and_ignores_scale(rng):
    head = {"kernel": rng.normal(size=(4, 7)), "bias": rng.normal(size=7)}
    features, labels, members = rng.normal(size=(3, 4)), np.array([0, 4, 2]), np.zeros((7, 7), bool)
    members[0, :2] = members[1, 2:5] = True
    logits = (features @ head["kernel"] + head["bias"])[:, :5]
    norm = (np.linalg.norm(logits[:, :2], axis=1) + np.linalg.norm(logits[:, 2:], axis=1)) / 2
    expected = -log_softmax(logits / (0.1 * norm[:, None]), axis=1)[range(3), labels].mean()
    loss = jax.jit(
        lambda head: gaussian_training.alignment_loss(head, features, labels, members, 0.1, True)
    )
    for scale in (1, 37):
        assert loss({name: scale * leaf for name, leaf in head.items()}) == pytest.approx(
            expected, rel=1e-4
        )


def test_alignment_fixes_heads_that_were_trained_apart(rng):
    labels = np.repeat(range(4), 30)
    features = 4 * np.eye(4)[labels] + rng.normal(0, 0.3, (120, 4))
    # Each task tells its own two classes apart, and the second is far surer of itself.
    trained = {"kernel": 0.05 * np.eye(4, dtype="f4"), "bias": np.float32([0, 0, 0.5, 0.5])}
    head = Aligned(default_config(), of_width(4))
    first = head.add(None, features[:60], labels[:60])
    assert same(head.fit(first, trained, 0), trained)
    kept = head.add(first, features[40:], labels[40:])
    assert kept["tasks"].tolist() == [0, 0, 1, 1]
    assert (head.logits(trained, features).argmax(axis=1) == labels).mean() == 0.5
    assert (head.logits(head.fit(kept, trained, 1), features).argmax(axis=1) == labels).all()


def test_older_means_fade_more():
    found = scaled_by_age(np.ones((5, 1)), np.array([0, 0, 1, 2, 3]))[:, 0]
    np.testing.assert_allclose(found, [0.925, 0.925, 0.95, 0.975, 1])


def test_new_components_are_orthonormal_to_trained_ones(rng):
    earlier = rng.normal(size=(5, 8))
    new = orthonormal_to(earlier, 3, rng)
    np.testing.assert_allclose(new @ new.T, np.eye(3), atol=1e-12)
    np.testing.assert_allclose(new @ earlier.T, 0, atol=1e-12)


def test_inflora_takes_the_leading_singular_vectors_of_what_is_not_used(rng):
    tokens, used = rng.normal(size=(40, 8)), np.linalg.qr(rng.normal(size=(8, 3))).Q
    moment = tokens.T @ tokens / 40
    expected = np.linalg.svd(moment - used @ used.T @ moment).U[:, :5]
    found = inflora.leading(moment, used, 7)
    np.testing.assert_allclose(abs(expected.T @ found), np.eye(5, 7), atol=1e-9)
    assert not found[:, 5:].any()


@pytest.mark.parametrize(("energy", "axes"), [(0.03, [2]), (0.5, [2, 0]), (0.96, [2, 0, 1])])
def test_inflora_protects_the_fewest_directions_that_hold_the_energy(energy, axes):
    moment, used = np.diag([4.0, 2, 1, 0.5]), np.eye(4)[:, [2]]  # Of 21.25: 16, 4, 1 and 0.25.
    np.testing.assert_allclose(abs(inflora.extended(moment, used, energy)), np.eye(4)[:, axes])


def test_sorting_ranks_is_a_pca_of_their_output_that_keeps_their_product(rng):
    down, up = rng.normal(size=(3, 7)).astype("f4"), rng.normal(size=(7, 7)).astype("f4")
    inputs = 5 + rng.normal(size=(50, 3)) @ rng.normal(size=(3, 3))
    layer = ranks.by_energy(ranks.from_first_task(down, up), np.cov(inputs.T), 1)
    expected = PCA(3).fit(inputs @ down @ up)
    np.testing.assert_allclose(layer["energy"], [*expected.explained_variance_, *[0] * 4], 1e-4)
    np.testing.assert_allclose(abs(layer["up"] @ expected.components_.T), np.eye(7, 3), atol=1e-4)
    np.testing.assert_allclose(layer["down"] @ layer["up"], down @ up, atol=1e-4)


def kept_by_lowering_rho(energies, most):
    """The cut as its authors describe it."""
    shares = [np.cumsum(own) / own.sum() for own in energies]
    for step in range(1, 100_001):
        counts = [int(np.searchsorted(own, 1 - step * 1e-5, "right")) + 1 for own in shares]
        if sum(counts) <= most:
            break
    return counts


def test_cuts_follow_the_energy_and_the_ranks_always_fill_the_layer(rng):
    def trained():
        return rng.normal(size=(12, 12)).astype("f4")

    covariance = np.diag(0.5 ** np.arange(12))
    layer = ranks.by_energy(ranks.from_first_task(trained(), trained()), covariance, 1)
    for place in (2, 3, 4):
        energies = [layer["energy"][layer["owner"] == task] for task in range(1, place)]
        after, change = ranks.release_ranks(layer, place)
        free, *kept = np.bincount(after["owner"])
        assert kept == kept_by_lowering_rho(energies, 12 * (place - 1) // place)
        assert free >= 12 / place and free + sum(kept) == 12
        before = layer["down"] @ layer["up"]
        np.testing.assert_allclose(after["down"] @ after["up"], before + change, atol=1e-4)
        layer = ranks.by_energy(ranks.with_trained_down(after, trained()), covariance, place)
        np.testing.assert_allclose(layer["up"] @ layer["up"].T, np.eye(12), atol=1e-5)
