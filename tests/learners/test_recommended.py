"""Averaged weights, drift compensation, the fitted shrinkage and the head start."""

import functools

import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal
from sklearn.linear_model import Ridge

from clvit.config import checks
from clvit.errors import UserError
from clvit.heads import carrying, refined, statistics
from clvit.heads.discriminant import discriminant, likeliest_shrinkage, precision
from clvit.learners.task_heads import running_average
from clvit.runs import experiment
from clvit.runs.plan import make_plan
from clvit.training.checkpoints import Checkpoints
from tests.helpers import TINY_VIT, dying_after_save, same, tiny_config

ALL = (
    "head=discriminant",
    "other_heads=refined",
    "heads.carry=true",
    "heads.carry_ridge=2",
    "heads.fit_shrinkage=true",
    "average.floor=0.4",
    "train.head_start=discriminant",
    "measure.refit=true",
)


def statistics_of(features, labels):
    return statistics.added(statistics.empty(features.shape[1], True), features, labels)


@pytest.mark.parametrize(
    ("floor", "expected"), [(0, [12, 6, 6, 5]), (0.5, [12, 6, 6, 4]), (1, [12, 0, 6, 2])]
)
def test_the_average_by_hand(floor, expected):
    average = {"w": 99.0}
    for count, (newest, right) in enumerate(zip([12, 0, 6, 2], expected, strict=True), start=1):
        average = running_average(average, {"w": newest}, count, floor)
        assert average["w"] == pytest.approx(right)


def test_the_map_is_ridge_regression_of_the_moves():
    before, after = np.random.default_rng(0).normal(3, 2, (2, 30, 6))
    move = carrying.fit_map(before, after, ridge=0.5)
    theirs = Ridge(alpha=0.5 * 30 * before.var(axis=0).mean()).fit(before, after - before)
    np.testing.assert_allclose(move.matrix, np.eye(6) + theirs.coef_.T)
    np.testing.assert_allclose(move.shift, theirs.intercept_)


def test_one_image_gives_a_shift():
    move = carrying.fit_map(np.array([[1.0, 2.0]]), np.array([[2.0, 0.0]]))
    np.testing.assert_equal(tuple(move), (np.eye(2), [1, -2]))


@pytest.mark.parametrize("seed", range(3))
def test_drift_compensated_statistics_are_those_of_the_moved_images(seed):
    rng = np.random.default_rng(seed)
    (old, new), labels = rng.normal(size=(2, 40, 4)), np.repeat([0, 2], 20)  # Class 1 is gone.
    matrix, shift = rng.normal(size=(4, 4)), rng.normal(size=4)
    move, moved = carrying.fit_map(new, new @ matrix + shift, ridge=1e-12), old @ matrix + shift
    kept = carrying.carried(statistics_of(old, labels), move)
    for name, right in statistics_of(moved, labels).items():
        np.testing.assert_allclose(kept[name], right)
    np.testing.assert_allclose(
        refined.mapped_factor(refined.covariance_factor(old), move),
        refined.covariance_factor(moved),
        atol=1e-8,
    )


@pytest.mark.parametrize("count", [20, 60, 600])
def test_the_fitted_shrinkage_is_near_the_best_for_unseen_images(count):
    rng = np.random.default_rng(count)
    seen, unseen = np.split(rng.normal(size=(count + 3000, 40)) / np.arange(1, 41) ** 0.7, [count])
    covariance = seen.T @ seen / count

    def likelihood(shrinkage):
        sphere = np.trace(covariance) / 40 * np.eye(40)
        shrunk = (1 - shrinkage) * covariance + shrinkage * sphere
        return multivariate_normal(cov=shrunk).logpdf(unseen).mean()

    best = max(map(likelihood, np.geomspace(1e-3, 1, 30)))
    assert likelihood(likeliest_shrinkage(covariance, count)) > best - 0.2


@pytest.fixture(scope="module", params=["seq_ft", pytest.param("arcl", marks=pytest.mark.slow)])
def options(request):
    return f"method={request.param}", *ALL


def kernel(params):
    return params["encoder"]["block0"]["qkv_kernel"]


def test_training_goes_on_from_its_own_weights_and_the_average_is_served(runner, options):
    results, workdir, starts = runner(TINY_VIT, *options)
    final = Checkpoints(workdir).restore()[1]
    first, second = (kernel(starts[task, "train"]["params"]) for task in (1, 2))
    third = kernel(final["unaveraged"])
    assert not same(first, second) and not same(second, third)
    np.testing.assert_allclose(
        kernel(final["params"]), 0.3 * first + 0.3 * second + 0.4 * third, atol=1e-6
    )
    assert not {"averaged", "features_before", "memory"} & final.keys()
    assert results["stored_images"] == 0


def test_the_average_weighs_uneven_tasks_by_their_images(runner):
    uneven = "average.floor=0", "average.by_images=true", "data.task_sizes=4,2"
    _, workdir, starts = runner(TINY_VIT, "method=seq_ft", *ALL, *uneven)
    final = Checkpoints(workdir).restore()[1]
    counts = final["statistics"]["discriminant"]["counts"]
    weights = [kernel(starts[1, "train"]["params"]), kernel(final["unaveraged"])]
    right = np.average(weights, axis=0, weights=[counts[:4].sum(), counts[4:].sum()])
    np.testing.assert_allclose(kernel(final["params"]), right, atol=1e-6)
    assert not np.allclose(right, np.mean(weights, axis=0), atol=1e-5)


@pytest.mark.slow
def test_drift_compensation_brings_old_means_nearer_to_the_truth(runner):
    def error(*more):
        overrides = "method=seq_ft", *ALL, *more
        final = Checkpoints(runner(TINY_VIT, *overrides)[1]).restore()[1]
        plan = make_plan(tiny_config(*overrides, spec=TINY_VIT))
        evaluator, old = plan.setup.evaluator, plan.dataset.train.of_classes(range(4))
        features = evaluator.collect(evaluator.embed, (final["params"],), old)
        truth = statistics_of(features, old.labels)["means"]
        return np.linalg.norm(final["statistics"]["discriminant"]["means"][:4] - truth)

    assert error() < error("heads.carry=false")


def test_a_run_carries_the_means_by_the_served_models_change(runner):
    overrides = "method=seq_ft", *ALL
    _, workdir, starts = runner(TINY_VIT, *overrides)
    start, final = starts[2, "train"], Checkpoints(workdir).restore()[1]
    plan = make_plan(tiny_config(*overrides, spec=TINY_VIT))
    evaluator, images = plan.setup.evaluator, plan.dataset.train.of_classes(range(4, 6))
    served = unflatten_dict(flatten_dict(start["params"]) | flatten_dict(start["averaged"]))
    before, after = (
        evaluator.collect(evaluator.embed, (params,), images)
        for params in (served, final["params"])
    )
    ridge = Ridge(alpha=2 * len(before) * before.var(axis=0).mean()).fit(before, after - before)
    means = start["statistics"]["discriminant"]["means"]
    np.testing.assert_allclose(
        final["statistics"]["discriminant"]["means"][:4], means + ridge.predict(means), atol=1e-4
    )


def test_the_refitted_head_has_the_true_means_and_changes_nothing(runner):
    overrides = "method=seq_ft", *ALL, "head=class_mean"
    results, workdir, _ = runner(TINY_VIT, *overrides)
    final = Checkpoints(workdir).restore()[1]
    plan = make_plan(tiny_config(*overrides, spec=TINY_VIT))
    evaluator, train, test = plan.setup.evaluator, plan.dataset.train, plan.dataset.test
    known, asked = (
        evaluator.collect(evaluator.embed, (final["params"],), e) for e in (train, test)
    )
    truth = statistics_of(known, train.labels)["means"]
    answers = cdist(asked, truth, "cosine").argmin(axis=1)
    refitted = results["other_heads"]["refitted"]["last_accuracy"]
    assert refitted == pytest.approx(100 * np.mean(answers == test.labels))
    assert not np.allclose(final["statistics"]["class_mean"]["means"], truth, atol=1e-3)


def test_the_slot_starts_as_the_discriminant_of_the_untrained_features(runner):
    overrides = "method=seq_ft", *ALL
    params = runner(TINY_VIT, *overrides)[2][0, "train"]["params"]
    plan = make_plan(tiny_config(*overrides, spec=TINY_VIT))
    images = plan.dataset.train.of_classes(range(2))
    features = plan.setup.evaluator.collect(plan.setup.evaluator.embed, (params,), images)
    kept = statistics_of(features, images.labels)
    for name, right in discriminant(kept, precision(kept, 0.1, True)).items():
        np.testing.assert_allclose(params["slot"][name], right, rtol=1e-4)


def test_a_lone_class_trains_against_the_discriminant_of_all_classes(runner):
    overrides = "method=seq_ft", *ALL, "train.lone_class=true", "data.task_sizes=1,4,1"
    _, workdir, starts = runner(TINY_VIT, *overrides)
    assert (0, "train") not in starts  # The first class has nothing to compete with.
    start, final = starts[2, "train"], Checkpoints(workdir).restore()[1]
    plan = make_plan(tiny_config(*overrides, spec=TINY_VIT))
    evaluator, images = plan.setup.evaluator, plan.dataset.train.of_classes([5])
    served = unflatten_dict(flatten_dict(start["params"]) | flatten_dict(start["averaged"]))
    features = evaluator.collect(evaluator.embed, (served,), images)
    kept = statistics.added(start["statistics"]["discriminant"], features, images.labels)
    for name, right in discriminant(kept, precision(kept, 0.1, True)).items():
        np.testing.assert_allclose(start["params"]["slot"][name][..., :6], right, rtol=1e-4)
    assert not same(kernel(start["params"]), kernel(final["unaveraged"]))


@pytest.mark.slow
def test_resuming_inside_a_task_is_exact(runner, options, tmp_path):
    config = functools.partial(tiny_config, *options, spec=TINY_VIT)

    with dying_after_save(2, 2):
        experiment.run(config("checkpoint_seconds=0"), tmp_path)
    assert experiment.run(config(), tmp_path)["resumes"] == 1
    whole = runner(TINY_VIT, *options)[1]
    np.testing.assert_equal(*(Checkpoints(folder).restore()[1] for folder in (tmp_path, whole)))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("method=dytox", "Set train.head_start=random"),
        ("train.lone_class=true head=class_mean", "earlier classes' statistics"),
        ("train.lone_class=true train.head_start=random", "earlier classes' statistics"),
        ("average.floor=1.5", "from 0 to 1"),
        ("measure.refit=true head=refined", "closed-form head"),
    ],
)
def test_what_cannot_apply_is_refused(override, message):
    with pytest.raises(UserError, match=message):
        checks.check(tiny_config(*override.split(), spec="recommended"))


def test_the_head_start_needs_no_kept_covariance(runner):
    plain, kept = (
        runner(TINY_VIT, "method=seq_ft", *ALL, *more)[2] for more in (["head=class_mean"], [])
    )
    assert same(*(starts[0, "train"]["params"]["slot"] for starts in (plain, kept)))


def test_the_cpu_variant_has_arcls_protocol():
    ours, arcl = (tiny_config(spec=f"{name}:cpu") for name in ("recommended", "arcl_cifar"))
    assert (ours.data, ours.model, ours.train.epochs) == (arcl.data, arcl.model, arcl.train.epochs)


def test_embedding_the_old_images_again_gives_the_refitted_head(runner):
    carried, again = (runner(TINY_VIT, *ALL, *own)[0] for own in ((), ("heads.embed_again=true",)))
    assert again["accuracy_matrix"] == again["other_heads"]["refitted"]["accuracy_matrix"]
    assert (carried["stored_images"], again["stored_images"]) == (0, sum(again["train_counts"]))
