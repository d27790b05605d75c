"""Whole runs on a tiny pretrained ViT, in this process, on four devices."""

import functools
import hashlib

import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from clvit.runs import experiment
from clvit.training.checkpoints import Checkpoints
from tests.helpers import ROOT, TINY, TINY_VIT, dying_after_save, same, tiny_config

QKV = {"encoder/block0/qkv_kernel", "readout/block/qkv_kernel"}
HEAD = {"head/linear/kernel", "head/linear/bias"}


@pytest.fixture(scope="module")
def run(runner):
    return functools.partial(runner, TINY_VIT)


def final(workdir):
    return Checkpoints(workdir).restore()[1]


def moved(before, after):
    before, after = (flatten_dict(state["params"], sep="/") for state in (before, after))
    return {path for path in before if "slot" not in path and not same(before[path], after[path])}


def test_arcl_trains_what_it_should_and_keeps_no_image(run):
    results, workdir, starts = run()
    assert moved(starts[0, "train"], starts[1, "train"]) == QKV | HEAD
    # Under query masking, only the class token's row matters in the last block, and it is masked.
    assert moved(starts[1, "train"], final(workdir)) == {"encoder/block0/qkv_kernel"} | HEAD
    old, new = (
        state["params"]["head"]["linear"]["kernel"]
        for state in (starts[1, "train"], final(workdir))
    )
    assert same(old[:, :2], new[:, :2]) and (old[:, 2:] != new[:, 2:]).all()
    masks = final(workdir)["masks"]
    assert (masks["images"], masks["total"].shape, masks["total"][:, 0].sum()) == (72, (2, 17), 0)
    assert (results["stored_images"], results["head"]) == (0, "refined")


def test_results_record_the_weights_and_the_drift(run):
    results = run()[0]
    weights = (ROOT / "tests/golden/vit/dinov2/model.safetensors").read_bytes()
    assert results["weights_sha256"] == hashlib.sha256(weights).hexdigest()
    assert results["normalisation"] == {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]}
    first, *later = results["attention_drift"]
    assert first == 0 and len(later) == 2 and min(later) > 0


def test_seq_ft_differs_from_the_second_task_on(run):
    (_, _, arcl), (_, workdir, seq_ft) = run(), run("method=seq_ft")
    assert same(arcl[1, "train"]["params"], seq_ft[1, "train"]["params"])
    assert moved(arcl[2, "train"], seq_ft[2, "train"]) == QKV | HEAD
    assert "masks" not in final(workdir)


@pytest.mark.slow
def test_the_papers_reading_with_masks_per_head(run):
    _, workdir, starts = run(
        "arcl.reading=paper", "arcl.per_head=true", "arcl.regions=random", "head=concatenated"
    )
    assert moved(starts[1, "train"], final(workdir)) == QKV | HEAD
    assert final(workdir)["masks"]["total"].shape == (2, 2, 17)
    assert sorted(final(workdir)) == ["drift", "gallery", "learned", "masks", "params"]


@pytest.mark.slow
def test_frozen_under_every_head(run):
    results, workdir, starts = run(
        "method=frozen", "other_heads=concatenated,class_mean,discriminant", "frozen.views=1"
    )
    assert moved(starts[0, "train"], final(workdir)) == HEAD
    assert results["attention_drift"] == [0, 0, 0]

    alone, workdir, starts = run("method=frozen", "head=discriminant")
    assert not starts
    assert set(final(workdir)) == {"drift", "gallery", "heads", "learned", "params", "statistics"}
    assert alone["accuracy_matrix"] == results["other_heads"]["discriminant"]["accuracy_matrix"]
    assert alone["last_accuracy"] > 100 / 3  # Twice chance, even on random weights.


@pytest.mark.slow
def test_tasks_of_one_class_leave_the_backbone_alone(run):
    results, _, starts = run("data.num_tasks=6", "head=class_mean")
    assert not starts and results["attention_drift"] == [0] * 6


def test_joint_learns_all_classes_at_once(run):
    results, workdir, starts = run("method=joint")
    assert moved(starts[0, "train"], final(workdir)) == QKV | HEAD and len(results["tasks"]) == 1


@pytest.mark.slow
def test_hc2d_and_replay_on_the_vit(run):
    results, workdir, starts = run("method=hc2d", "hc2d.placement=only")
    assert {path.split("/")[0] for path in moved(starts[1, "separate"], final(workdir))} == {
        "readout",
        "head",
    }
    assert results["stored_images"] == run("method=replay")[0]["stored_images"] == 12


@pytest.mark.slow
def test_the_heads_serve_convit_too(runner):
    results = runner(TINY, "method=seq_ft", "head=discriminant", "other_heads=refined")[0]
    assert results["last_accuracy"] > 100 / 3 and list(results["other_heads"]) == ["refined"]


@pytest.mark.slow
def test_resuming_a_masked_phase_is_exact(run, tmp_path):
    with dying_after_save(1, 2):
        experiment.run(tiny_config("checkpoint_seconds=0", spec=TINY_VIT), tmp_path)
    assert experiment.run(tiny_config(spec=TINY_VIT), tmp_path)["resumes"] == 1
    np.testing.assert_equal(final(tmp_path), final(run()[1]))


@pytest.mark.parametrize("count", [17, 3])
def test_the_last_batch_is_scored(tmp_path, caplog, count):
    options = "method=frozen", "head=class_mean", "data.class_order=0,1,2", "batch_size=8"
    config = tiny_config(*options, f"data.test_per_class={count}", spec=TINY_VIT)
    assert np.sum(experiment.run(config, tmp_path)["task_confusion"], 1).tolist() == [count] * 3
    assert "seconds left." in caplog.text  # Even with nothing to train.
