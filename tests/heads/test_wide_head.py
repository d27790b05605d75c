import numpy as np
import pytest

from clvit.config import default_config
from clvit.heads import HEADS
from clvit.heads.wide import shrinkage_for
from tests.helpers import of_width

RNG = np.random.default_rng(0)
LABELS = np.repeat(range(4), [40, 25, 3, 12])
EMBEDDINGS = RNG.normal(size=(80, 6)) + 2 * RNG.normal(size=(4, 6))[LABELS]


def make(name, width=6, units=41):
    config = default_config()
    config.wide.units = units
    return HEADS[name](config, of_width(width))


def logits(head, kept, embeddings):
    return head.logits(head.fit(kept, {}, 0), embeddings)


@pytest.mark.parametrize("dropped", [None, 1])
def test_it_is_the_cosine_head_on_the_random_features(dropped):
    wide, cosine = make("wide", units=121), make("cosine", 121)
    kept = wide.add(None, wide.inputs(EMBEDDINGS), LABELS)
    hidden = np.maximum(wide.inputs(EMBEDDINGS) @ kept["layers"]["0"]["projection"], 0)
    dense = cosine.add(None, hidden, LABELS)
    if dropped:
        kept, dense = wide.drop(kept, dropped), cosine.drop(dense, dropped)
    found, right = logits(wide, kept, EMBEDDINGS), logits(cosine, dense, hidden)
    np.testing.assert_allclose(found, right, rtol=2e-3, atol=2e-3)  # One trace is estimated.


def test_its_shrinkage_falls_faster_once_the_images_outnumber_the_units():
    found = [shrinkage_for(10_000, degrees) for degrees in (5_000, 10_000, 30_000, 70_000)]
    assert found == pytest.approx([3 / 4, 1 / 2, 1 / 10, 1 / 50])


@pytest.mark.parametrize("copies", [1, 3])
def test_classes_with_no_spread_answer_for_their_own_images(copies):
    head, images = make("wide"), EMBEDDINGS[[0, 40, 65, 70]]
    kept = head.add(None, head.inputs(images.repeat(copies, axis=0)), np.arange(4).repeat(copies))
    assert logits(head, kept, images).argmax(axis=1).tolist() == [0, 1, 2, 3]


def test_it_parts_classes_that_no_linear_head_can():
    points = np.random.default_rng(1).normal(size=(2, 400, 2))
    (taught, asked), (labels, truth) = points, (points.prod(axis=2) > 0).astype(int)

    def accuracy(head):
        kept = head.add(None, head.inputs(taught), labels)
        return np.mean(logits(head, kept, asked).argmax(axis=1) == truth)

    assert accuracy(make("cosine", 2)) < 0.65 and accuracy(make("wide", 2)) > 0.9
