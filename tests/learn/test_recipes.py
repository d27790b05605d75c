"""How `learn` chooses whether to train."""

import logging
import shutil

import numpy as np
import pytest

import clvit
from clvit.classifier import saved
from clvit.commands import main
from clvit.learn import recipes
from tests.helpers import arrays_of, same
from tests.small_models import FLAGS, recall, small_model, write_digits


@pytest.mark.parametrize(
    ("has_accelerator", "sizes", "overrides", "method", "said"),
    [
        (False, [500, 500], {}, "frozen", ""),
        (True, [50, 50, 3], {}, "seq_ft", "is fine-tuned"),
        (True, [500, 49], {}, "frozen", "two new classes of 50 images"),
        (True, [], {}, "frozen", "two new classes of 50 images"),
        (True, [50, 50], {"heads.carry": "false"}, "frozen", "heads.carry"),
        (True, [50, 50], {"method": "frozen"}, "frozen", ""),
        (False, [5, 5], {"method": "seq_ft"}, "seq_ft", ""),
    ],
)
def test_the_choice(monkeypatch, caplog, has_accelerator, sizes, overrides, method, said):
    monkeypatch.setattr(recipes, "_has_accelerator", lambda: has_accelerator)
    with caplog.at_level(logging.INFO):
        assert recipes.for_addition(recipes.choose(None, None, overrides), sizes).method == method
    assert said in caplog.text if said else not caplog.text


@pytest.mark.slow
def test_a_model_alternates_until_the_user_chooses(tmp_path, monkeypatch, held_out):
    monkeypatch.setattr(recipes, "_has_accelerator", lambda: True)
    folder = tmp_path / "model"

    def learn(names, count, *flags):
        images = write_digits(tmp_path / names, dict.fromkeys(names, count))
        assert not main(["learn", str(folder), str(images), *flags])
        return saved.load(folder)

    # The tints are so easy to tell apart that the loss would otherwise be 0.
    few = learn("01", 20, *FLAGS, "--config.train.temperature=1e4", "--config.train.on_trial=0")
    many = learn("46", 50)
    told = learn("23", 50, "--config.method=frozen")
    later = learn("57", 50)
    again = learn("89", 50, "--config.method=auto")
    models = few, many, told, later, again
    methods = [model.config["method"] for model in models]
    assert methods == ["auto", "auto", "frozen", "frozen", "auto"]
    encoders = [model.params["encoder"] for model in models]
    assert not same(*encoders[:2]) and same(encoders[1], encoders[3])
    assert not same(*encoders[3:])
    assert not same(
        few.statistics["auto"]["means"],
        many.statistics["auto"]["means"][:2],
    )
    assert min(recall(clvit.load(folder), held_out, name) for name in "0146") >= 0.9


@pytest.mark.parametrize("override", ["head=class_mean", "head=refined", "method=hc2d"])
def test_the_default_takes_another_head_or_method(override):
    key, value = override.split("=")
    assert recipes.choose(None, None, {key: value})[key] == value


def test_a_runs_keys_are_refused():
    with pytest.raises(clvit.UserError, match="train_per_class is for a run"):
        recipes.choose(None, None, {"data.train_per_class": "5"})


def test_features_of_images_that_are_gone_are_carried_and_not_scored(tmp_path, monkeypatch):
    monkeypatch.setattr("clvit.classifier.groups._NEAR", 0)  # This backbone embeds digits alike.
    model = small_model("method=seq_ft", "train.temperature=1e4", "train.learning_rate=1e-2")
    for names in ("01", "46"):
        model._config.method = "frozen" if names == "01" else "seq_ft"
        lesson = model.learn(write_digits(tmp_path / names, dict.fromkeys(names, 20)))
        shutil.rmtree(tmp_path / names)
    assert (lesson.method, lesson.scored) == ("seq_ft", 8)
    probes, kept = (arrays_of(model._model)[name] for name in ("features", "statistics"))
    assert probes["is_carried"].tolist() == [True] * 40 + [False] * 40
    assert probes["was_trained_on"].sum() == 32
    np.testing.assert_allclose(
        probes["embeddings"][:20].mean(0), kept["auto"]["means"][0], atol=1e-5
    )


def test_arcl_cannot_take_over_a_model_that_has_no_masks(model_dir):
    with pytest.raises(clvit.UserError, match="method: frozen -> arcl"):
        recipes.choose(saved.load(model_dir), None, {"method": "arcl"})


@pytest.mark.parametrize("name", [None, "auto", "frozen", "recommended"])
def test_a_model_keeps_the_average_that_it_began_with(model_dir, name):
    model = saved.load(model_dir)
    model.config.average.update(floor=0.25, by_images=False)
    model.config.heads.carry_ridge = 0.3
    config = recipes.choose(model, name, {})
    assert config.average.to_dict() == {"floor": 0.25, "by_images": False}
    assert config.heads.carry_ridge == 0.3
    assert recipes.choose(model, name, {"average.floor": "0"}).average.floor == 0
