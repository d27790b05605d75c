"""The class token joined with the mean patch token."""

import jax
import numpy as np
import pytest

from clvit.config import default_config
from clvit.errors import UserError
from clvit.models import networks, pretrained
from tests.helpers import ROOT


def network(name, embedding):
    model = default_config().model
    model.update(embedding=embedding, image_size=16)
    weights = pretrained.load(f"{ROOT}/tests/golden/vit/{name}", 16)
    return networks.initial(model, 2, weights), weights


@pytest.mark.parametrize(
    ("name", "is_joined"), [("dinov3", True), ("vit", False), ("siglip", False)]
)
def test_auto_joins_the_tokens_of_dino_alone(name, is_joined):
    assert network(name, "auto")[0].is_joined == is_joined


def test_a_backbone_without_a_class_token_is_refused():
    with pytest.raises(UserError, match="with a class token"):
        network("siglip", "joined")


def test_the_features_come_first_and_the_description_keeps_the_choice():
    description, weights = network("registers", "joined")
    model = networks.build(networks.describe(networks.build(description, "float32")), "float32")
    pixels = np.random.default_rng(0).integers(256, size=(2, 16, 16, 3), dtype=np.uint8)
    bound = model.using(jax.tree.map(jax.numpy.asarray, weights.params))
    features, patches = np.split(bound.embed(pixels), 2, axis=1)
    np.testing.assert_allclose(features, bound.features(pixels), atol=1e-5)
    assert np.abs(patches - features).max() > 0.1
