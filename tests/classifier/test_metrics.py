"""The figures of `evaluate`, against scikit-learn's."""

import numpy as np
import pytest
from sklearn import metrics

from clvit.classifier import evaluation
from clvit.classifier.answers import Prediction


def evaluated(classes, labels, answers):
    predictions = [Prediction(name, 0.5, {name: 0.5}) for name in answers]
    observed = evaluation.Observed(classes, [None] * len(labels), labels, predictions)
    return evaluation.summary(observed, None)


@pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")
@pytest.mark.parametrize("seed", range(8))
def test_they_are_scikit_learns(seed):
    """Of the model's classes, "a" has no image, "b" is never an answer, and "g" is neither."""
    rng = np.random.default_rng(seed)
    labels = rng.choice([*"bcdef"], 40, p=[0.1, 0.5, 0.2, 0.15, 0.05]).tolist()
    answers = [k if k != "b" and rng.random() < 0.6 else str(rng.choice([*"acde"])) for k in labels]
    result = evaluated([*"gfedcba"], labels, answers)
    report = metrics.classification_report(labels, answers, output_dict=True, zero_division=0)
    for ours, theirs in (("precision", "precision"), ("recall", "recall"), ("f1", "f1-score")):
        assert getattr(result, ours) == pytest.approx(100 * report["macro avg"][theirs])
        by_class = {name: 100 * report[name][theirs] for name in {*labels, *answers}}
        assert getattr(result, f"{ours}_by_class") == pytest.approx(by_class)
    balanced = metrics.balanced_accuracy_score(labels, answers)
    assert result.balanced_accuracy == pytest.approx(100 * balanced)


def test_the_text_has_them_all():
    text = str(evaluated([*"abc"], [*"aaaab"], [*"aabcb"]))
    assert "equally, is 75.0%" in text and "precision is 50.0%, recall 50.0% and F1 44.4%" in text
    assert "1 class(es) had no image here" in text
    rows = [line.split() for line in text.splitlines()]
    assert ["a", "4", "100.0", "50.0", "66.7"] in rows and ["c", "0", "0.0", "0.0", "0.0"] in rows


def test_printing_gives_every_class_and_the_repr_the_first():
    names = [f"class{k}" for k in range(30)]
    result = evaluated(names, names, names)
    assert "class29" in str(result) and "class29" not in repr(result)
    assert "first 20 of 30" in repr(result)
