"""Deep images, copies and the warnings, from the command line."""

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import clvit
from clvit.classifier import saved
from clvit.classifier.groups import Grouping
from clvit.classifier.scores import Scores
from clvit.commands import main
from clvit.data.images.decoder import Decoding
from clvit.data.sources import datasets
from clvit.errors import UserError
from clvit.learn import warnings
from tests.small_models import FLAGS, small_model, write_digits


def write_noise(root, convert=lambda grey: grey, suffix="png", count=6, size=(16, 16)):
    """The labels mean nothing."""
    rng = np.random.default_rng(0)
    for name in "abc":
        (root / name).mkdir(parents=True)
        for index in range(count):
            grey = rng.integers(256, size=size, dtype=np.uint8)
            Image.fromarray(convert(grey)).save(root / name / f"{index}.{suffix}")
    return root


def deep(top, dtype):
    return lambda grey: (grey / 255 * top).astype(dtype)


@pytest.fixture
def run(capsys, caplog):
    def run(*words, status=0):
        caplog.clear()
        assert main([*map(str, words)]) == status
        return "".join(capsys.readouterr()) + caplog.text

    return run


def answers(model, folder, **options):
    return clvit.load(model).predict(sorted(folder.rglob("*.*")), top_k=3, **options)


def test_deep_images_give_the_8_bit_model_and_the_range_is_remembered(tmp_path, run):
    plain = write_noise(tmp_path / "8")
    ten = write_noise(tmp_path / "10", deep(1023, "u2"))
    wide = write_noise(tmp_path / "32", deep(10**6, "i4"), "tif")
    run("learn", tmp_path / "m8", plain, *FLAGS)
    assert "0:1023" in run("learn", tmp_path / "m10", ten, *FLAGS)
    assert "--pixel-range=" in run("learn", tmp_path / "m32", wide, *FLAGS, status=2)
    run("learn", tmp_path / "m32", wide, *FLAGS, "--pixel-range=0:1e6")
    clvit.load(tmp_path / "m32").export(tmp_path / "shipped")

    assert answers(tmp_path / "m10", ten) == answers(tmp_path / "m10", plain)
    for deep_one, plain_one in zip(
        answers(tmp_path / "m10", ten), answers(tmp_path / "m8", plain), strict=True
    ):
        assert deep_one.top == pytest.approx(plain_one.top, abs=1e-4)
    expected = [one.label for one in answers(tmp_path / "m8", plain)]
    for model, folder in (("m10", ten), ("m32", wide), ("shipped", wide)):
        assert [one.label for one in answers(tmp_path / model, folder)] == expected
    array = np.asarray(Image.open(ten / "a/0.png"))
    assert clvit.load(tmp_path / "m10").predict(array, 3) == answers(tmp_path / "m10", ten)[:1]

    assert "--pixel-range=0:1023" in run("predict", tmp_path / "m8", ten, status=2)
    run("predict", tmp_path / "m8", ten, "--pixel-range=0:1023")
    assert answers(tmp_path / "m8", ten, pixel_range=(0, 1023)) == answers(tmp_path / "m8", plain)
    assert "0:1023 -> 0:4095" in run(
        "learn", tmp_path / "m10", ten, "--pixel-range=0:4095", status=2
    )


def test_a_run_stops_unless_its_config_has_the_range(tmp_path):
    ten = str(write_noise(tmp_path, deep(1023, "u2")))
    with pytest.raises(UserError, match=r"--config\.pixels\.range=0:1023"):
        datasets.load(ten, Decoding(16))
    assert datasets.load(ten, Decoding(16, "0:1023")).train.read(0).max() > 250


def test_copies_do_not_raise_the_held_out_accuracy(tmp_path):
    rng = np.random.default_rng(1)
    for index in range(30):
        (folder := tmp_path / "abc"[index % 3]).mkdir(exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8))
        image.resize((64, 64)).save(folder / f"{index}.png")
        image.resize((80, 80)).save(folder / f"{index}.jpg")
    lesson = small_model().learn(tmp_path)
    assert lesson.scored == 60 and lesson.accuracy < 55


def test_a_group_is_on_one_side_of_the_held_out_split():
    rows = np.arange(40)
    groups = Grouping(np.uint8(rows // 2).repeat(16).reshape(40, 16))
    held = rows[groups.draw(rows, rows // 20, ["a", "b"], lambda size: size // 5)]
    assert (len(held), len({*held // 2})) == (8, 4)
    assert groups.are_whole(rows[:3]).tolist() == [True, True, False]


def test_a_copy_of_a_learned_image_is_reported(tmp_path, run):
    model, later = tmp_path / "model", tmp_path / "later/b"
    run("learn", model, write_noise(tmp_path / "first"), *FLAGS)
    later.mkdir(parents=True)
    (comment := PngImagePlugin.PngInfo()).add_text("Comment", "seen")
    Image.open(tmp_path / "first/a/0.png").save(later / "comment.png", pnginfo=comment)
    ImageOps.mirror(Image.open(tmp_path / "first/a/1.png")).save(later / "mirror.png")
    assert "or copies of them" in run("evaluate", model, later.parent, status=2)
    said = run("learn", model, later.parent)
    assert "comment.png (learned as a)" in said
    assert "mirror.png, in class b, looks like a copy of an image that was learned as a" in said
    assert len(saved.load(model).images.labels) == 19


def test_long_and_blank_pictures_and_small_classes_are_named(tmp_path, run):
    wide = write_noise(tmp_path / "wide", size=(16, 64), count=4)
    Image.new("RGBA", (9, 9)).save(wide / "a/clear.png")
    said = run("learn", tmp_path / "cut", wide, *FLAGS, "--config.augment.eval_stretch=False")
    assert "cuts away 75% of 12" in said and "--config.augment.eval_stretch=True" in said
    assert "1 image(s) are blank" in said and "clear.png" in said
    assert "recognised reliably: b (4), c (4)." in said
    assert "cuts away" not in run("learn", tmp_path / "whole", wide, *FLAGS)


def test_ordinary_images_get_no_warning(tmp_path, caplog):
    small_model().learn(write_digits(tmp_path, dict.fromkeys("01", 10)))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_class_that_is_often_taken_for_another_is_named(model_dir):
    truth, answer = np.array([0] * 26 + [1] * 2), np.array([0] * 24 + [1] * 2 + [0] * 2)
    scores = Scores(["crayfish", "lobster"], truth, answer, np.ones(28))
    (warning,) = warnings.of_model(saved.load(model_dir), [], scores)
    assert "lobster for crayfish (2 of 2)" in warning
