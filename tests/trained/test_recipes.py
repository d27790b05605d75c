"""How `learn` chooses whether to train."""

import logging

import pytest

import clvit
from clvit.commands import main
from clvit.trained import recipes, saved
from tests.helpers import same
from tests.trained.conftest import FLAGS, recall, write_digits


@pytest.mark.parametrize(
    ("has_accelerator", "sizes", "overrides", "method", "said"),
    [
        (False, [500, 500], {}, "frozen", "on a CPU"),
        (True, [50, 50, 3], {}, "seq_ft", "The backbone trains"),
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


def test_a_model_alternates_until_the_user_chooses(tmp_path, monkeypatch, held_out):
    monkeypatch.setattr(recipes, "_has_accelerator", lambda: True)
    folder = tmp_path / "model"

    def learn(names, count, *flags):
        images = write_digits(tmp_path / names, dict.fromkeys(names, count))
        assert not main(["learn", str(folder), str(images), *flags])
        return saved.load(folder)

    # The tints are so easy to tell apart that the loss would otherwise be 0.
    few = learn("01", 20, *FLAGS, "--config.train.temperature=1e4")
    many = learn("46", 50)
    told = learn("23", 50, "--config.method=frozen")
    later = learn("57", 50)
    models = few, many, told, later
    assert [model.config["method"] for model in models] == ["frozen", "seq_ft", "frozen", "frozen"]
    encoders = [model.state["params"]["encoder"] for model in models]
    assert not same(*encoders[:2]) and same(encoders[1], encoders[3])
    assert not same(few.state["statistics"]["means"], many.state["statistics"]["means"][:2])
    assert min(recall(clvit.load(folder), held_out, name) for name in "0146") >= 0.9


def test_arcl_cannot_take_over_a_model_that_has_no_masks(model_dir):
    with pytest.raises(clvit.UserError, match="method: frozen -> arcl"):
        recipes.choose(saved.load(model_dir), None, {"method": "arcl"})
