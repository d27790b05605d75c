import numpy as np
import pytest
from scipy.special import softmax

from clvit.classifier import calibration, calibration_set
from clvit.classifier.groups import Grouping
from clvit.classifier.scores import Scores
from tests.small_models import table_of


def test_the_temperature_that_made_the_labels_is_found():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 50, (5000, 4))
    truth = (logits / 25 + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert calibration.temperature(logits, truth) == pytest.approx(25, rel=0.05)


def test_eight_right_answers_support_nine_in_ten():
    logits = np.tile([100.0, 0], (8, 1))
    fitted = calibration.temperature(logits, np.zeros(8, int))
    assert softmax(logits[0] / fitted)[0] == pytest.approx(0.9, abs=1e-4)


def test_scores_by_hand():
    scores = Scores(
        ["a", "b"], *map(np.array, ([0, 0, 1, 1], [0, 1, 1, 1], [0.95, 0.91, 0.6, 1.0]))
    )
    assert (scores.accuracy, scores.of(["a"]).accuracy) == (75, 50)
    assert scores.calibration_error == pytest.approx(100 * (0.86 + 0.4) / 4)
    assert scores.confusions(5) == [("a", "b", 1)]


def test_the_calibration_set_is_bounded_and_independent_of_the_order():
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(500, 2)), np.arange(500) // 450, np.arange(500) >= 490
    tables = [table_of(*(one[k] for one in columns)) for k in (slice(None), rng.permutation(500))]
    first, second = (calibration_set.of(table, Grouping.of(table)) for table in tables)
    np.testing.assert_equal(first.embeddings, second.embeddings)
    assert np.bincount(tables[0].labels[first.rows]).tolist() == [200, 40]
