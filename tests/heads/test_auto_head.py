"""The head that chooses between the cosine head and kernel ridge regression."""

import dataclasses

import numpy as np
import onnxruntime
import pytest
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge

import clvit
from clvit.classifier import calibration, saved
from clvit.classifier.predictor import predictor_of
from clvit.classifier.unknowns import auroc
from clvit.edit import combining, forgetting
from clvit.heads import auto, kernel_ridge, novelty
from clvit.heads.statistics import unit_length
from clvit.learn import training_gate
from clvit.runs import experiment
from tests.helpers import ROOT, TINY_VIT, tiny_config
from tests.small_models import of_embeddings, probabilities, small_model, write_digits

WIDTH = 32


def blobs(count, seed, are_mirrored):
    """Three classes. If each is two opposite blobs, no linear layer can tell them apart."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    signs = rng.choice([-1, 1], (count, 1)) if are_mirrored else 1
    inputs = rng.normal(size=(count, WIDTH)) + 4 * signs * np.eye(WIDTH)[labels]
    return inputs.astype(np.float32), labels


@pytest.fixture(scope="module")
def like(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("like"), small_model("model.embedding=joined")
    model.learn(write_digits(folder / "images", {"0": 2, "1": 2}))
    assert model._model.network.embedding_width >= WIDTH
    model.save(folder / "model")
    return folder / "model"


def made(like, inputs, labels, **options):
    return of_embeddings(like, inputs, labels, head="auto", **options)


def is_kernel(model):
    return "landmarks" in model.heads["auto"]


@pytest.mark.parametrize("rows_at_once", [2048, 4], ids=["a small fold", "a fold in pieces"])
def test_it_is_weighted_ridge_on_nystroem_features(monkeypatch, rows_at_once):
    monkeypatch.setattr(kernel_ridge, "_ROWS_AT_ONCE", rows_at_once)
    inputs, labels = blobs(90, 0, True)
    labels[:20], fold = 0, np.arange(10, 40, 2)
    fitted, held_out = kernel_ridge.cross_validated(inputs, labels, 4, [fold])
    landmarks, weights = fitted["landmarks"].astype(float), 30 / np.bincount(labels)[labels]
    values, axes = np.linalg.eigh(np.exp(-cdist(landmarks, landmarks, "cosine")))
    basis = axes[:, values > 1e-6] / np.sqrt(values[values > 1e-6])
    features = np.exp(-cdist(inputs - inputs.mean(axis=0), landmarks, "cosine")) @ basis
    targets = np.eye(4)[labels]
    whole = Ridge(0.05).fit(features, targets, weights)
    np.testing.assert_allclose(
        kernel_ridge.logits(fitted, inputs), whole.predict(features), atol=5e-3
    )
    weights[fold] = 0
    rest = Ridge(0.05).fit(features, targets, weights)
    np.testing.assert_allclose(held_out, rest.predict(features[fold]), atol=5e-3)


def test_the_kernel_hears_a_backbone_whose_embeddings_vary_little():
    def two_backbones(seed):
        telling, labels = blobs(600, seed, True)
        noise = np.random.default_rng(seed + 2).normal(size=(600, 8))
        return np.hstack([noise, 1 + telling / 1000]).astype(np.float32), labels

    def accuracy(widths):
        fitted, _ = kernel_ridge.cross_validated(*two_backbones(0), 3, [np.arange(3)], widths)
        asked, truth = two_backbones(1)
        return np.mean(kernel_ridge.logits(fitted, asked).argmax(axis=1) == truth)

    assert accuracy([8, WIDTH]) > 0.7 > 0.45 > accuracy([8 + WIDTH])


@pytest.mark.parametrize(
    ("count", "are_mirrored", "chooses_kernel"),
    [(1002, True, True), (1002, False, False), (300, True, False)],
)
def test_it_takes_the_kernel_only_for_a_clear_gain(like, count, are_mirrored, chooses_kernel):
    model, scores = made(like, *blobs(count, 0, are_mirrored))
    assert is_kernel(model) == chooses_kernel
    inputs, labels = blobs(900, 1, are_mirrored)
    accuracy = 100 * np.mean(predictor_of(model).logits(inputs).argmax(axis=1) == labels)
    assert (accuracy > 90) == (chooses_kernel or not are_mirrored)
    assert scores.accuracy == pytest.approx(accuracy, abs=3 if accuracy > 90 else 10)


def test_the_order_forgetting_and_combining_are_exact_under_the_kernel(like):
    (inputs, labels), (asked, _) = blobs(1100, 0, True), blobs(50, 1, True)
    right, _ = made(like, inputs[:1050], labels[:1050])
    order = np.random.default_rng(0).permutation(1050)
    shuffled, _ = made(like, inputs[order], 2 - labels[order], names=["2", "1", "0"])
    forgotten = forgetting.without(made(like, inputs, labels)[0], np.arange(1100) >= 1050)
    halves = [made(like, inputs[own], labels[own])[0] for own in np.split(np.arange(1050), 2)]
    combined, _ = combining.combine([("a", halves[0]), ("b", halves[1])])
    assert is_kernel(right) and not any(map(is_kernel, halves))
    for model in (shuffled, calibration.refitted(forgotten), combined):
        found, expected = predictor_of(model), predictor_of(right)
        by_name = found.probabilities(asked)[:, np.argsort(model.classes)]
        np.testing.assert_allclose(by_name, expected.probabilities(asked), atol=1e-4)
        np.testing.assert_allclose(found.novelty(asked), expected.novelty(asked), atol=1e-4)


@pytest.mark.parametrize("copies", [1, 12, 1002], ids=["none", "some", "all"])
def test_no_landmark_is_an_images_features_even_among_near_duplicates(copies):
    inputs, labels = blobs(1002, 0, True)
    inputs[-copies:] = inputs[-1] + 0.05 * inputs[:copies]
    if copies == 1002:  # Two bursts, since centring would take one apart.
        inputs[::2] *= -1
    fitted, held_out = kernel_ridge.cross_validated(inputs, labels, 3, [np.arange(30)])
    cosines = fitted["landmarks"] @ unit_length(inputs - inputs.mean(axis=0)).T
    assert cosines.max() < 0.97 and np.isfinite(held_out).all()
    assert copies > 1 or len(cosines) == 501


def test_a_class_of_one_image_is_not_lost_to_the_kernel(like):
    inputs, labels = blobs(1003, 0, True)
    inputs[-1], labels[-1] = inputs[-1] + 8 * np.eye(WIDTH)[9], 3
    assert not is_kernel(made(like, inputs, labels)[0])


def trained_on(model, mask):
    features = dataclasses.replace(model.images.features, was_trained_on=mask)
    return model.replace(images=model.images.with_columns(features), was_trained=True)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_refit_keeps_the_kernel_where_whole_classes_were_trained_on(like, classes):
    inputs, labels = blobs(1002, 0, True)
    model = calibration.refitted(trained_on(made(like, inputs, labels)[0], labels < classes))
    asked, truth = blobs(300, 1, True)
    assert np.mean(predictor_of(model).logits(asked).argmax(axis=1) == truth) > 0.9


def test_training_is_judged_against_the_kernel_that_the_frozen_model_would_serve(like):
    inputs, labels = blobs(1002, 0, True)
    # These beat the frozen features under the cosine head, but not under the kernel.
    folded = blobs(1002, 0, False)[0] - 2.5 * np.eye(WIDTH, dtype=np.float32)[labels]
    frozen = made(like, inputs, labels)[0]
    features = dataclasses.replace(frozen.images.features, embeddings=folded)
    trained = frozen.with_head_stats(frozen.head.add(None, folded, labels))
    trained = trained.replace(images=frozen.images.with_columns(features))
    verdict = training_gate.judge(calibration.refitted(trained), frozen)
    assert verdict.broken > verdict.fixed


@pytest.mark.parametrize("are_mirrored", [False, True])
def test_the_threshold_of_novelty_keeps_its_rate(like, are_mirrored):
    predictor = predictor_of(made(like, *blobs(1002, 0, are_mirrored))[0])
    known = predictor.novelty(blobs(3000, 1, are_mirrored)[0])
    unknown = predictor.novelty(np.roll(blobs(300, 2, are_mirrored)[0], 5, axis=1))
    assert np.mean(known > predictor.threshold(0.1)) == pytest.approx(0.1, abs=0.035)
    assert auroc(known, unknown) > (60 if are_mirrored else 85)  # Mirrored means have no cosine.


@pytest.mark.parametrize(("classes", "share"), [(4, 1), (10, 1), (40, 0.25)])
def test_linear_logits_count_less_in_novelty_among_many_classes(like, classes, share):
    rng, labels = np.random.default_rng(0), np.arange(800) % classes
    means = rng.normal(size=(classes, WIDTH))
    inputs, fresh = (means[labels] + rng.normal(size=(2, 800, WIDTH))).astype(np.float32)
    model = made(like, inputs, labels)[0]
    logits, plain = predictor_of(model).logits(fresh), {**model.detector}
    added = (logits * plain.pop("logit_weights")).max(axis=1)
    cosines = novelty.similarities(plain, fresh, logits).max(axis=1)
    assert added.std() / cosines.std() == pytest.approx(share, rel=0.2)


@pytest.fixture
def always_kernel(monkeypatch):
    monkeypatch.setattr(kernel_ridge, "_CLOSEST", 2)  # A tiny backbone embeds digits nearly alike.
    monkeypatch.setattr(auto, "FEWEST_IMAGES", 0)
    monkeypatch.setattr(auto, "has_room_to_gain", lambda *_: True)
    monkeypatch.setattr(auto, "is_clear_gain", lambda *_: True)


@pytest.mark.slow
@pytest.mark.parametrize("backbones", [["dinov2"], ["dinov2", "siglip"]], ids="+".join)
def test_both_exports_answer_as_the_kernel_head_does(tmp_path, always_kernel, backbones):
    weights = "+".join(str(ROOT / "tests/golden/vit" / name) for name in backbones)
    model = small_model(f"model.weights={weights}")
    model.learn(images := write_digits(tmp_path / "images", dict.fromkeys("014", 25)))
    assert is_kernel(model._model)
    assert ("scales" in model._model.heads["auto"]) == (len(backbones) > 1)
    model.export(tmp_path / "export")
    found = probabilities(clvit.load(tmp_path / "export"), images)
    np.testing.assert_allclose(found, probabilities(model, images), atol=1e-3)
    model.export(tmp_path / "onnx", format="onnx", check_on=images)  # It raises if they differ.
    outputs = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").get_outputs()
    assert [one.name for one in outputs] == ["probabilities", "novelty", "embedding"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["frozen", "seq_ft"])
def test_a_run_keeps_the_features_for_its_model(tmp_path, always_kernel, method):
    own = "head=auto", "heads.keep_features=true", "heads.carry=true", "data.train_per_class=20"
    results = experiment.run(tiny_config(f"method={method}", *own, spec=TINY_VIT), tmp_path)
    model = saved.load(tmp_path)
    assert is_kernel(model) and results["stored_bytes_by_part"]["features"]
    features, labels = model.images.features, model.images.labels
    means = [features.embeddings[labels[features.rows] == k].mean(axis=0) for k in range(6)]
    np.testing.assert_allclose(model.head_stats["means"], means, atol=1e-4)


def test_a_model_with_the_earlier_default_head_combines_with_a_new_one(like):
    inputs, labels = blobs(60, 0, False)
    old, new = (
        of_embeddings(like, inputs[:30], labels[:30])[0],
        made(like, inputs[30:], labels[30:])[0],
    )
    combined, _ = combining.combine([("old", old), ("new", new)])
    whole, _ = of_embeddings(like, inputs, labels)
    found, right = (predictor_of(one).probabilities(inputs) for one in (combined, whole))
    np.testing.assert_allclose(found, right, atol=1e-4)
