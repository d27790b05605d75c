"""Ensembles of backbones, and `--config=best`."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from PIL import Image

import clvit
from clvit.classifier.predictor import backbone_of
from clvit.classifier.scores import Scores
from clvit.commands import main
from clvit.config import load_config
from clvit.errors import UserError
from clvit.heads.folds import is_clear_gain
from clvit.learn import backbone_search, recipes
from tests.helpers import ROOT, tiny_config
from tests.small_models import probabilities, small_model, write_digits

DINO, SIGLIP = (str(ROOT / "tests/golden/vit" / name) for name in ("dinov2", "siglip"))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("images"), dict.fromkeys("0146", 10))


@pytest.fixture(scope="module")
def blind(tmp_path_factory):
    """A backbone that ignores its image, but for rounding errors."""
    folder = shutil.copytree(DINO, tmp_path_factory.mktemp("weights") / "blind")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["embeddings.patch_embeddings.projection.weight"] *= 0
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return str(folder)


def learned(weights, images):
    model = small_model(f"model.weights={weights}", "pixels.auto_crop=false")
    model.learn(images)
    return model


def embedding(model, pixels):
    return next(backbone_of(model._model).stream([pixels], lambda own: own))[1]


def test_an_ensemble_gives_each_backbones_embedding_at_unit_rms(images, tmp_path):
    pixels = np.asarray(Image.open(images / "4/0.png").resize((16, 16)))
    ensemble = learned(f"{DINO}+{SIGLIP}", images)
    parts = [embedding(learned(weights, images), pixels) for weights in (DINO, SIGLIP)]
    right = np.concatenate([own / np.linalg.norm(own) * len(own) ** 0.5 for own in parts])
    np.testing.assert_allclose(embedding(ensemble, pixels), right, atol=1e-4)
    ensemble.save(tmp_path / "model")
    assert np.array_equal(
        *(probabilities(m, images) for m in (ensemble, clvit.load(tmp_path / "model")))
    )


@pytest.mark.slow
def test_an_ensemble_exports_and_explains(images, tmp_path):
    model = learned(f"{DINO}+{SIGLIP}", images)
    model.export(tmp_path / "export")
    found = probabilities(clvit.load(tmp_path / "export"), images)
    np.testing.assert_allclose(found, probabilities(model, images), atol=1e-4)
    model.export(tmp_path / "onnx", format="onnx")  # It checks its own answers.
    pixels = np.asarray(Image.open(images / "4/0.png").resize((16, 16)))
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    ((exported,),) = session.run(["embedding"], {"image": pixels[None]})
    np.testing.assert_allclose(exported, embedding(model, pixels), atol=1e-4)
    assert model.explain(images / "4/0.png")[0].evidence.any()


def test_an_ensemble_is_not_trained(images):
    with pytest.raises(UserError, match="cannot be trained"):
        small_model(f"model.weights={DINO}+{SIGLIP}", "method=seq_ft").learn(images)


def test_best_takes_the_cheapest_that_is_not_clearly_worse(images, blind, tmp_path, capsys):
    model, size = str(tmp_path / "model"), "--config.model.image_size=16"
    best = "--config=best", f"--config.model.candidates={blind},{DINO},{DINO}+{SIGLIP}", size
    assert main(["learn", model, str(images), f"--config.model.weights={blind}", size]) == 0
    assert main(["learn", model, str(images), *best]) == 2
    assert "clvit rebuild" in capsys.readouterr().err
    assert main(["rebuild", model, str(images), *best]) == 0
    _, first, second, *_ = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (first[0], second[0], second[-1]) == (blind, DINO, "chosen")
    assert float(first[1][:-1]) < 50 < float(second[1][:-1])
    stored = json.loads((tmp_path / "model/record.json").read_text())["model"]["config"]["model"]
    assert (stored["weights"], stored["candidates"]) == (DINO, [])
    more = write_digits(tmp_path / "more", {"7": 3})
    assert main(["learn", model, str(more), *best]) == 0 and "chosen" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("counts", "weights"), [({"0": 1, "1": 1}, None), ({"0": 9}, None), ({"0": 5, "1": 5}, SIGLIP)]
)
def test_best_compares_nothing_without_the_images_or_against_the_user(tmp_path, counts, weights):
    config = tiny_config("model.image_size=16", spec="best")
    config.model.candidates = (DINO, "no/such-model") if not weights else config.model.candidates
    config.model.weights = weights or config.model.weights
    model = clvit.Model(config)
    assert not model.learn(write_digits(tmp_path / "images", counts)).backbones
    assert model._model.config.model.weights == (weights or DINO)


@pytest.mark.parametrize(
    ("fixed", "broken", "is_clear"), [(1, 0, False), (2, 0, True), (10, 6, False), (11, 5, True)]
)
def test_a_gain_must_pass_its_standard_error(fixed, broken, is_clear):
    after = np.array([True] * fixed + [False] * broken + [True] * 50)
    before = np.array([False] * fixed + [True] * broken + [True] * 50)
    assert is_clear_gain(after, before, np.ones(len(after))) == is_clear


@pytest.mark.parametrize(
    ("recipe", "images", "mistakes", "is_suggested"),
    [
        ("auto", 100, 20, True),
        ("auto", 100, 5, False),
        ("auto", 6, 2, False),
        ("best", 100, 20, False),
    ],
)
def test_learn_suggests_best_if_the_default_backbone_often_errs(
    recipe, images, mistakes, is_suggested
):
    answers = (np.arange(images) < mistakes).astype(int)
    scores = Scores(["a", "b"], np.zeros(images, int), answers, np.ones(images))
    config = load_config(recipe)
    config.model.weights = "facebook/dinov2-small"
    assert bool(backbone_search.advice(config, scores)) == is_suggested


def test_an_ensemble_stays_frozen_under_another_recipe(images):
    model = learned(f"{DINO}+{SIGLIP}", images)._model
    assert recipes.choose(model, "auto", {}).method == "frozen"
    with pytest.raises(UserError, match="cannot be trained"):
        recipes.choose(model, "recommended", {})


def test_a_plus_in_a_folders_name_joins_nothing_once_the_folder_is_gone(images, tmp_path):
    weights = shutil.copytree(DINO, tmp_path / "c++" / "a+b")
    model = learned(str(weights), images)
    shutil.rmtree(weights)
    assert recipes.choose(model._model, None, {"method": "seq_ft"}).method == "seq_ft"
