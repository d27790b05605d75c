"""Unknown images and prediction sets."""

import csv
import io
import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import clvit
from clvit import UserError
from clvit.classifier import thresholds, unknowns
from clvit.classifier.predictor import predictor_of
from clvit.commands import main
from tests.small_models import of_embeddings, small_model, write_digits


def test_thresholds_by_hand(caplog):
    held_out = {"novelty": np.arange(39.0), "probability": np.arange(39) / 40}
    held_out |= {f"{name}_weights": np.ones(39) for name in held_out}
    assert thresholds.of_novelty(held_out, 0.05) == 37  # Two of the 40 gaps lie above.
    assert thresholds.of_probability(held_out, 0.9) == 3 / 40
    assert not caplog.text
    assert thresholds.of_novelty(held_out, 0.01) == 38 and "takes 99 held-out" in caplog.text
    assert thresholds.of_probability(held_out, 0.98) == 0 and "takes 49 held-out" in caplog.text
    with pytest.raises(UserError, match="between 0 and 1"):
        thresholds.of_novelty(held_out, 5)


def test_the_auroc_is_scikit_learns():
    known, unknown = np.random.default_rng(0).integers([[6], [9]], size=(2, 50))
    expected = roc_auc_score(np.arange(100) >= 50, [*known, *unknown])
    assert unknowns.auroc(known, unknown) == pytest.approx(100 * expected)


def test_the_rates_hold_on_gaussian_classes(model_dir):
    rng, template = np.random.default_rng(0), clvit.load(model_dir)._model
    means = rng.normal(size=(60, template.images.features.embeddings.shape[1]))

    def draw(each):
        labels = np.repeat(np.arange(60), each)
        return np.float32(means[labels] + rng.normal(size=(len(labels), means.shape[1]))), labels

    model, _ = of_embeddings(model_dir, *draw(25))
    predictor, (images, truth) = predictor_of(model), draw(100)
    rejected = np.mean(predictor.novelty(images) > predictor.threshold(0.1))
    right = predictor.probabilities(images)[np.arange(len(truth)), truth]
    covered = np.mean(right >= thresholds.of_probability(predictor.held_out, 0.9))
    assert (rejected, covered) == pytest.approx((0.1, 0.9), abs=0.025)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("mixed"), dict.fromkeys("0128", 10), start=100)


def test_predict_adds_its_columns(model_dir, mixed, capsys):
    words = ["predict", str(model_dir), str(mixed), "--unknown", "--coverage=0.9"]
    assert main(words) == 0
    rows = [*csv.DictReader(io.StringIO(capsys.readouterr().out))]
    assert [*rows[0]] == ["path", "label", "probability", "novelty", "candidates"]
    is_unknown = np.array([not row["label"] for row in rows])
    novelty = np.array([float(row["novelty"]) for row in rows])
    assert is_unknown[:20].mean() + 0.3 < is_unknown[20:].mean()
    assert novelty[is_unknown].min() >= novelty[~is_unknown].max()  # The CSV rounds them.

    assert main([*words, "--format=jsonl"]) == 0
    objects = [*map(json.loads, capsys.readouterr().out.splitlines())]
    ours = clvit.load(model_dir).predict([row["path"] for row in rows], unknown=True, coverage=0.9)
    for row, one, prediction in zip(rows, objects, ours, strict=True):
        assert row["label"] == one["label"] == prediction.label
        assert json.loads(row["candidates"]) == one["candidates"] == prediction.candidates


def test_evaluate_reports_on_unknown_classes(model_dir, mixed, capsys):
    model, paths = clvit.load(model_dir), sorted(mixed.rglob("*.png"))
    result, answers = model.evaluate(mixed, coverage=0.9), model.predict(paths, unknown=True)
    assert (result.images, result.unknown.images, [*result.unknown.by_class]) == (
        20,
        20,
        ["2", "8"],
    )
    assert result.unknown.caught == 5 * sum(not one.label for one in answers[20:])
    assert result.known_rejected == 5 * sum(not one.label for one in answers[:20])
    auroc = roc_auc_score(np.arange(40) >= 20, [one.novelty for one in answers])
    assert result.unknown.auroc == pytest.approx(100 * auroc) and result.coverage >= 70
    assert main(["evaluate", str(model_dir), str(mixed)]) == 0
    assert "of 20 images of unknown classes" in capsys.readouterr().out


def test_a_model_that_held_nothing_out_says_so(tmp_path):
    (model := small_model()).learn(write_digits(tmp_path, {"0": 1, "1": 1}))
    with pytest.raises(UserError, match="held no images out"):
        model.predict(tmp_path / "0/0.png", unknown=True)
