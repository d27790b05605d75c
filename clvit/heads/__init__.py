"""Test-time heads, which any learner can take. Each is linear in what the trained head sees."""

from ml_collections import ConfigDict

from clvit.training.evaluation import TRAINED_HEAD

CLOSED_FORM = ("class_mean", "discriminant")
HEADS = (TRAINED_HEAD, "refined", *CLOSED_FORM)


def wanted(config: ConfigDict) -> list[str]:
    """Returns the names of the heads that a run is scored under, its own first."""
    return [*dict.fromkeys([config.head, *config.other_heads])]
