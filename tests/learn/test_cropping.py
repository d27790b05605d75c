"""A new model follows its checkpoint's image processor, and keeps the whole of long pictures."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import clvit
from clvit.classifier import saved
from clvit.commands import main
from tests.helpers import ROOT
from tests.small_models import FLAGS, write_digits

SQUARE = {"height": 224, "width": 224}
SIGLIP = {"size": SQUARE}
DINOV2 = {"size": {"shortest_edge": 256}, "crop_size": SQUARE, "do_center_crop": True}


def weights_with(processor, folder):
    shutil.copytree(ROOT / "tests/golden/vit/dinov2", folder)
    path = folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | processor))
    return f"--config.model.weights={folder}"


def framing_after(command, model, *words):
    assert main([command, str(model), *map(str, words)]) == 0
    augment = saved.load(model).config["augment"]
    return augment["eval_crop"], augment["eval_stretch"]


def write_strips(root, seed):
    """Writes 4:1 pictures whose class shows only in their left quarter."""
    rng = np.random.default_rng(seed)
    for channel, name in enumerate(("red", "green")):
        (root / name).mkdir(parents=True)
        for index in range(8):
            pixels = rng.integers(100, 140, (16, 64, 3), dtype=np.uint8)
            pixels[:, :16, channel] = 255
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root


@pytest.fixture
def digits(tmp_path):
    return write_digits(tmp_path / "digits", dict.fromkeys("01", 3))


@pytest.mark.parametrize(
    ("processor", "typed", "expected"),
    [
        (SIGLIP, [], (1, True)),
        (DINOV2, [], (0.875, False)),
        ({}, [], (1, False)),
        (SIGLIP, ["--config.augment.eval_stretch=False"], (1, False)),
        (DINOV2, ["--config.augment.eval_crop=0.5"], (0.5, False)),
    ],
)
def test_a_new_model_follows_its_processor_unless_told(
    processor, typed, expected, digits, tmp_path
):
    weights = weights_with(processor, tmp_path / "weights")
    assert framing_after("learn", tmp_path / "model", digits, *FLAGS, weights, *typed) == expected


def test_a_new_model_sees_the_ends_of_long_pictures(tmp_path):
    weights, model = weights_with(DINOV2, tmp_path / "weights"), tmp_path / "model"
    strips = write_strips(tmp_path / "train", seed=0)
    assert framing_after("learn", model, strips, *FLAGS, weights) == (1, True)
    assert clvit.load(model).evaluate(write_strips(tmp_path / "test", seed=1)).accuracy == 100


def test_a_model_keeps_its_values_until_it_is_rebuilt(digits, tmp_path, capsys):
    weights, model = weights_with(DINOV2, tmp_path / "weights"), tmp_path / "model"
    strips = write_strips(tmp_path / "strips", seed=0)
    assert framing_after("learn", model, digits, *FLAGS, weights) == (0.875, False)
    assert main(["learn", str(model), str(strips)]) == 2
    assert "green, red are longer than 2:1" in capsys.readouterr().err
    assert saved.load(model).classes == ["0", "1"]
    accept = "--config=auto", *FLAGS, weights, "--config.pixels.auto_crop=False"
    assert framing_after("learn", model, strips, *accept) == (0.875, False)
    assert framing_after("rebuild", model, digits, strips, "--config=auto", *FLAGS, weights) == (
        1,
        True,
    )


def test_rebuilding_as_advised_lets_long_pictures_in(digits, tmp_path):
    model, strips = tmp_path / "model", write_strips(tmp_path / "strips", seed=0)
    assert framing_after("learn", model, digits, *FLAGS) == (1, False)
    assert framing_after("rebuild", model, digits, "--config.augment.eval_stretch=True")[1]
    assert framing_after("learn", model, strips) == (1, True)
