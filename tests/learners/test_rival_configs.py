"""Each rival's config against the facts of its authors' code."""

import numpy as np
import pytest

from clvit.config import load_config
from clvit.models import networks, pretrained
from tests.helpers import ROOT, TINY_VIT, tiny_config

UNIT, CIFAR = ((0, 0, 0), (1, 1, 1)), ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761))
SEED_1993, LABELS = (68, 56, 78, 8, 23, 84), (0, 1, 2, 3, 4, 5)
AUGREG, ORIGINAL = "timm/vit_base_patch16_224.augreg_in21k", "google/vit-base-patch16-224-in21k"
# The normalisation; the side that test images are resized to, and whether bilinearly; the first
# classes; the weights; and how the head starts.
FACTS = {
    "simplecil": (UNIT, 256, False, SEED_1993, AUGREG, "random"),
    "ranpac": (UNIT, 224, False, SEED_1993, AUGREG, "random"),
    "fecam": (UNIT, 224, True, LABELS, AUGREG, "random"),
    "slca": (CIFAR, 256, False, SEED_1993, AUGREG, "random"),
    "l2p": (UNIT, 256, False, LABELS, ORIGINAL, "zero"),
    "dualprompt": (UNIT, 256, False, LABELS, ORIGINAL, "zero"),
    "coda_prompt": (UNIT, 224, False, SEED_1993, AUGREG, "random"),
    "inflora": (UNIT, 224, False, LABELS, AUGREG, "random"),
    "sd_lora": (UNIT, 256, False, SEED_1993, AUGREG, "random"),
    "e2_lora": (UNIT, 256, False, SEED_1993, AUGREG, "random"),
}


@pytest.mark.parametrize("name", FACTS)
def test_the_config_is_its_papers(name):
    config = load_config(name)
    model, augment = config.model, config.augment
    assert FACTS[name] == (
        (model.mean, model.std),
        model.image_size / augment.eval_crop,
        augment.eval_stretch,
        config.data.class_order[:6],
        model.weights,
        config.train.head_start,
    )
    assert (model.image_size, augment.least_area, augment.flip) == (224, 0.05, True)
    assert bool(augment.brightness) == (name == "slca")


@pytest.mark.parametrize("name", ["l2p", "dualprompt"])
def test_prompts_start_small_and_positive_and_the_head_at_zero(name, runner):
    own = load_config(name)[name]
    keys = f"method={name}", f"{name}.spread={own.spread}", f"{name}.signed={own.signed}"
    layers = "dualprompt.shared_layers=0", "dualprompt.task_layers=0"
    small = "train.head_start=zero", "head=concatenated", "data.task_sizes=6", "measure.drift=0"
    params = runner(TINY_VIT, *keys, *layers, *small)[2][0, "train"]["params"]
    drawn = params["own"] if name == "dualprompt" else params["encoder"]["adapters"]["pool"]
    for leaf in drawn.values():
        assert 0 <= leaf.min() < 0.003 and 0.007 < leaf.max() < 0.01
    assert not np.any(params["slot"]["kernel"][:, :6]) and not np.any(params["slot"]["bias"][:6])


def test_a_normalisation_that_is_set_wins_over_the_checkpoints():
    weights = pretrained.load(str(ROOT / "tests/golden/vit/dinov2"), 16)
    network = networks.initial(tiny_config("model.mean=0,0,0").model, 2, weights)
    assert (network.mean, network.std) == ((0, 0, 0), (0.2, 0.3, 0.25))
