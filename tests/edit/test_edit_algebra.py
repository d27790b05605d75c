"""Each edit gives the model that learning only what is left would, on synthetic embeddings."""

import numpy as np
import pytest

from clvit.classifier import calibration, saved
from clvit.classifier.predictor import predictor_of
from clvit.edit import class_edits, combining, forgetting
from tests.small_models import of_embeddings

NAMES = [*"abcd"]


@pytest.fixture(params=[("cosine", 0), ("discriminant", 1), ("class_mean", 2)], ids=str)
def case(request, model_dir):
    """Returns the labels, and what makes a model of the images that a mask selects."""
    head, rng = request.param[0], np.random.default_rng(request.param[1])
    width = saved.load(model_dir).images.features.embeddings.shape[1]
    labels = np.repeat(np.arange(4), rng.integers(15, 40, 4))
    inputs = np.float32(rng.normal(size=(4, width))[labels] + rng.normal(size=(len(labels), width)))

    def model_of(mask=slice(None), names=NAMES):
        present = [*dict.fromkeys(names[k] for k in labels[mask])]
        own = np.array([present.index(names[k]) for k in labels[mask]])
        return of_embeddings(model_dir, inputs[mask], own, present, head)[0]

    return labels, model_of


def assert_alike(edited, fresh):
    queries = np.random.default_rng(9).normal(size=(20, fresh.images.features.embeddings.shape[1]))
    ours, theirs = predictor_of(edited), predictor_of(fresh)
    assert ours.classes == theirs.classes and {*edited.images.keys} == {*fresh.images.keys}
    np.testing.assert_allclose(
        ours.probabilities(queries), theirs.probabilities(queries), atol=1e-3
    )
    assert ours.threshold() == pytest.approx(theirs.threshold(), rel=1e-3)


def test_forgetting(case):
    labels, model_of = case
    leaves = np.random.default_rng(0).random(len(labels)) < 0.3
    assert_alike(calibration.refitted(forgetting.without(model_of(), leaves)), model_of(~leaves))


def test_removing(case):
    labels, model_of = case
    assert_alike(class_edits.remove(model_of(), ["b"]), model_of(labels != 1))


def test_merging(case):
    _, model_of = case
    assert_alike(class_edits.merge(model_of(), ["a", "c"], "e"), model_of(names=[*"ebed"]))


def test_combining_counts_shared_images_once(case):
    labels, model_of = case
    parts = [("first", model_of(labels < 3)), ("second", model_of(labels > 1))]
    assert_alike(combining.combine(parts)[0], model_of())
