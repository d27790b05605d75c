"""The property that marks each rival which trains a ConViT from scratch."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression

import clvit
from clvit.classifier import saved
from clvit.data import streams, tasks
from clvit.errors import UserError
from clvit.learners import memory
from clvit.learners.distilling import soft_cross_entropy
from clvit.learners.rivals import bic, ewc, icarl, wa
from clvit.models.attention_maps import attention_maps
from clvit.models.families import convit_bank
from clvit.runs.plan import make_plan
from clvit.training.phase import stage_names
from tests.helpers import TINY, TINY_VIT, arrays_of, same, tiny_config
from tests.small_models import DIGITS, write_digits

RNG = np.random.default_rng(0)
CONTEXT = {"first": np.int32(3), "seen": np.int32(5)}
LIGHT = ("measure.drift=false", "train.epochs=1")


def planned(method, *overrides):
    plan = make_plan(tiny_config(f"method={method}", *LIGHT, *overrides))
    return plan.learner, tasks.cut(plan.dataset, plan.setup.task_sizes)


def logits(seen):
    return np.where(np.arange(6) < seen, RNG.normal(size=(4, 6)), -np.inf).astype(np.float32)


def test_distillation_is_at_rest_where_the_old_logits_agree():
    student, teacher = logits(5), logits(3)
    expected = -(softmax(teacher[:, :3] / 2, 1) * log_softmax(student[:, :3] / 2, 1)).sum(1)
    np.testing.assert_allclose(soft_cross_entropy(student, teacher, 2), expected, rtol=1e-5)
    student[:, :3] = teacher[:, :3] + 7
    gradient = jax.jit(jax.grad(lambda own: soft_cross_entropy(own, teacher, 2).sum()))(student)
    np.testing.assert_allclose(gradient, 0, atol=1e-6)


@pytest.mark.parametrize(
    ("method", "start", "own", "taught"),
    [("lwf", 3, 1, 3), ("icarl", 0, 1, 1), ("wa", 0, 0.4, 0.6), ("bic", 0, 0.4, 0.6)],
)
def test_the_losses_and_their_weights(method, start, own, taught):
    learner, _ = planned(method, "train.label_smoothing=0")
    student, teacher, labels = logits(5), logits(3), np.array([3, 4, 4, 3])
    batch = {"label": labels, "weight": np.ones(4, "f4"), "teacher_logits": teacher}
    cross_entropy = -log_softmax(student[:, start:5], 1)[range(4), labels - start].mean()
    expected = own * cross_entropy + taught * soft_cross_entropy(student, teacher, 2).mean()
    assert learner.objective(student, CONTEXT, batch)[0] == pytest.approx(float(expected), rel=1e-5)


def test_lwf_sends_the_old_columns_no_gradient_from_the_new_labels():
    learner, _ = planned("lwf")
    batch = {"label": np.array([3, 4, 4, 0]), "weight": np.ones(4, "f4")}
    gradient = jax.jit(jax.grad(learner.mean_loss))(logits(5), CONTEXT, batch)
    assert not gradient[:3, :3].any() and gradient[:, 3:5].all() and gradient[3, :3].all()


def test_ewcs_penalty_is_zero_at_the_anchor_and_pulls_by_the_importance():
    params, anchor, importance = ({"w": RNG.random((3, 2), "f4")} for _ in range(3))
    assert ewc.penalty(anchor, anchor, importance) == 0
    gradient = jax.jit(jax.grad(ewc.penalty))(params, anchor, importance)["w"]
    np.testing.assert_allclose(gradient, importance["w"] * (params["w"] - anchor["w"]), rtol=1e-5)


@pytest.mark.slow
def test_ewcs_importance_is_the_capped_squared_gradient_blended_by_classes(runner):
    # One batch holds a whole task, as the evaluation sees it.
    options = ("batch_size=36", "augment.padding=0", "augment.flip=false", "augment.policy=none")
    options += ("train.label_smoothing=0", "ewc.cap=0.001", "data.task_sizes=3,3")
    _, workdir, starts = runner(TINY, "method=ewc", *LIGHT, *options)
    learner, cut = planned("ewc", *options)

    def loss(params, batch, seen):
        shares = jax.nn.log_softmax(learner.logits(params, batch["image"], seen))
        return -shares[np.arange(36), batch["label"]].mean()

    def squares(task, params):
        batch = streams.load_batch(task.train, np.arange(36), learner.setup.evaluator.transform)
        gradient = jax.device_get(differentiate(params, batch, task.classes.stop))
        return jax.tree.map(lambda leaf: np.minimum(leaf**2, 0.001), gradient)

    differentiate, final = jax.jit(jax.grad(loss)), arrays_of(saved.load(workdir))
    first, second = map(squares, cut, (starts[1, "train"]["params"], final["params"]))
    expected = jax.tree.map(lambda old, new: (old + new) / 2, first, second)
    for name, leaf in expected["head"]["linear"].items():
        leaf[..., 3:] = second["head"]["linear"][name][..., 3:]
    assert first["head"]["linear"]["kernel"].max() == np.float32(0.001)
    for ours, theirs in zip(*map(jax.tree.leaves, (final["importance"], expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-2, atol=1e-9)


def test_icarl_normalises_before_and_after_averaging():
    rows = np.array([[10.0, 0], [0, 1], [0, -3]])
    means = icarl.unit_means(rows, np.array([0, 0, 1]), 3)
    np.testing.assert_allclose(means, [[0.5**0.5, 0.5**0.5], [0, -1], [0, 0]])


@pytest.mark.slow
def test_icarl_answers_with_the_nearest_exemplar_mean_and_trains_its_own_layer(runner):
    _, workdir, starts = runner(TINY, "method=icarl", *LIGHT)
    state, (learner, cut) = arrays_of(saved.load(workdir)), planned("icarl")
    evaluator, stored = learner.setup.evaluator, memory.examples_of(state["memory"])

    def unit(rows):
        return rows / np.linalg.norm(rows, axis=-1, keepdims=True)

    rows, tests = (
        unit(evaluator.collect(evaluator.embed, (state["params"],), examples))
        for examples in (stored, cut[0].test)
    )
    means = unit(np.stack([rows[stored.labels == label].mean(0) for label in range(6)]))
    nearest = np.linalg.norm(tests[:, None] - means, axis=2).argmin(1)
    linear = state["params"]["head"]["linear"]
    assert ((tests @ linear["kernel"] + linear["bias"]).argmax(1) == nearest).all()
    assert starts[1, "train"]["teacher"]["head"]["linear"]["bias"].all()  # The means have none.


def test_aligning_evens_the_mean_norms_once_and_spares_the_rest():
    linear = {"kernel": RNG.random((4, 6), "f4") * np.float32([1, 1, 1, 5, 9, 1]), "bias": 7}
    once = wa.align(range(3, 5), {"params": {"head": {"linear": linear}}})
    kernel, twice = (
        state["params"]["head"]["linear"]["kernel"] for state in (once, wa.align(range(3, 5), once))
    )
    norms, ratios = np.linalg.norm(kernel, axis=0), kernel / linear["kernel"]
    assert norms[3:5].mean() == pytest.approx(norms[:3].mean())
    assert (ratios[:, [0, 1, 2, 5]] == 1).all() and np.ptp(ratios[:, 3:5]) < 1e-6
    assert once["params"]["head"]["linear"]["bias"] == 7
    np.testing.assert_allclose(twice, kernel, rtol=1e-6)


def test_bics_fit_is_logistic_regression_for_one_old_and_one_new_class():
    labels = np.arange(200) % 2
    new = 3 + labels + RNG.normal(size=200)
    theirs = LogisticRegression(C=1e9, tol=1e-8).fit(new[:, None], labels)
    ours = bic.fit_correction(np.stack([0 * new, new], axis=1), labels, 1)
    assert ours == pytest.approx((theirs.coef_[0, 0], theirs.intercept_[0]), rel=1e-2)
    assert bic.fit_correction(np.stack([0 * new, -new], axis=1), labels, 1)[0] > 0


@pytest.mark.slow
def test_bic_corrects_only_the_new_columns_on_images_that_did_not_train(runner):
    options = ("memory.size=30", "bic.held_out=0.2")
    state = runner(TINY, "method=bic", *LIGHT, *options)[2][1, "train"]
    learner, (_, task, _) = planned("bic", *options)
    held, pool = learner.split(task, state)[0], learner.pool(task, state).examples
    assert np.bincount(held.labels).tolist() == [2] * 5
    assert len(pool) == learner.epoch_size(task) == 30 + 24 - 10
    assert not {*held.digests()} & {*pool.digests()}
    layers = (one["params"]["head"]["linear"] for one in (state, learner.learn(task)[-1](state)))
    before, after = (np.vstack([layer["kernel"], layer["bias"]]) for layer in layers)
    assert (before == after)[:, [0, 1, 2, 5]].all()
    scale = after[0, 3] / before[0, 3]
    np.testing.assert_allclose(after[:-1, 3:5], scale * before[:-1, 3:5], rtol=1e-5)
    shifts = after[-1, 3:5] - scale * before[-1, 3:5]
    assert scale > 0 and scale != 1 and shifts[0] == pytest.approx(shifts[1], abs=1e-4)


@pytest.mark.slow
def test_ders_old_features_stay_bit_for_bit_in_a_run_and_in_a_later_addition(runner, tmp_path):
    _, workdir, starts = runner(TINY, "method=der", *LIGHT)
    learner, cut = planned("der")
    evaluator, final = learner.setup.evaluator, saved.load(workdir).params
    second = {name: starts[1, "train"]["params"][name] for name in final}
    early, late = (evaluator.collect(evaluator.embed, (p,), cut[0].test) for p in (second, final))
    assert (early[:, :16] == late[:, :16]).all() and not early[:, 16:].any()
    assert late.all() and (late[:, :16] != late[:, 16:32]).any()
    assert same(starts[2, "train"]["params"]["newest"], convit_bank.backbone(final, 1))

    # Training sees the network that is served.
    batch = streams.load_batch(cut[2].train, np.arange(8), evaluator.transform)
    batch |= {"weight": np.ones(8, "f4"), "seed": None}
    context, slot = learner.context(cut[2]), starts[2, "train"]["params"]["slot"]
    training = final | {"newest": convit_bank.backbone(final, 2), "slot": slot}
    loss, terms = jax.jit(learner.loss)(training, context, batch)
    served = learner.mean_loss(jax.jit(learner.logits)(final, batch["image"], 6), context, batch)
    assert 0 < terms["auxiliary"] == pytest.approx(float(loss - served), rel=1e-4)
    maps = jax.jit(attention_maps, static_argnums=0)(learner.setup.model, final, batch["image"])
    np.testing.assert_allclose(maps.sum(-1), np.ones((8, 2, 1, 5)), rtol=1e-5)

    model = clvit.load(workdir)
    model.learn(write_digits(tmp_path / "more", {"8": 6, "9": 6}))
    model.save(tmp_path / "model")
    grown = saved.load(tmp_path / "model").params
    assert grown["head"]["linear"]["kernel"].shape == (64, 8)
    assert same(convit_bank.backbone(grown, 2), convit_bank.backbone(final, 2))
    assert len(model.predict(np.uint8(15 * DIGITS.images[0]), top_k=9)[0].top) == 8


@pytest.mark.parametrize(
    ("method", "epochs", "expected"),
    [
        ("icarl", 3, "exemplar means"),
        ("wa", 3, "align"),
        ("bic", 3, "correct"),
        ("der", 3, "balance"),
        ("der", 0, "align"),
    ],
)
def test_each_corrects_the_new_classes_advantage_in_one_way(method, epochs, expected):
    learner, cut = planned(method, f"balance.epochs={epochs}")
    names = {*stage_names(learner.stages(cut[1]))}
    assert names & {"exemplar means", "align", "correct", "balance"} == {expected}


@pytest.mark.parametrize(
    ("spec", "overrides", "message"),
    [
        (TINY, ["method=icarl", "memory.size=0"], "memory.size"),
        (TINY, ["method=bic", "memory.shards=2"], "memory.shards=1"),
        (TINY_VIT, ["method=der"], "Clear model.weights"),
    ],
)
def test_refusals(spec, overrides, message):
    with pytest.raises(UserError, match=message):
        make_plan(tiny_config(*overrides, spec=spec))
