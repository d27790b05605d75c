import shutil

import numpy as np
import pytest

import clvit
from clvit.classifier import saved
from clvit.commands import main
from clvit.edit import class_edits
from tests.helpers import TINY, arrays_of, run_clvit
from tests.small_models import probabilities, small_model, write_digits


@pytest.fixture
def copy(model_dir, tmp_path):
    return shutil.copytree(model_dir, tmp_path / "copy")


def classes(folder, *words):
    return main(["classes", str(folder), *words])


def test_a_renamed_class_is_still_fed_by_its_old_folder(copy, held_out, tmp_path, capsys):
    before = probabilities(clvit.load(copy), held_out)
    assert classes(copy, "rename", "0", "0 <zero>") == classes(copy) == 0
    assert capsys.readouterr().out.splitlines()[-5:-3] == [
        "Class     Images  Addition  Former names",
        "0 <zero>      30         1  0",
    ]
    np.testing.assert_array_equal(probabilities(clvit.load(copy), held_out), before)
    lesson = clvit.load(copy).learn(write_digits(tmp_path / "digits", {"0": 32}))
    assert (lesson.improved_classes, lesson.known) == ({"0 <zero>": 2}, 30)


def test_merging_gives_what_one_folder_would(copy, held_out, tmp_path):
    assert classes(copy, "merge", "0", "6", "--into=round") == 0
    folder = write_digits(tmp_path / "digits", {"1": 30, "4": 30})
    write_digits(folder / "round", {"0": 30, "6": 30})
    expected = small_model()
    expected.learn(folder)
    np.testing.assert_allclose(
        probabilities(clvit.load(copy), held_out), probabilities(expected, held_out), atol=1e-4
    )


def test_removing_leaves_no_trace_and_undo_brings_it_back(
    copy, model_dir, held_out, tmp_path, capsys
):
    assert classes(copy, "remove", "1") == 0
    assert "as if it had never seen them" in capsys.readouterr().out
    expected = small_model()
    expected.learn(write_digits(tmp_path / "digits", dict.fromkeys("046", 30)))
    np.testing.assert_allclose(
        probabilities(clvit.load(copy), held_out), probabilities(expected, held_out), atol=1e-4
    )
    state = arrays_of(saved.load(copy))
    assert not state["statistics"]["auto"]["means"][1].any()
    assert 1 not in {*state["features"]["labels"], *state["learned"]["labels"]}
    again = clvit.load(copy)
    folder = write_digits(tmp_path / "digits", {"1": 30})
    assert again.learn(folder, relearn=True).new_classes == {"1": 30}
    assert classes(copy, "undo") == 0
    np.testing.assert_array_equal(
        *(probabilities(clvit.load(path), held_out) for path in (copy, model_dir))
    )
    assert classes(copy, "undo") == 0 and clvit.load(copy).classes == ["0", "4", "6"]


def test_editing_from_python_is_what_the_command_does(copy, held_out):
    model = clvit.load(copy)
    model.rename("0", "zero")
    model.merge("zero", "6", into="round")
    model.remove("1")
    for words in ("rename 0 zero", "merge zero 6 --into=round", "remove 1"):
        assert classes(copy, *words.split()) == 0
    assert model.classes == ["round", "4"]
    np.testing.assert_array_equal(
        probabilities(model, held_out), probabilities(clvit.load(copy), held_out)
    )


@pytest.mark.slow
def test_a_merged_class_keeps_exemplars_of_both_parts(runner):
    model = saved.load(runner(TINY)[1])
    first = model.learner_state["memory"]["labels"]
    stored = class_edits.merge(model, model.names[:2], "both").learner_state["memory"]
    (shard,) = stored["shards"]
    assert first[shard[stored["labels"][shard] == 0]].tolist() == [0, 1, 0, 1]


def test_a_trained_head_with_exemplars(runner, held_out, tmp_path):
    copy = shutil.copytree(runner(TINY)[1], tmp_path / "copy")
    before = dict(zip("013467", probabilities(clvit.load(copy), held_out).T, strict=True))
    assert classes(copy, "undo") == 2
    assert classes(copy, "merge", "7", "0") == classes(copy, "remove", "3", "4", "6") == 0
    best = np.maximum(before["0"], before["7"])
    np.testing.assert_allclose(
        probabilities(clvit.load(copy), held_out)[:, 0], best / (best + before["1"])
    )
    assert sorted(saved.load(copy).learner_state["memory"]["labels"]) == [1, 1, 1, 1, 3, 3]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["rename", "0"], "rename OLD NEW"),
        (["rename", "0", "1"], "merge them"),
        (["rename", "00", "x"], "no class 00. Did you mean 0?"),
        (["rename", "0", " "], "not blank"),
        (["merge", "0"], "two classes or more"),
        (["remove", "0", "1", "4", "6"], "at least one class"),
    ],
)
def test_mistakes_change_nothing(copy, capsys, words, message):
    record = (copy / "record.json").read_bytes()
    assert classes(copy, *words) == 2
    assert message in capsys.readouterr().err and (copy / "record.json").read_bytes() == record


def test_a_damaged_model_points_to_undo(copy, capsys):
    shutil.rmtree(copy / "checkpoints" / "heads-2")
    assert main(["predict", str(copy), str(copy)]) == 2
    assert "undo" in capsys.readouterr().err
    assert classes(copy, "undo") == 0 and clvit.load(copy).classes == ["0", "1"]


@pytest.mark.slow
def test_lost_weights_give_one_message_and_no_traceback(copy):
    pieces = copy.glob("checkpoints/params-*/**/d/*")
    max(pieces, key=lambda piece: piece.stat().st_size).unlink()
    _, err = run_clvit("predict", copy, copy, cwd=copy, status=2)
    assert err.startswith("error:") and "is damaged" in err
