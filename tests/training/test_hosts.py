"""Two processes of two devices each, on loopback, against one process of four."""

import argparse
import contextlib
import signal
import socket
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from clvit.commands import hosts
from clvit.commands.process import compiled_programs
from clvit.data.examples import Examples
from clvit.data.streams import Pool, Sampling, Share
from clvit.errors import UserError
from clvit.storage import files
from clvit.training.checkpoints import Checkpoints
from clvit.training.feeds import Feed
from tests.data.test_transforms import PLAIN
from tests.helpers import TINY, TINY_VIT, numbered_examples, start_clvit, wait_for_save


@contextlib.contextmanager
def two_hosts(spec, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--num-processes=2"
    command = f"--config={spec}", f"--workdir={folder}", "--config.checkpoint_seconds=0", *flags
    both = [
        start_clvit(*command, f"--process-id={k}", cwd=folder.parent, devices=2) for k in (0, 1)
    ]
    try:
        yield both
    finally:
        for process in both:
            process.kill()
            process.communicate()


def finish(both, status=0):
    outputs = [process.communicate(timeout=600) for process in both]
    assert [process.returncode for process in both] == [status] * 2, outputs
    return outputs


def check_against_one_host(folder, alone_folder, kept):
    (record, state), (alone, expected) = (
        Checkpoints(path).restore() for path in (folder, alone_folder)
    )
    assert record.first_step == pytest.approx(alone.first_step, rel=1e-5)
    assert record.scores == alone.scores
    assert record.losses[-1]["loss"] == pytest.approx(alone.losses[-1]["loss"], rel=1e-3)
    for ours, theirs in zip(*map(jax.tree.leaves, (state[kept], expected[kept])), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-2 if ours.dtype == float else 1)
    return state, expected


@pytest.mark.slow
def test_two_hosts_train_hc2d_and_both_stop_at_ones_signal(runner, tmp_path):
    folder = tmp_path / "run"
    with two_hosts(TINY, folder) as both:
        wait_for_save(both[0], folder, lambda run: run["task"] == 1 and run["step"])
        both[1].send_signal(signal.SIGTERM)
        finish(both, status=128 + signal.SIGTERM)
    with two_hosts(TINY, folder) as both:
        (out, err), (silent, _) = finish(both)
    assert "4 x cpu on 2 hosts" in err and "Average" in out and "Average" not in silent
    assert files.read_json(folder / "results.json")["resumes"] == 1
    check_against_one_host(folder, runner(TINY)[1], "memory")


@pytest.mark.slow
def test_two_hosts_train_arcl_and_survive_a_kill(runner, tmp_path):
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    with two_hosts(TINY_VIT, killed) as first:
        wait_for_save(first[0], killed, lambda run: run["task"] == 1 and run["step"])
        first[1].kill()
        with two_hosts(TINY_VIT, unbroken) as both:  # JAX takes 100 seconds to give a host up.
            finish(both)
        assert first[0].wait(timeout=300)
    with two_hosts(TINY_VIT, killed) as both:
        finish(both)
    resumed, whole = (files.read_json(path / "results.json") for path in (killed, unbroken))
    assert (resumed["resumes"], resumed["params_sha256"]) == (1, whole["params_sha256"])

    state, expected = check_against_one_host(unbroken, runner(TINY_VIT)[1], "statistics")
    # The threshold is an argmin, so rounding moves it for about one image in 40. A host whose
    # masks went missing would take away half of each count, and the counts reach 50.
    assert state["masks"]["images"] == expected["masks"]["images"] == 72
    np.testing.assert_allclose(state["masks"]["total"], expected["masks"]["total"], atol=5)


@pytest.mark.parametrize("mixup", [0, 0.8])
def test_a_host_reads_only_its_share(mixup):
    examples, read = numbered_examples(np.arange(40)), set()
    pool = Pool.of(Examples(lambda i: read.add(i) or examples.read(i), examples.labels))

    def batch(places):
        return Feed(pool, Sampling(1, 40, 10, mixup=mixup), Share(10, places), PLAIN, seed=0)(2)

    last = batch(range(9, 12))
    assert read == {*last["label"], *last.get("other_label", ())} and last["weight"].tolist() == [
        1,
        0,
        0,
    ]
    np.testing.assert_equal(last, {name: rows[9:] for name, rows in batch(range(12)).items()})


NO_FLAGS = argparse.Namespace(coordinator=None, num_processes=None, process_id=None)
JOB = {"JAX_PLATFORMS": "cuda", "SLURM_NTASKS": "4", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_NUM_TASKS": "1"}])
def test_a_lone_process_in_a_larger_job_joins_nothing(step):
    assert hosts.find(NO_FLAGS, JOB | step) is None


@pytest.mark.parametrize(
    ("nodes", "local", "more", "gpus"),
    [
        (4, 0, {}, [0, 1, 2, 3]),
        (2, 1, {}, [2, 3]),
        (1, 3, {}, [3]),
        (1, 3, {"CUDA_VISIBLE_DEVICES": "0"}, [0]),
        (2, 1, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
    ],
)
def test_slurms_gpus_are_all_used(nodes, local, more, gpus):
    step = {
        "SLURM_STEP_NUM_TASKS": "4",
        "SLURM_STEP_NUM_NODES": str(nodes),
        "SLURM_LOCALID": str(local),
    }
    assert hosts.find(NO_FLAGS, JOB | step | more)["local_device_ids"] == gpus


def test_flags_come_together():
    with pytest.raises(UserError, match="need all of"):
        hosts.find(argparse.Namespace(coordinator=None, num_processes=2, process_id=0), JOB)


@pytest.mark.parametrize(
    ("environment", "joins"),
    [
        ({"TPU_PROCESS_ADDRESSES": "local", "TPU_WORKER_HOSTNAMES": "localhost"}, False),  # Kaggle.
        ({"TPU_PROCESS_ADDRESSES": "localhost:8476", "TPU_WORKER_HOSTNAMES": "a,b"}, False),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"TPU_SKIP_MDS_QUERY": "1"}, False),
        ({"TPU_PROCESS_BOUNDS": "1,1,1"}, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, True),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True),
        ({}, True),
    ],
)
def test_one_tpu_host_joins_no_cluster(monkeypatch, environment, joins):
    monkeypatch.setattr(hosts, "_has_tpu", lambda environment: True)
    assert hosts.find(NO_FLAGS, environment) == ({} if joins else None)


@pytest.mark.parametrize(("is_chosen", "count"), [(False, 2), (True, 2), (False, 1)])
def test_several_hosts_keep_compiled_programs_only_where_the_user_says(is_chosen, count):
    fake = mock.Mock(process_count=lambda: count, process_index=lambda: 0)
    folder = "/shared/compiled" if is_chosen else str(compiled_programs())
    fake.config.jax_compilation_cache_dir = folder
    with mock.patch.dict(sys.modules, jax=fake), mock.patch.object(hosts, "find", return_value={}):
        hosts.join(NO_FLAGS)
    is_off = mock.call("jax_enable_compilation_cache", False) in fake.config.update.call_args_list
    assert is_off == (count > 1 and not is_chosen)
