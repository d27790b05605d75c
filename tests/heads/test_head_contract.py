"""What every head promises, and that one more needs only a class and a row."""

import typing

import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from scipy.linalg import sqrtm
from scipy.spatial.distance import cdist

import clvit
from clvit.config import default_config
from clvit.errors import UserError
from clvit.heads import HEADS, novelty, statistics
from clvit.heads.base import Operation
from clvit.heads.carrying import AffineMap
from clvit.heads.discriminant import precision
from clvit.heads.moments import MomentsHead
from clvit.runs import experiment
from tests.helpers import TINY_VIT, of_width, tiny_config
from tests.small_models import probabilities, recall, small_model, write_digits

RNG = np.random.default_rng(0)
LABELS = np.repeat(range(4), 15)
INPUTS = RNG.normal(size=(60, 5)) + 3 * RNG.normal(size=(4, 5))[LABELS]
MOVE = AffineMap(RNG.normal(size=(5, 5)), RNG.normal(size=5))


def make(name):
    config = default_config()
    config.ranpac.update(units=30, ridge=1)  # One that it chooses depends on the latest images.
    config.anacp.units = config.wide.units = 30
    return HEADS[name](config, of_width(5))


def both_ways(head, operation):
    """Returns what the operation gives, and what adding the right images afresh does."""
    whole = head.add(None, INPUTS, LABELS)
    late = np.arange(60) % 15 > 5
    first = head.add(None, INPUTS[~late], LABELS[~late])
    if operation == "add":
        return head.add(first, INPUTS[late], LABELS[late]), whole
    if operation == "remove":
        return head.remove(whole, INPUTS[late], LABELS[late]), first
    if operation == "merge":
        other = head.add(None, INPUTS[late], 3 - LABELS[late])
        return head.merge(first, other, np.array([3, 2, 1, 0])), whole
    if operation == "merge_classes":
        return head.merge_classes(whole, 0, 2), head.add(None, INPUTS, np.where(LABELS, LABELS, 2))
    return head.carry(whole, MOVE), head.add(None, INPUTS @ MOVE.matrix + MOVE.shift, LABELS)


@pytest.mark.parametrize("name", [name for name, head in HEADS.items() if head.can("solve")])
def test_a_closed_form_head_needs_no_trained_layer_and_can_be_edited(name):
    head = make(name)
    stats = head.add(None, head.inputs(INPUTS), LABELS)
    served = head.served(head.fit(stats, {}, 0), range(4), 1)
    assert np.mean(head.logits(served, INPUTS).argmax(axis=1) == LABELS) > 0.5
    assert {*head.cannot} <= {"carry"}


@pytest.mark.parametrize("operation", sorted({*typing.get_args(Operation)} - {"solve"}))
@pytest.mark.parametrize("name", HEADS)
def test_an_operation_is_exact_or_refused(name, operation):
    head = make(name)
    if not head.can(operation):
        with pytest.raises(UserError, match=f"The {name} head"):
            both_ways(head, operation)
        return
    found, right = map(flatten_dict, both_ways(head, operation))
    assert found.keys() == right.keys()
    for key in right:
        np.testing.assert_allclose(found[key], right[key], atol=1e-4)


@pytest.mark.parametrize("name", ["discriminant", "cosine"])
def test_novelty_is_the_whitened_cosine_distance_to_the_nearest_class(name):
    head, images = make(name), RNG.normal(0, 4, (9, 5))
    kept = head.add(None, INPUTS, LABELS)
    kept["counts"] = kept["counts"] * 10**9  # The means then have no noise to take off.
    white = sqrtm(precision(kept, 7.5 / (7.5 + 56)))
    distances = cdist(images @ white, kept["means"][1:] @ white, "cosine")
    found = novelty.score(head.detector(kept, [1, 2, 3]), images, None)
    np.testing.assert_allclose(found, distances.min(axis=1), atol=1e-5)


class Manhattan(MomentsHead):
    """The nearest mean by the sum of absolute differences, which no linear layer computes."""

    name = "manhattan"

    def fit(self, kept, trained, task):
        return statistics.in_float32({"means": kept["means"]})

    def served(self, fitted, columns, temperature):
        return {"means": fitted["means"][columns], "scale": np.float32([1 / temperature])}

    def logits(self, fitted, embeddings):
        distances = abs(embeddings[:, None] - fitted["means"][None]).sum(-1)
        return -distances * fitted.get("scale", [1])[0]


def test_a_head_that_is_not_linear_is_scored_learns_and_exports(tmp_path, monkeypatch):
    monkeypatch.setitem(HEADS, "manhattan", Manhattan)
    config = tiny_config("method=frozen", "head=manhattan", spec=TINY_VIT)
    assert experiment.run(config, tmp_path / "run")["last_accuracy"] > 100 / 3

    model = small_model("head=manhattan")
    for names in ("01", "46"):
        model.learn(write_digits(tmp_path / names, dict.fromkeys(names, 10)))
    model.merge("0", "6", into="round")
    assert recall(model, write_digits(tmp_path / "test", {"4": 10}, start=50), "4") >= 0.5
    model.export(tmp_path / "export")
    np.testing.assert_allclose(
        *(
            probabilities(own, tmp_path / "test")
            for own in (model, clvit.load(tmp_path / "export"))
        ),
        atol=1e-4,
    )
