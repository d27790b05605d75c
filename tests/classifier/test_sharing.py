"""One model in the hands of several processes and threads, and changes that would lose images."""

import copy
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import clvit
from clvit import UserError
from clvit.classifier import saved
from clvit.commands import main
from clvit.learn import pipeline
from clvit.storage import checkpoints
from tests.small_models import FLAGS, small_model, write_digits
from tests.storage.moments import content


def run(*words):
    return main([*map(str, words)])


def sizes(folder):
    model, counts = saved.load(folder, only=()), saved.image_counts(folder)
    return {name: count for name, count in zip(model.names, counts, strict=True) if name}


@pytest.fixture
def photos(tmp_path):
    return write_digits(tmp_path / "photos", dict.fromkeys("0146", 6))


@pytest.fixture
def folder(photos, tmp_path):
    assert run("learn", tmp_path / "model", photos, *FLAGS) == 0
    return tmp_path / "model"


@pytest.mark.parametrize(
    "words", ["learn {} {more}", "forget {} {photos}/0/1.png --purge", "classes {} rename 0 a"]
)
def test_a_save_never_undoes_a_change_that_it_has_not_seen(folder, photos, tmp_path, words):
    stale, more = clvit.load(folder), write_digits(tmp_path / "more", {"7": 3})
    assert run(*words.format(folder, more=more, photos=photos).split()) == 0
    changed = content(folder)
    with pytest.raises(UserError, match="has changed since this model was loaded"):
        stale.save(folder)
    assert content(folder) == changed
    stale.save(folder, overwrite=True)
    stale.save(folder)  # It is that folder's model again.
    assert sizes(folder) == dict.fromkeys("0146", 6)


def test_a_save_never_replaces_another_model_unasked(folder, model_dir, tmp_path):
    before, new = content(folder), small_model()
    new.learn(write_digits(tmp_path / "other", {"7": 2, "8": 2}))
    for other in (new, clvit.load(model_dir)):
        with pytest.raises(UserError, match="holds another model"):
            other.save(folder)
    assert content(folder) == before
    new.save(folder, overwrite=True)
    assert run("classes", folder, "undo") == 0 and len(sizes(folder)) == 4


def test_a_copy_a_link_and_a_combination_may_be_saved_back(folder, tmp_path):
    (link := tmp_path / "link").symlink_to(folder)
    copy.deepcopy(clvit.load(link)).save(folder)
    (other := small_model()).learn(write_digits(tmp_path / "other", {"7": 2, "8": 2}))
    clvit.combine(folder, other).save(folder)
    assert len(sizes(folder)) == 6


def test_changes_take_turns_and_predict_never_waits(folder, photos, tmp_path, monkeypatch):
    model, teach = clvit.load(folder), pipeline.learn
    has_begun, may_end = threading.Event(), threading.Event()

    def slowly(*arguments, **options):
        taught = teach(*arguments, **options)
        has_begun.set()
        assert may_end.wait(60)
        return taught

    monkeypatch.setattr(pipeline, "learn", slowly)
    with ThreadPoolExecutor(4) as threads:
        changes = [threads.submit(model.learn, write_digits(tmp_path / "a", {"7": 3}))]
        assert has_begun.wait(60)
        changes.append(threads.submit(model.learn, write_digits(tmp_path / "b", {"8": 3})))
        changes.append(threads.submit(model.forget, photos / "0/0.png"))
        assert threads.submit(model.predict, photos / "1/0.png").result(60)[0].label == "1"
        may_end.set()
        for change in changes:
            change.result()
    model.save(folder)
    assert sizes(folder) == {"0": 5, "1": 6, "4": 6, "6": 6, "7": 3, "8": 3}


@pytest.mark.parametrize("nothing", ["", " ", Path(), [""], []])
def test_an_empty_path_forgets_nothing(folder, photos, monkeypatch, nothing):
    monkeypatch.chdir(photos / "0")
    model = clvit.load(folder)
    with pytest.raises(UserError, match=r"empty|no image to forget"):
        model.forget(nothing)
    assert model.classes == [*"0146"]


def test_rebuilding_drops_images_only_when_asked(folder, photos, tmp_path, capsys):
    few, before = write_digits(tmp_path / "few", dict.fromkeys("014", 2)), content(folder)
    assert run("rebuild", folder, few) == 2 and content(folder) == before
    assert "18 of the model's 24 images are not there" in capsys.readouterr().err
    with pytest.raises(UserError, match="drop-missing"):
        clvit.load(folder).rebuild(few)
    assert run("rebuild", folder, few, "--drop-missing") == 0
    assert sizes(folder) == dict.fromkeys("014", 2)


def test_loading_during_an_erasure_gives_the_new_model(folder, photos, monkeypatch):
    read, writer = checkpoints.read, clvit.load(folder)
    writer.forget(photos / "6")

    def erase_first(*arguments):
        monkeypatch.setattr(checkpoints, "read", read)
        writer.save(folder)
        return read(*arguments)

    monkeypatch.setattr(checkpoints, "read", erase_first)
    assert clvit.load(folder).classes == [*"014"]


def test_a_model_that_is_really_damaged_still_says_so(folder):
    shutil.rmtree(folder / "checkpoints/heads-1")
    with pytest.raises(UserError, match="damaged"):
        clvit.load(folder)
