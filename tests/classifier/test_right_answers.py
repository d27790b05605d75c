"""Cases in which a command once gave a wrong answer with status 0."""

import json
import shlex
import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import clvit
from clvit import UserError
from clvit.classifier import calibration, thresholds
from clvit.classifier.predictor import predictor_of
from clvit.commands import main
from clvit.data import image_summary
from clvit.data.images import decoder
from clvit.learn import train_task
from tests.helpers import arrays_of
from tests.small_models import FLAGS, of_embeddings, probabilities, small_model, write_digits


def run(*words):
    return main([*map(str, words)])


def width_of(model_dir):
    return clvit.load(model_dir)._model.images.features.embeddings.shape[1]


def test_small_and_large_classes_are_rejected_and_scored_alike(model_dir):
    width, rejected, gaps = width_of(model_dir), [], []
    for rng in map(np.random.default_rng, range(6)):
        means = 0.8 * rng.normal(size=(12, width))
        spreads = rng.lognormal(0, 0.5, (12, width))  # Each class varies in directions of its own.

        def draw(sizes, means=means, spreads=spreads, rng=rng):
            labels = np.repeat(np.arange(12), sizes)
            noise = spreads[labels] * rng.normal(size=(len(labels), width))
            return np.float32(means[labels] + noise), labels

        model, scores = of_embeddings(model_dir, *draw([235] * 2 + [10] * 10))
        predictor, (fresh, truth) = predictor_of(model), draw(500)
        is_unknown = predictor.novelty(fresh) > predictor.threshold(0.1)
        rejected.append([is_unknown[truth >= 2].mean(), is_unknown[truth < 2].mean()])
        gaps.append(scores.accuracy - 100 * np.mean(predictor.logits(fresh).argmax(1) == truth))
    assert np.mean(rejected, axis=0) == pytest.approx([0.1, 0.1], abs=0.03)
    assert abs(np.mean(gaps)) < 3


def test_weighted_thresholds_and_temperature_by_hand():
    # Each of the two highest values stands for five images, so 10 of 20 + 3 lie at or above 10.
    held_out = thresholds.entry("novelty", np.arange(12.0), np.array([1.0] * 10 + [5] * 2))
    assert [thresholds.of_novelty(held_out, rate) for rate in (0.25, 0.44, 0.48)] == [11, 10, 9]
    logits, truth = np.tile([1.0, 0], (4000, 1)), np.arange(4000) // 2000
    fitted = calibration.temperature(logits, truth, np.where(truth, 1.0, 3))
    assert fitted == pytest.approx(1 / np.log(3), rel=0.01)


def test_learn_reports_an_accuracy_in_which_each_class_weighs_the_same(tmp_path):
    write_digits(tmp_path, {"0": 60})
    for place, index in enumerate(np.random.default_rng(0).permutation(20)):
        write_digits(tmp_path, {"1" if place % 2 else "1 again": 1}, start=index)
    # One class is always right and two are guessed. Counting images would give 75% at least.
    assert 100 / 3 < small_model().learn(tmp_path).accuracy < 75


def test_calibrating_takes_memory_linear_in_the_classes(model_dir, monkeypatch):
    monkeypatch.setattr(calibration, "_MOST_LOGITS", 2**18)  # So that few classes reach the bound.
    monkeypatch.setattr(calibration, "_FEWEST_IMAGES", 128)
    rng, width = np.random.default_rng(0), width_of(model_dir)
    for each in (1, 3):
        labels = np.repeat(np.arange(3000), each)
        inputs = rng.normal(size=(3000, width))[labels] + rng.normal(0, 0.1, (len(labels), width))
        tracemalloc.start()
        model, scores = of_embeddings(model_dir, np.float32(inputs), labels)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 3000 * 3000 * 8 / 2 and (each == 1 or scores.accuracy > 99)
        assert predictor_of(model).logits(inputs[-1:]).argmax() == 2999


def test_evaluate_leaves_out_what_was_learned(tmp_path, capsys):
    rng, model = np.random.default_rng(0), tmp_path / "model"

    def noise(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(path)

    for index in range(8):
        noise(tmp_path / "photos" / "ab"[index % 2] / f"{index}.png")
    assert run("learn", model, tmp_path / "photos", *FLAGS) == 0
    assert run("evaluate", model, tmp_path / "photos") == 2
    test = shutil.copytree(tmp_path / "photos", tmp_path / "test")
    ImageOps.mirror(Image.open(test / "a/0.png")).save(test / "a/mirrored.png")
    Image.open(test / "a/2.png").save(test / "a/converted.bmp")
    assert run("evaluate", model, test) == 2 and "has learned" in capsys.readouterr().err
    noise(test / "b/new.png")
    assert run("evaluate", model, test, "--format=json") == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["images"], result["learned"], result["images_by_class"]) == (1, 10, {"b": 1})


def test_placeholders_are_never_classes(tmp_path, capsys):
    model, inbox = tmp_path / "model", write_digits(tmp_path / "inbox", dict.fromkeys("0146", 12))
    assert run("learn", model, write_digits(tmp_path / "photos", {"0": 20, "1": 20}), *FLAGS) == 0
    assert run("classes", model, "rename", "1", "on/off") == 0
    assert run("classes", model, "rename", "0", "_unknown") == 2
    assert run("predict", model, inbox, "--unknown", f"--sort-into={tmp_path}/sorted") == 0
    assert run("discover", model, inbox, f"--out={tmp_path}/found", "--groups=2") == 0
    assert {path.name for path in tmp_path.glob("sorted/*")} == {"0", "on%2Foff", "_unknown"}
    capsys.readouterr()
    assert (
        run("learn", model, tmp_path / "sorted") == 0
        and run("learn", model, tmp_path / "found") == 2
    )
    assert "--relabel" not in capsys.readouterr().err and clvit.load(model).classes == [
        "0",
        "on/off",
    ]
    (tmp_path / "found/group-01").rename(tmp_path / "found/named")
    assert run("learn", model, tmp_path / "found") == 0
    assert clvit.load(model).classes == ["0", "on/off", "named"]


def test_withdrawn_images_stay_out_until_they_are_relearned(tmp_path, capsys):
    model, photos = tmp_path / "model", write_digits(tmp_path / "photos", dict.fromkeys("014", 5))
    assert run("learn", model, photos, *FLAGS) == 0
    twin = shutil.copytree(model, tmp_path / "twin")
    assert run("classes", model, "remove", "4") == run("forget", model, photos / "0/0.png") == 0
    (note := PngImagePlugin.PngInfo()).add_text("note", "other bytes")
    Image.open(photos / "0/0.png").save(photos / "1/again.png", pnginfo=note)
    assert run("rebuild", model, photos) == run("combine", model, model, twin) == 0
    assert run("learn", model, write_digits(photos, {"1": 6})) == 0
    assert "Left out 7 image(s)" in capsys.readouterr().out
    assert np.bincount(clvit.load(model)._model.images.labels).tolist() == [4, 6]
    (photos / "1/again.png").unlink()
    assert run("learn", model, photos, "--relearn") == 0
    relearned = clvit.load(model)
    assert relearned.classes == [*"014"] and "withdrawn" not in arrays_of(relearned._model)
    assert relearned.learn(photos).known == 16


def test_combine_names_confused_classes_with_a_command_that_merges_them(tmp_path, capsys):
    for name, start, classes in (
        ("a", 0, ("0", "4 motorcycle")),
        ("b", 20, ("1", "4 Motor bikes")),
    ):
        photos = write_digits(tmp_path / f"{name}-photos", dict.fromkeys(classes, 12), start)
        assert run("learn", tmp_path / name, photos, *FLAGS) == 0
    capsys.readouterr()
    assert run("combine", tmp_path / "my out", tmp_path / "a", tmp_path / "b") == 0
    out = capsys.readouterr().out
    (command,) = (line for line in out.splitlines() if "clvit classes" in line)
    assert "% on 48 held-out images" in out and main(shlex.split(command)[1:]) == 0
    assert clvit.load(tmp_path / "my out").classes == ["0", "4 motorcycle", "1"]


@pytest.mark.parametrize("has_room", [True, False])
def test_a_file_that_is_replaced_during_learn_poisons_nothing(
    tmp_path, held_out, monkeypatch, has_room
):
    photos, learn = write_digits(tmp_path / "photos", {"0": 4, "1": 4}), train_task.learn
    untouched, model, expected = (
        shutil.copytree(photos, tmp_path / "copy"),
        small_model(),
        small_model(),
    )

    def replace_first(*arguments):
        shutil.copy(held_out / "6/100.png", photos / "0/0.png")
        return learn(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(train_task, "learn", replace_first)
        if has_room:
            model.learn(photos)
        else:
            patch.setattr(image_summary, "_MOST_KEPT_BYTES", 0)
            with pytest.raises(UserError, match=r"0\.png: it has changed"):
                model.learn(photos)
    expected.learn(untouched)
    assert model.learn(untouched).known == 8 * has_room
    np.testing.assert_allclose(*(probabilities(m, held_out) for m in (model, expected)), atol=1e-6)


@pytest.mark.parametrize("overrides", [(), ("method=seq_ft", "train.epochs=1")])
def test_learn_decodes_each_photograph_once(tmp_path, monkeypatch, overrides):
    rng, decoded, decode = np.random.default_rng(0), [], decoder.decode
    for index in range(16):
        folder = tmp_path / ("train" if index < 12 else "test") / "ab"[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(9, 12, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((400, 300)).save(folder / f"{index}.jpg")
    monkeypatch.setattr(
        decoder, "decode", lambda *given: decoded.append(given[2]) or decode(*given)
    )
    assert small_model(*overrides).learn(tmp_path).scored == 4
    assert sorted(decoded) == sorted(map(str, tmp_path.rglob("*.jpg")))
