"""After `forget`, no byte that clvit wrote gives the image away, whatever came before."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import clvit
from clvit.classifier import saved
from clvit.commands import main
from clvit.runs import experiment
from clvit.storage import checkpoints, files
from clvit.training.checkpoints import Checkpoints
from tests.edit.traces import Secret, contents_of
from tests.helpers import ROOT, TINY_VIT, tiny_config
from tests.small_models import FLAGS, SMALL, write_digits
from tests.storage.moments import outside_checkpoints, rebuilt, watching


def run(*words):
    return main([*map(str, words)])


class Desk:
    """A growing folder of files with unmistakable names, and all that clvit writes."""

    def __init__(self, root, reader):
        self.root, self.reader, self.count = root, reader, 0
        self.photos, self.model = root / "photos", root / "model"

    def add(self, counts):
        for name, count in counts.items():
            (self.photos / name).mkdir(parents=True, exist_ok=True)
            for _ in range(count):
                self.count += 1
                write_digits(self.root / "new", {name: 1}, start=self.count)
                image = self.root / "new" / name / f"{self.count}.png"
                image.rename(self.photos / name / f"private-{self.count:03}-photo.png")

    def images(self, name="*"):
        return sorted(self.photos.glob(f"{name}/*.png"))

    def secret(self, path):
        return Secret.of(path, self.reader)

    def written(self):
        return contents_of(self.model, self.root / "cache", self.root / "temporary")

    def killed(self, choose, *words):
        """Leaves the model as a kill would, at the moment of a command that `choose` picks."""
        with watching(self.model) as moments:
            run(*words)
        shutil.rmtree(self.model)
        rebuilt(choose(moments), self.model)


@pytest.fixture
def desk(tmp_path, cache, model_dir, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    desk = Desk(tmp_path, clvit.load(model_dir))
    desk.add({"0": 5, "1": 5, "4 zebrafish": 3})
    assert run("learn", desk.model, desk.photos, *FLAGS) == 0
    return desk


def test_the_search_finds_a_learned_image(desk):
    found = {what for what, _ in desk.secret(desk.images()[0]).traces(desk.written())}
    assert found == {"name", "digest", "pixel digest", "fingerprint", "features"}


def with_other_metadata(path):
    (note := PngImagePlugin.PngInfo()).add_text("note", "edited")
    Image.open(path).copy().save(path, pnginfo=note)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(k, marks=pytest.mark.slow) for k in range(2, 8))]
)
def test_nothing_is_left_after_any_history(desk, seed):
    rng, erased = np.random.default_rng(seed), {}
    model, photos = desk.model, desk.photos

    def command(*words):
        if rng.random() < 0.5:
            desk.killed(lambda moments: moments[rng.integers(len(moments))], *words)
        else:
            run(*words)

    def step(action):
        if action == "learn":
            desk.add({rng.choice(["0", "1", "6"]): 2})
            command("learn", model, photos)
        elif action == "relabel":
            (image := rng.choice(desk.images("1"))).rename(photos / "0" / image.name)
            desk.add({"1": 1})
            command("learn", model, photos, "--relabel")
        elif action == "archive":
            command("learn", model, shutil.make_archive(desk.root / "packed", "gztar", photos))
        elif action == "switch":
            keeps = not saved.load(model, ()).config.heads.keep_features
            command("learn", model, photos, f"--config.heads.keep_features={keeps}")
        elif action == "review":
            command(rng.choice(["audit", "evaluate"]), model, photos)
        elif action == "rebuild":
            command("rebuild", model, photos, "--drop-missing")
        else:
            command("classes", model, *action.split())

    actions = ["learn", "relabel", "archive", "switch", "review", "rebuild", "undo", "remove 6"]
    for _ in range(3):
        for action in rng.choice(actions, 3):
            step(action)
        learned = {row.tobytes() for row in saved.load(model, ["learned"]).images.digests}
        secrets = {path: desk.secret(path) for path in desk.images()}
        image = rng.choice([path for path in secrets if secrets[path].needles["digest"] in learned])
        purge = ["--purge"] * rng.integers(2)
        if rng.random() < 0.5:
            with_other_metadata(image)
        if rng.random() < 0.5:
            desk.killed(lambda moments: rng.choice(moments), "forget", model, image, *purge)
        assert run("forget", model, image, *purge) == 0
        erased[image.name] = secrets[image]
        if purge:
            assert not secrets[image].is_marked(desk.written())
            image.unlink()
        written = desk.written()
        assert [trace for secret in erased.values() for trace in secret.traces(written)] == []


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_killed_erasure_is_never_undone_and_repeating_it_ends_it(desk, is_gone):
    secret = desk.secret(image := desk.images()[2])
    assert run("classes", desk.model, "rename", "1", "one") == 0
    if is_gone:
        image.unlink()
    with watching(desk.model) as moments:
        assert run("forget", desk.model, image, "--purge") == 0
    old = moments[0]["record.json"]
    late = [one for one in moments if one["record.json"] != old]
    early = outside_checkpoints([one for one in moments if one["record.json"] == old])
    for moment in (early[-1], late[0], late[len(late) // 2], late[-1]):
        shutil.rmtree(desk.model)
        rebuilt(moment, desk.model)
        if moment["record.json"] != old:
            assert run("classes", desk.model, "undo") == 2
        assert run("forget", desk.model, image, "--purge") == 0
        assert secret.traces(written := desk.written()) == [] and not secret.is_marked(written)


def test_forget_cannot_be_undone_and_purge_takes_only_its_own_marker(desk):
    first, second = map(desk.secret, images := desk.images()[:2])
    assert run("forget", desk.model, *images) == 0 and run("classes", desk.model, "undo") == 2
    assert first.traces(desk.written()) == [] and first.is_marked(desk.written())
    assert run("forget", desk.model, images[0], "--purge") == 0
    assert [one.is_marked(desk.written()) for one in (first, second)] == [False, True]
    assert run("forget", desk.model, "--purge") == 0 and not second.is_marked(desk.written())


def test_a_mistyped_path_is_refused_even_with_purge(desk):
    assert run("forget", desk.model, desk.photos / "0/nobody.png", "--purge") == 2


def test_a_save_from_python_erases_too(desk):
    secret, model = desk.secret(image := desk.images()[0]), clvit.load(desk.model)
    model.forget(image)
    model.rename("1", "one")
    model.save(desk.model)
    assert secret.traces(desk.written()) == [] and secret.is_marked(desk.written())
    model.rename("one", "1")
    model.save(desk.model)
    assert run("classes", desk.model, "undo") == 0  # Later changes can be undone again.
    model.save(desk.model, purge=True, overwrite=True)
    assert not secret.is_marked(desk.written())


def test_an_image_that_only_the_version_before_has_is_erased(desk):
    desk.add({"6": 2})
    secret = desk.secret(image := desk.images("6")[0])
    assert run("learn", desk.model, desk.photos) == run("classes", desk.model, "undo") == 0
    image.unlink()
    assert run("forget", desk.model, image) == 0 and secret.traces(desk.written()) == []


def test_a_removed_class_leaves_no_name(desk):
    secrets = [*map(desk.secret, desk.images("4*"))]
    assert run("classes", desk.model, "rename", "4 zebrafish", "danio") == 0
    assert (
        run("classes", desk.model, "remove", "danio") == run("forget", desk.model, "--purge") == 0
    )
    written = desk.written()
    assert not [place for place, own in written.items() if b"zebrafish" in own or b"danio" in own]
    assert [trace for secret in secrets for trace in secret.traces(written)] == []


def test_a_killed_training_is_erased(desk, monkeypatch):
    desk.add({"6": 6, "7": 6})
    save = Checkpoints.save

    def save_then_die(checkpoints, record, state):
        save(checkpoints, record, state)
        checkpoints.wait()
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoints, "save", save_then_die)
    flags = "--config.method=seq_ft", "--config.checkpoint_seconds=0"
    assert run("learn", desk.model, desk.photos, *flags) == 130
    assert [*desk.model.glob("learning/*/record.json")]
    assert run("forget", desk.model, desk.images("6")[0], "--purge") == 0
    assert not (desk.model / "learning").exists()


@pytest.fixture
def cached(desk):
    """The desk, after a benchmark run on its folder has filled the caches."""
    own = "method=frozen", "head=class_mean", "measure.drift=false", "data.class_order="
    config = tiny_config(
        *SMALL, *own, f"data.source={desk.photos}", "data.num_tasks=1", spec=TINY_VIT
    )
    experiment.run(config, desk.root / "run")
    return desk


def test_the_caches_of_runs_and_of_earlier_releases_are_erased(cached, cache):
    secret = cached.secret(image := cached.images()[0])
    digest, key = secret.needles["digest"], f"{'a' * 32}-{'b' * 32}"
    assert {Path(place).parent.name for _, place in secret.traces(contents_of(cache))} == {
        "features",
        "scans",
    }
    (shard,) = (one for one in map(Path.read_bytes, cache.glob("features/*")) if digest in one)
    (cache / f"features/{key}.npz").write_bytes(shard[:-30])  # Cut short.
    (cache / f"features/.{key}.npz.clvit-partial").write_bytes(shard[:-30])
    rows = np.frombuffer(secret.needles["features"], np.float32)[None]
    np.savez(
        cache / f"features/{'c' * 32}-{'d' * 32}.npz", digests=np.zeros((1, 16), "u1"), rows=rows
    )
    files.write_json(cache / f"scans/{'e' * 32}.json", {f"{image.name} (1, 2, 3)": digest.hex()})
    (cache / "features/notes.txt").write_text("mine")
    assert run("forget", cached.model, image) == 0
    assert secret.traces(cached.written()) == [] and (cache / "features/notes.txt").exists()


@pytest.mark.parametrize("place", ["cache/features", "cache/scans", "model/checkpoints"])
def test_a_place_that_cannot_be_erased_is_named(cached, monkeypatch, capsys, place):
    secret, unlink = cached.secret(image := cached.images()[0]), os.unlink

    def read_only(path, **options):
        if place in str(path):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", read_only)
        assert run("forget", cached.model, image) == 2
    assert f"Cannot delete {cached.root / place}" in capsys.readouterr().err
    assert run("forget", cached.model, image) == 0 and secret.traces(cached.written()) == []


def test_a_killed_process_leaves_nothing_in_the_temporary_folder(desk):
    secret = desk.secret(image := desk.images()[0])
    packed = shutil.make_archive(desk.root / "packed", "gztar", desk.photos)
    code = f"""
import os, pathlib
from clvit.storage import files
from clvit.data.sources import archives
member = archives.enter(pathlib.Path({packed!r})) / "0/{image.name}"
with files.scratch_folder() as scratch:  # As a model on its way to a bucket is.
    assert len(os.listdir(scratch.parent)) == 1
    (scratch / "copy").write_bytes(member.read_bytes())
    os._exit(0)"""
    environment = os.environ | {"TMPDIR": str(desk.root / "temporary")}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True)
    with files.scratch_folder() as in_use:
        (in_use / "work").touch()
        assert run("forget", desk.model, image) == 0 and (in_use / "work").exists()
    assert secret.traces(desk.written()) == []


def test_a_damaged_record_hides_no_checkpoint(desk):
    secret = desk.secret(image := desk.images()[0])
    desk.add({"6": 2})
    assert run("learn", desk.model, desk.photos) == 0
    (desk.model / "previous.json").write_text("{")
    assert run("forget", desk.model, image) == 0 and secret.traces(desk.written()) == []


def test_a_model_holds_no_absolute_path_and_finds_a_moved_source(desk):
    assert run("classes", desk.model, "rename", "1", "one") == 0
    assert not [place for place, own in desk.written().items() if bytes(desk.root) in own]
    moved = desk.photos.rename(desk.root / "elsewhere")
    assert run("learn", desk.model, moved) == 0
    image = min(moved.glob("0/*"))
    assert clvit.load(desk.model).explain(image)[0].nearest[0]["path"] == str(image)
    assert run("classes", desk.model, "undo") == 0 and "1" in clvit.load(desk.model).classes


def test_a_moved_model_forgets_a_file_that_is_gone(desk):
    (desk.root / "deep/down").mkdir(parents=True)
    moved = desk.model.rename(desk.root / "deep/down/model")
    (image := desk.images()[0]).unlink()
    assert run("forget", moved, desk.root / "other/0" / image.name) == 2
    assert clvit.load(moved).forget(image).images == {"0": 1}


@pytest.mark.parametrize("is_new", [True, False])
def test_without_keep_features_no_features_are_kept(desk, is_new):
    if is_new:
        shutil.rmtree(desk.model)
    off = "--config.heads.keep_features=False"
    for counts in ({}, {"6": 6}):
        desk.add(counts)
        assert run("learn", desk.model, desk.photos, *FLAGS, off) == 0
        written = desk.written()
        found = {what for path in desk.images() for what, _ in desk.secret(path).traces(written)}
        assert found == {"digest", "pixel digest", "fingerprint"}
    assert run("forget", desk.model, desk.images()[0]) == 0
    assert clvit.load(desk.model).predict(desk.images()[1], unknown=True)[0].novelty is not None


@pytest.mark.parametrize("place", ["temporary", "model"])
def test_a_full_disk_is_named(desk, monkeypatch, capsys, place):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    class FullDisk:
        def save(self, *_):
            raise ValueError(f"RESOURCE_EXHAUSTED: Error writing [OS error 28: {os.strerror(28)}]")

    desk.add({"6": 2})
    if place == "temporary":
        monkeypatch.setattr(os, "pwrite", no_room)
    else:
        monkeypatch.setattr(checkpoints, "_checkpointer", FullDisk)
    packed = shutil.make_archive(desk.root / "packed", "gztar", desk.photos)
    assert run("learn", desk.model, packed) == 2
    error = capsys.readouterr().err.partition("error: ")[2]
    assert str(desk.root / place) in error and "No space left" in error and "Make room" in error
    if place == "temporary":  # A folder needs no room there.
        assert run("learn", desk.model, desk.photos) == 0
