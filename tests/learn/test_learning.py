import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

import clvit
from clvit import Model, UserError
from clvit.classifier import calibration, saved
from clvit.commands import main
from clvit.data import tasks
from clvit.training.checkpoints import Checkpoints
from tests.helpers import TINY, TINY_VIT, arrays_of, same, shared_data, tiny_config
from tests.small_models import probabilities, recall, small_model, write_digits


def test_additions_give_what_one_folder_would(model_dir, held_out, tmp_path):
    whole, growing = small_model(), small_model()
    whole.learn(write_digits(tmp_path / "all", dict.fromkeys("0146", 30)))
    for counts in ({"0": 1}, {"0": 12, "1": 30}, {"4": 30}, {"0": 30, "6": 30}):
        lesson = growing.learn(write_digits(tmp_path / "growing", counts))
    assert (lesson.new_classes, lesson.improved_classes, lesson.known) == ({"6": 30}, {"0": 18}, 72)
    for other in (growing, clvit.load(model_dir)):
        np.testing.assert_allclose(
            probabilities(other, held_out), probabilities(whole, held_out), atol=1e-4
        )
    assert min(recall(whole, held_out, name) for name in "0146") >= 0.5
    assert lesson.scored == 120 and 60 < lesson.accuracy <= 100


def test_moved_and_doubled_images_are_reported_and_left(model_dir, tmp_path, caplog):
    folder = write_digits(tmp_path, {"0": 3, "1": 3})
    (folder / "0/0.png").rename(folder / "1/was_zero.png")
    write_digits(folder, {"4": 1, "4 again": 1}, start=50)
    shutil.copy(folder / "1/1.png", folder / "1/copy.png")
    lesson = clvit.load(model_dir).learn(folder)
    assert (lesson.new_classes, lesson.improved_classes, lesson.known, lesson.skipped) == (
        {},
        {},
        6,
        3,
    )
    assert "was_zero.png (learned as 0)" in caplog.text
    assert f"in two classes: {folder}/4/50.png and {folder}/4 again/50.png" in caplog.text


def test_a_class_of_one_image_neither_vanishes_nor_takes_over(held_out, tmp_path):
    model = small_model()
    model.learn(write_digits(tmp_path / "first", dict.fromkeys("146", 40)))
    before = np.mean([recall(model, held_out, name) for name in "146"])
    model.learn(write_digits(tmp_path / "second", {"0": 1}))
    assert recall(model, held_out, "0") >= 0.5
    assert np.mean([recall(model, held_out, name) for name in "146"]) > before - 0.15


def test_one_image_of_each_class_gives_modest_probabilities(held_out, tmp_path):
    model = small_model()
    lesson = model.learn(write_digits(tmp_path, dict.fromkeys("014", 1)))
    assert lesson.accuracy is None and "too few images" in str(lesson)
    assert model.predict(tmp_path / "4/0.png")[0].label == "4"
    assert probabilities(model, held_out).max(axis=1).mean() < 0.9


def test_a_name_is_one_class_in_either_normal_form(tmp_path):
    model = small_model()
    model.learn(write_digits(tmp_path / "mac", {"0 cafe\u0301, 猫": 2, "1": 2}))
    lesson = model.learn(write_digits(tmp_path / "linux", {"0 caf\u00e9, 猫": 3}))
    assert lesson.improved_classes == {"0 caf\u00e9, 猫": 1} and len(model.classes) == 2


def test_a_test_folder_is_scored_and_not_learned(tmp_path):
    write_digits(tmp_path / "train", dict.fromkeys("01", 9))
    write_digits(tmp_path / "val", dict.fromkeys("01", 4), start=50)
    lesson = small_model().learn(tmp_path)
    assert (lesson.new_classes, lesson.scored) == ({"0": 9, "1": 9}, 8)


def test_paths_arrays_and_pillow_images_agree_in_any_batch(model_dir, held_out):
    model, paths = clvit.load(model_dir), sorted(held_out.rglob("10[01].png"))
    together = model.predict(paths, top_k=4)
    arrays = np.stack([Image.open(path) for path in paths])
    assert model.predict(arrays, 4) == together
    assert model.predict(arrays[..., 0]) == model.predict(arrays[..., [0, 0, 0]])
    for one in (str(paths[3]), arrays[3], Image.open(paths[3])):
        assert model.predict(one, 4) == together[3:4]
    assert sum(together[0].top.values()) == pytest.approx(1)
    assert model.predict(arrays / 255, 4) == together
    with pytest.raises(UserError, match="--pixel-range"):
        model.predict(arrays - 500.0)


RECIPES = [
    pytest.param(TINY_VIT, ["head=discriminant"], id="arcl"),
    pytest.param(TINY_VIT, [], id="arcl-refined"),
    pytest.param(TINY, ["method=hc2d"], id="hc2d", marks=pytest.mark.slow),
    pytest.param(TINY, ["method=dytox_hc2d"], id="dytox_hc2d", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("spec", "overrides"), RECIPES)
def test_learners_that_train_take_one_class_and_known_ones(tmp_path, held_out, spec, overrides):
    gentle = [
        "train.learning_rate=1e-4",
        "train.head_rate_factor=3000",
        "train.epochs=8",
        "heads.refine_epochs=20",
    ]
    longer = ["augment.padding=0", "augment.flip=false", "augment.policy=none", "memory.size=60"]
    longer += [
        "train.epochs=20",
        "train.learning_rate=5e-3",
        "balance.epochs=10",
        "model.drop_path=0",
    ]
    model = Model(tiny_config(*overrides, *(gentle if spec == TINY_VIT else longer), spec=spec))
    model.learn(write_digits(tmp_path / "digits", dict.fromkeys("01", 20)))
    shutil.rmtree(tmp_path / "digits")
    model.save(tmp_path / "model")
    model = clvit.load(tmp_path / "model")
    model.learn(write_digits(tmp_path / "digits", {"4": 20}))
    lesson = model.learn(write_digits(tmp_path / "digits", {"0": 30}))
    assert (lesson.improved_classes, lesson.scored > 0) == ({"0": 10}, True)
    assert min(recall(model, held_out, name) for name in "014") >= 0.4


@pytest.mark.parametrize("overrides", [(), pytest.param(("method=dytox",), marks=pytest.mark.slow)])
def test_a_finished_workdir_is_a_model_that_goes_on(runner, tmp_path, overrides):
    results, workdir, _ = runner(TINY, *overrides)
    test, model = tasks.open_dataset(tiny_config()).test, clvit.load(workdir)
    answers = model.predict(map(test.read, range(len(test))))
    right = [
        one.label == model.classes[label] for one, label in zip(answers, test.labels, strict=True)
    ]
    assert 100 * np.mean(right) == pytest.approx(results["last_accuracy"])
    model.learn(write_digits(tmp_path / "more", {"9": 12}))
    model.save(tmp_path / "model")
    kept = saved.load(tmp_path / "model")
    assert kept.additions == [*results["tasks"], ["9"]]
    assert np.bincount(kept.learner_state["memory"]["labels"]).tolist() == [1] * 7


@pytest.mark.slow
def test_a_learn_that_dies_keeps_the_model_and_then_goes_on(tmp_path, monkeypatch, capsys):
    folder, save = write_digits(tmp_path / "digits", dict.fromkeys("01", 12)), Checkpoints.save
    flags = [f"--config={TINY_VIT}", "--config.head=discriminant", "--config.checkpoint_seconds=0"]
    assert main(["learn", f"{tmp_path}/a", str(folder), *flags]) == 0
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    write_digits(folder, dict.fromkeys("46", 12))

    def save_then_die(checkpoints, record, state):
        save(checkpoints, record, state)
        if record.step == 2:
            assert clvit.load(tmp_path / "a").classes == ["0", "1"]
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save_then_die)
        assert main(["learn", f"{tmp_path}/a", str(folder)]) == 130
    assert clvit.load(tmp_path / "a").classes == ["0", "1"]
    for name in "ab":
        assert main(["learn", f"{tmp_path}/{name}", str(folder)]) == 0
    assert same(arrays_of(saved.load(tmp_path / "a")), arrays_of(saved.load(tmp_path / "b")))
    assert capsys.readouterr().err.count("from where the last attempt stopped") == 1


def test_what_is_refused(model_dir, tmp_path):
    folder = write_digits(tmp_path, {"9": 2})
    with pytest.raises(UserError, match="method: frozen -> arcl"):
        clvit.load(model_dir, config="arcl").learn(folder)
    with pytest.raises(UserError, match="neither a single class"):
        small_model("head=concatenated").learn(folder)
    with pytest.raises(UserError, match="no classes yet"):
        Model().predict([])


REAL_WEIGHTS = "model.weights=facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056"


@pytest.mark.slow
def test_drawn_shapes_with_the_real_backbone():
    rng = np.random.default_rng(0)

    def drawn(corners):
        image = Image.new("RGB", (96, 96), tuple(rng.integers(160, 256, 3)))
        circle, colour = (*rng.uniform(40, 56, 2), rng.uniform(25, 38)), rng.integers(120, size=3)
        ImageDraw.Draw(image).regular_polygon(circle, corners, rng.uniform(0, 360), tuple(colour))
        return image

    model = Model(tiny_config(REAL_WEIGHTS, "model.image_size=84", spec="auto"))
    shapes = {"triangle": 3, "square": 4, "disc": 60}
    for names in (["triangle", "square"], ["disc"]):
        model.learn({name: [drawn(shapes[name]) for _ in range(10)] for name in names})
    test = {name: [drawn(corners) for _ in range(10)] for name, corners in shapes.items()}
    assert model.evaluate(test).accuracy >= 90


@pytest.mark.slow
def test_real_flowers_with_the_defaults(tmp_path):
    model, classes = (
        Model(tiny_config(REAL_WEIGHTS, spec="auto")),
        sorted(path for path in shared_data("flowers").iterdir() if path.is_dir()),
    )
    for group in (classes[:3], classes[3:]):
        for folder in group:
            (tmp_path / folder.name).mkdir()
            for image in sorted(folder.iterdir())[:25]:
                (tmp_path / folder.name / image.name).symlink_to(image)
        model.learn(tmp_path)
    test = [image for folder in classes for image in sorted(folder.iterdir())[25:]]
    answers = zip(model.predict(test), test, strict=True)
    assert np.mean([one.label == image.parent.name for one, image in answers]) >= 0.9


def test_the_temperature_outlasts_additions_that_say_nothing_about_it(tmp_path):
    model = small_model("method=arcl", "train.epochs=1", "heads.carry=false")
    temperatures = []
    for counts in ({"0": 10}, {"1": 10}, {"4": 4, "6": 4}):
        model.learn(write_digits(tmp_path / "digits", counts))
        temperatures.append(model._model.temperature)
    assert temperatures[0] == 16 != temperatures[1] == temperatures[2]


def test_a_frozen_backbone_keeps_its_probes_and_counts_them_once(tmp_path):
    model = small_model("head=refined", "heads.refine_epochs=1")
    for names in ("01", "46"):
        lesson = model.learn(write_digits(tmp_path / names, dict.fromkeys(names, 10)))
    assert lesson.scored == 8
    again, _ = calibration.calibrated(model._model)
    assert again.temperature == model._model.temperature != 16


def test_a_folder_one_level_too_high(tmp_path):
    write_digits(tmp_path / "all" / "digits", dict.fromkeys("01", 2))
    assert small_model().learn(tmp_path / "all").new_classes == {"0": 2, "1": 2}
