"""A kill at any write of a command leaves what was there before it, or what it makes."""

import shutil

import pytest

from clvit.commands import main
from clvit.runs import experiment
from clvit.storage import outputs, store
from tests.helpers import TINY_VIT, tiny_config
from tests.small_models import write_digits
from tests.storage.moments import content, outside_checkpoints, rebuilt, watching


def versions(folder, moment=None):
    """Returns both records, with the bytes of every checkpoint that they name."""
    if moment:  # The store reads its records from a folder.
        rebuilt({name: own for name, own in moment.items() if "/" not in name}, folder)
    kept = [store.Store(folder).record(name) for name in (store.RECORD, store.PREVIOUS)]
    named = {name: {} for record in kept for name in store.records.checkpoints_of(record)}
    for path, own in (moment or content(folder)).items():
        if path.startswith("checkpoints/") and (name := path.split("/")[1]) in named:
            named[name][path] = own
    return kept, named


def shown(folder):
    """Returns the files as another program reads them."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    named = {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: path.read_bytes() for name, path in named.items() if "/." not in f"/{name}"}


@pytest.mark.parametrize(
    "words",
    [
        "classes {} undo",
        "classes {} rename 0 a",
        pytest.param("classes {} remove 0", marks=pytest.mark.slow),
        pytest.param("classes {} merge 0 1", marks=pytest.mark.slow),
        pytest.param("learn {} {photos}", marks=pytest.mark.slow),
    ],
)
def test_a_model_has_both_old_versions_or_both_new(model_dir, tmp_path, words):
    model, photos = shutil.copytree(model_dir, tmp_path / "model"), tmp_path / "photos"
    before = versions(model)
    write_digits(photos, {"7": 3})
    with watching(model) as moments:
        assert main([word.format(model, photos=photos) for word in words.split()]) == 0
    after = versions(model)
    assert after[0][1] == before[0][0] != after[0][0]
    found = [versions(tmp_path / f"records{k}", moment) for k, moment in enumerate(moments)]
    steps = found.count(before)
    assert 2 < steps < len(found) - 2 and found == [before] * steps + [after] * (len(found) - steps)
    for k in (steps - 1, steps):  # On either side of the step, the next change loses nothing.
        assert main(["classes", str(rebuilt(moments[k], tmp_path / str(k))), "undo"]) == 0
        assert versions(tmp_path / str(k)) == (found[k][0][::-1], found[k][1])
        left = {path.name for path in (tmp_path / str(k) / "checkpoints").iterdir()}
        assert left == found[k][1].keys()


@pytest.mark.slow
def test_an_export_with_weights_is_the_old_or_the_new(model_dir, tmp_path):
    model, out = shutil.copytree(model_dir, tmp_path / "model"), tmp_path / "out"
    assert main(["export", str(model), f"--out={out}"]) == 0
    assert main(["classes", str(model), "undo"]) == 0
    (out / "README.md").write_text("mine")
    before = shown(out)
    with watching(out) as moments:
        assert main(["export", str(model), f"--out={out}"]) == 0
    after = shown(out)
    assert after["classes.json"] != before["classes.json"]
    assert content(out).keys() - after.keys() == {".clvit-export.json"}
    assert len(moments) > 20 and after["README.md"] == b"mine"
    for k, moment in enumerate(moments):
        found = shown(rebuilt(moment, tmp_path / str(k)))
        assert found.items() <= before.items() or found.items() <= after.items()
        assert found in (before, after) or "model.safetensors" not in found


def test_a_set_of_files_is_never_mixed_and_the_next_write_tidies(tmp_path):
    old = {"index": b"1", "a/both": b"1", "a/old": b"1"}
    new = {"index": b"2", "a/both": b"2", "b/new": b"2"}
    outputs.replace(tmp_path / "out", "report", old)
    with watching(tmp_path / "out") as moments:
        outputs.replace(tmp_path / "out", "report", new)
    for k, moment in enumerate(moments):
        found = shown(folder := rebuilt(moment, tmp_path / str(k)))
        assert found in (old, new) if "index" in found else len({*found.values()}) <= 1
        outputs.replace(folder, "report", new)
        left = {name for name, own in content(folder).items() if own is not None}
        assert shown(folder) == new and left == {*new, ".clvit-report.json"}


@pytest.mark.slow
def test_a_run_goes_on_from_any_write(tmp_path):
    overrides = "method=frozen", "head=class_mean", "data.class_order=3,0", "data.num_tasks=1"
    config = tiny_config(*overrides, spec=TINY_VIT)
    expected = experiment.run(config, tmp_path / "unwatched")["accuracy_matrix"]
    with watching(tmp_path / "run") as moments:
        experiment.run(config, tmp_path / "run")
    moments = outside_checkpoints(moments)
    assert len(moments) > 20
    for k, moment in enumerate(moments):
        folder = rebuilt(moment, tmp_path / str(k))
        assert experiment.run(config, folder)["accuracy_matrix"] == expected
        assert "model" in store.Store(folder).record()
