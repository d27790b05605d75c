"""`auto` keeps a trained addition only if held-out images do better for it."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest

from clvit import Model
from clvit.classifier import backfill
from clvit.classifier.predictor import backbone_of
from clvit.learn import recipes, training_gate
from clvit.learn.training_gate import Verdict
from tests.helpers import same, tiny_config
from tests.small_models import SMALL, probabilities, small_model, write_digits

RUINOUS = ("train.temperature=1e4", "train.learning_rate=1")


@pytest.fixture(autouse=True)
def _accelerator(monkeypatch):
    monkeypatch.setattr(recipes, "_has_accelerator", lambda: True)


def auto(*overrides):
    return Model(tiny_config(*SMALL, *overrides, spec="auto"))


@pytest.mark.parametrize(
    ("mended", "spoiled", "has_helped"),
    [(0, 0, False), (1, 0, False), (2, 0, True), (10, 6, False), (11, 5, True), (0, 9, False)],
)
def test_a_gain_must_pass_its_standard_error(mended, spoiled, has_helped):
    verdict = Verdict(100, mended, spoiled)
    assert verdict.has_helped == has_helped
    assert ("was kept" if has_helped else "was undone") in str(verdict)


@pytest.mark.parametrize(
    ("counts", "start", "is_tried"),
    [
        ({"4": 3, "6": 2}, 0, False),
        ({"4": 60}, 0, False),
        ({"0": 50, "1": 50}, 30, False),  # More of the known classes, as from a new domain.
        ({"4": 90, "6": 50, "7": 2}, 0, True),
    ],
    ids=["tiny", "one class", "known classes", "uneven"],
)
def test_ruinous_training_leaves_the_frozen_model(tmp_path, held_out, counts, start, is_tried):
    first = write_digits(tmp_path / "first", {"0": 20, "1": 20})
    second = write_digits(tmp_path / "second", counts, start)
    tried, frozen = auto(*RUINOUS), small_model(*RUINOUS)
    for model in (frozen, tried):
        model.learn(first)
        lesson = model.learn(second)
    assert lesson.method == "frozen" and ("was undone" in str(lesson)) == is_tried
    assert not tried._model.has_trained
    np.testing.assert_allclose(*(probabilities(m, held_out) for m in (tried, frozen)), atol=1e-4)


def test_training_that_helps_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(training_gate, "judge", lambda *_: Verdict(20, 5, 0))
    tried, frozen = auto("train.temperature=1e4"), small_model()
    images = write_digits(tmp_path / "images", {"4": 50, "6": 50})
    frozen.learn(images)
    lesson = tried.learn(images)
    assert lesson.method == "seq_ft" and "was kept: it fixed 5" in str(lesson)
    assert not same(*(model._model.params["encoder"] for model in (tried, frozen)))


def test_forgetting_shows_only_in_images_that_were_embedded_again(tmp_path):
    model, images = small_model(), write_digits(tmp_path / "images", dict.fromkeys("0146", 10))
    model.learn(images)
    good = model._model
    zeros = jax.tree.map(np.zeros_like, good.params["encoder"])
    stale = dataclasses.replace(good.images.features, is_carried=np.ones(40, bool))
    trained = good.replace(
        params=good.params | {"encoder": zeros}, images=good.images.with_columns(stale)
    )
    blind = backfill.after_training(trained, {}, 40)  # It gives all images one answer.
    assert training_gate.judge(blind, good) == Verdict(20, 0, 15)
    assert training_gate.judge(good, blind) == Verdict(20, 15, 0)
    shutil.rmtree(images / "4")
    assert training_gate.judge(backfill.after_training(trained, {}, 40), good).unchecked == ("4",)


@pytest.mark.parametrize("gone", [(), ("1",)], ids=["all at hand", "one class gone"])
def test_after_training_the_old_images_are_embedded_again(tmp_path, gone):
    model = small_model("method=seq_ft", "train.temperature=1e4", "train.learning_rate=1e-2")
    model.learn(old := write_digits(tmp_path / "old", {"0": 6, "1": 6}))
    for name in gone:
        shutil.rmtree(old / name)
    model.learn(write_digits(tmp_path / "new", {"4": 6, "6": 6}))
    table, backbone = model._model.images, backbone_of(model._model)
    assert [*table.features.is_carried] == [model._model.names[k] in gone for k in table.labels]
    ((_, now),) = backbone.stream([old / "0/0.png"], backbone.pixels)
    kept = table.features.embeddings
    np.testing.assert_allclose(kept[table.paths.index(str(old / "0/0.png"))], now, atol=1e-4)
    means = [kept[table.labels == label].mean(axis=0) for label in range(4)]
    np.testing.assert_allclose(model._model.head_stats["means"], means, atol=1e-4)


@pytest.mark.parametrize(
    ("fate", "method"),
    [("gone", "frozen"), ("one class gone", "frozen"), ("moved", "seq_ft"), ("packed", "seq_ft")],
)
def test_auto_trains_only_if_every_old_class_can_be_read_again(
    tmp_path, monkeypatch, caplog, fate, method
):
    monkeypatch.setattr(training_gate, "judge", lambda *_: Verdict(20, 5, 0))
    model, old = auto("train.temperature=1e4"), write_digits(tmp_path / "old", {"0": 6, "1": 1})
    model.learn(shutil.make_archive(old, "zip", old) if fate == "packed" else old)
    new = write_digits(tmp_path / "new", {"4": 50, "6": 50})
    if fate == "moved":
        shutil.copytree(old, new, dirs_exist_ok=True)
    shutil.rmtree(old / "1" if fate == "one class gone" else old)
    assert model.learn(new).method == method
    assert model._model.has_trained == (method != "frozen") != ("is at hand" in caplog.text)
