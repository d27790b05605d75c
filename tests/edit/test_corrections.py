"""Forgetting, relabelling, combining and rebuilding, against models that were learned afresh."""

import shutil

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import clvit
from clvit import UserError
from clvit.classifier import saved
from clvit.commands import main
from clvit.learners import memory
from tests.helpers import ROOT, TINY, arrays_of, tiny_config
from tests.small_models import SMALL, probabilities, small_model, write_digits

OFF = "heads.keep_features=false"


@pytest.fixture(scope="module")
def queries(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("queries"), dict.fromkeys("01467", 3), start=120)


def learned(folder, *overrides):
    model = small_model(*overrides)
    model.learn(folder)
    return model


def assert_as_afresh(model, folder, queries, *overrides):
    fresh = learned(folder, *overrides)
    assert sorted(model.classes) == fresh.classes
    np.testing.assert_allclose(
        probabilities(model, queries), probabilities(fresh, queries), atol=1e-4
    )
    np.testing.assert_allclose(*(m._predictor.threshold(0.2) for m in (model, fresh)), rtol=1e-3)


def move(image, folder):
    folder.mkdir(exist_ok=True)
    image.rename(folder / f"{image.parent.name}-{image.name}")
    if not any(image.parent.iterdir()):
        image.parent.rmdir()


def command(*words):
    return main([*map(str, words)])


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_corrections_gives_a_model_learned_afresh(seed, queries, tmp_path):
    rng = np.random.default_rng(seed)
    folder = write_digits(tmp_path / "all", {"4": 9, "6": 2, "7": 7})
    model = learned(folder)
    for step, action in enumerate(rng.permutation(["forget", "relabel", "combine"] * 2)):
        images = [*rng.permutation(sorted(folder.rglob("*.png")))[:3]]
        if action == "forget":
            images[0].unlink()  # It is then known by its path alone.
            assert sum(model.forget(images).images.values()) == 3
            for image in images:
                image.unlink(missing_ok=True)
        elif action == "relabel":
            for image in images:
                move(image, folder / rng.choice(["0", "4", "7"]))
        else:
            theirs = write_digits(tmp_path / f"{step}", {"1": 4, "4": 3}, start=20 + 10 * step)
            for image in theirs.rglob("*.png"):
                (folder / image.parent.name).mkdir(exist_ok=True)
                shutil.copy(image, folder / image.parent.name)
            for image in images:
                (theirs / image.parent.name).mkdir(exist_ok=True)
                shutil.copy(image, theirs / image.parent.name / "shared.png")
            other = learned(theirs)
            shutil.rmtree(theirs)
            model = clvit.combine(*rng.permutation([model, other]))
        for empty in [own for own in folder.iterdir() if not any(own.iterdir())]:
            empty.rmdir()
        if action != "forget":  # After combining, it only notes where the images are.
            assert not model.learn(folder, relabel=True).improved_classes
    assert_as_afresh(model, folder, queries)


def test_relabelling_names_what_is_gone_and_drops_an_emptied_class(tmp_path, capsys):
    folder, model = write_digits(tmp_path / "all", {"0": 5, "1": 5, "4": 1}), tmp_path / "model"
    learned(folder).save(model)
    folder = shutil.copytree(folder, tmp_path / "copy")
    move(folder / "4/0.png", folder / "1")
    (folder / "0/3.png").unlink()
    assert command("learn", model, folder) == 0
    assert "--relabel" in capsys.readouterr().err and clvit.load(model).classes == ["0", "1", "4"]
    assert command("learn", model, folder, "--relabel") == 0
    out = capsys.readouterr().out
    assert "Relabelled 1 image(s)" in out and "1 learned image(s) are gone" in out
    assert f"{tmp_path}/all/0/3.png" in out
    assert clvit.load(model).classes == ["0", "1"]


def test_every_folder_renamed(queries, tmp_path):
    model = learned(folder := write_digits(tmp_path, {"0": 5, "1": 5}))
    for name in "01":
        (folder / name).rename(folder / f"{name} anew")
    assert model.learn(folder, relabel=True).relabelled == 10
    assert_as_afresh(model, folder, queries)


def test_an_image_is_known_by_its_pixels_and_in_memory(tmp_path):
    model = learned(folder := write_digits(tmp_path / "all", {"0": 5, "1": 5}))
    (note := PngImagePlugin.PngInfo()).add_text("note", "other bytes")
    Image.open(folder / "0/1.png").save(tmp_path / "copy.png", pnginfo=note)
    (folder / "1/0.png").replace(folder / "0/0.png")  # The name now means this picture.
    given = [tmp_path / "copy.png", np.asarray(Image.open(folder / "1/2.png")), folder / "0/0.png"]
    assert model.forget(given).images == {"0": 1, "1": 2}
    assert str(folder / "0/0.png") in model._model.images.paths


@pytest.mark.parametrize(
    ("target", "message"),
    [("elsewhere/3.png", "It learned one from"), ("other", "no image in"), ("all", "all of its")],
)
def test_a_mistaken_path_forgets_nothing(tmp_path, target, message):
    model = learned(write_digits(tmp_path / "all", {"0": 4, "1": 4}))
    write_digits(tmp_path / "other", {"4": 1})
    with pytest.raises(UserError, match=message):
        model.forget([tmp_path / "all/0/0.png", tmp_path / target])
    assert len(model._model.images.paths) == 8


def test_features_can_be_switched_off_and_on(queries, tmp_path):
    folder, model = write_digits(tmp_path / "all", {"0": 12, "1": 12}), tmp_path / "model"
    learned(folder).save(model)
    assert command("learn", model, folder, f"--config.{OFF}") == 0
    state = arrays_of(saved.load(model))
    assert "features" not in state and "paths" not in state["learned"]
    images = sorted(folder.glob("0/*.png"))[:6]
    assert command("forget", model, *images[:5]) == 0  # Their files stand in for their features.
    for image in images:
        image.unlink()
    assert command("forget", model, images[5]) == 2
    write_digits(folder, {"0": 1}, start=int(images[5].stem))
    assert command("learn", model, folder, "--config.heads.keep_features=true") == 0
    images[5].unlink()
    assert command("forget", model, images[5]) == 0
    assert_as_afresh(clvit.load(model), folder, queries)


def test_format_1_catches_up_when_it_is_given_its_folder(tmp_path):
    shutil.unpack_archive(ROOT / "tests/formats/1/learned.tar.xz", tmp_path)
    folder = write_digits(tmp_path / "digits", dict.fromkeys("0147", 6))
    model = tmp_path / "finished"
    assert clvit.load(model).predict(folder / "0/0.png", unknown_rate=0.3)[0].novelty is not None
    assert command("learn", model, folder, "--config.heads.keep_features=true") == 0
    shutil.rmtree(folder)
    (remains,) = (opened := clvit.load(model)).forget(folder / "7/1.png").remains
    assert "backbone has not unlearned" in remains
    assert opened._model.statistics["discriminant"]["counts"].tolist() == [6, 6, 6, 5]


@pytest.mark.slow
def test_a_stored_exemplar_goes_with_its_image(tmp_path):
    model = clvit.Model(tiny_config("method=replay", "memory.size=40", spec=TINY))
    model.learn(folder := write_digits(tmp_path, {"0": 4, "1": 4}))
    assert "head was trained" in str(model.forget(folder / "1/2.png"))
    left = memory.examples_of(model._model.learner_state["memory"])
    secret = np.asarray(Image.open(folder / "1/2.png"))
    assert len(left) == 7 and not any(np.array_equal(left.read(k), secret) for k in range(7))


def test_combining_follows_names_and_keeps_the_first_label(queries, tmp_path, capsys):
    ours = learned(write_digits(tmp_path / "ours", {"0": 6, "6": 6, "1": 6}))
    ours.merge("0", "6", into="round")
    theirs = write_digits(tmp_path / "theirs", {"0": 4, "6": 4, "4": 6, "7": 3}, start=4)
    shutil.copy(tmp_path / "ours/1/0.png", theirs / "4/mislabelled.png")
    other = learned(theirs)
    other.remove("7")
    other.rename("4", "four")
    ours.save(tmp_path / "a")
    other.save(tmp_path / "b")
    assert command("combine", *(tmp_path / name for name in ("out", "a", "b"))) == 0
    assert "(1, not four)" in capsys.readouterr().err
    write_digits(tmp_path / "all/round", {"0": 8, "6": 8})
    write_digits(tmp_path / "all/four", {"4": 6}, start=4)
    whole = clvit.load(tmp_path / "out")
    assert_as_afresh(whole, write_digits(tmp_path / "all", {"1": 6}), queries)
    assert whole.learn(write_digits(tmp_path / "more", {"4": 1})).improved_classes == {"four": 1}
    assert command("combine", *(tmp_path / name for name in ("out", "a", "b"))) == 2


def test_other_backbones_are_refused_with_the_reason(model_dir, tmp_path):
    other = learned(write_digits(tmp_path, {"0": 2, "1": 2}), "augment.eval_crop=0.5")
    with pytest.raises(UserError, match=r"eval_crop is 1\.0 and 0\.5"):
        clvit.combine(model_dir, other)
    shutil.unpack_archive(ROOT / "tests/formats/1/learned.tar.xz", tmp_path)
    with pytest.raises(UserError, match="cannot be combined"):
        clvit.combine(model_dir, tmp_path / "finished")
    trained, state = (model := clvit.load(model_dir))._model, arrays_of(model._model)
    readout = state["params"]["readout"] | {"norm": {"scale": np.ones(1), "bias": np.ones(1)}}
    params = state["params"] | {"readout": readout}
    model._set(trained.replace(params=params, learner_state={"unaveraged": readout}))
    with pytest.raises(UserError, match="training has changed the backbone of model 2"):
        clvit.combine(model_dir, model)


def test_rebuilding_keeps_the_edits(queries, tmp_path, capsys):
    first = write_digits(tmp_path / "first", {"0": 6, "1": 6, "7": 2})
    second = write_digits(tmp_path / "second", {"4": 6, "6": 6})
    model = learned(first)
    model.learn(second)
    model.merge("0", "6", into="round")
    model.remove("7")
    model.forget(second / "4/5.png")
    model.save(folder := tmp_path / "model")
    assert command("rebuild", folder, first) == 2 and "4 (5)" in capsys.readouterr().err
    assert command("rebuild", folder, first, second, "--config.head=class_mean") == 0
    assert "Left out 3 image(s)" in capsys.readouterr().err
    write_digits(tmp_path / "all/round", {"0": 6, "6": 6})
    whole = write_digits(tmp_path / "all", {"1": 6, "4": 5})
    assert_as_afresh(rebuilt := clvit.load(folder), whole, queries, "head=class_mean")
    assert saved.load(folder).additions == [["round", "1"], ["4"]]
    assert rebuilt.learn(write_digits(tmp_path / "more", {"6": 7})).improved_classes == {"round": 1}
    model.rebuild(first, second, config=tiny_config(*SMALL, "model.image_size=8", spec="frozen"))
    assert model._model.network.image_size == 8 and model.classes == ["round", "1", "4"]
