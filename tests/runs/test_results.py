import pytest

from clvit.runs import results
from clvit.runs.reports.summary import summary

ROWS = [[92.5], [87.7, 83.4], [80, 74, 82]]


@pytest.mark.parametrize(
    ("matrix", "expected"), [(ROWS[:1], 0), (ROWS[:2], 4.8), (ROWS, 10.95), ([[50], [60, 70]], -10)]
)
def test_forgetting(matrix, expected):
    assert results.forgetting(matrix) == pytest.approx(expected)


def test_accuracy_weighs_images_not_tasks():
    figures = results.accuracies([[27], [15, 10]], test_counts=[30, 10])
    assert figures == {
        "accuracy_matrix": [[90], [50, 100]],
        "accuracy": [90, 62.5],
        "average_accuracy": 76.25,
        "last_accuracy": 62.5,
        "backward_transfer": -40,
        "forgetting": 40,
    }


def test_a_long_run_fits_a_terminal():
    figures = results.accuracies([[1] * (k + 1) for k in range(50)], [2] * 50)
    lines = summary(figures | {"split": "test", "other_heads": {}}).splitlines()
    assert max(map(len, lines)) < 100
    assert lines[-3].split() == ["50", *["50.0"] * 13]
