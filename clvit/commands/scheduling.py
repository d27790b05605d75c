"""Runs a sweep's jobs, each in a process of its own, and shares the devices among them.

A run can then crash or exhaust the memory, and the sweep goes on.
"""

import io
import logging
import math
import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple, TextIO, TypeVar

from clvit.errors import UserError
from clvit.runs.sweeps.jobs import Job

log = logging.getLogger(__name__)

_Main = Callable[[Sequence[str]], int]
_Item = TypeVar("_Item")
_SPAWN = multiprocessing.get_context("spawn")
_MEMORY_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX takes 0.75 of a GPU unless this is set.


class Slot(NamedTuple):
    """What one of the simultaneous runs may use. Empty fields leave it the whole machine."""

    environment: Mapping[str, str] = {}
    cores: Sequence[int] = ()


def run_all(main: _Main, planned: Sequence[Job], at_once: int) -> list[Job]:
    """Runs the unfinished jobs in order, `at_once` at a time, and returns those that failed."""
    from clvit.storage import workdir

    at_once = min(at_once, sum(not workdir.is_finished(job.workdir) for job in planned))
    free = slots(at_once, *_visible_devices(), os.environ) if at_once > 1 else [Slot()]
    running: dict[BaseProcess, tuple[Job, Slot]] = {}
    failed = []

    def wait_for_one() -> None:
        ended = connection.wait([child.sentinel for child in running])
        for child in [child for child in running if child.sentinel in ended]:
            child.join()
            job, slot = running.pop(child)
            free.append(slot)
            if child.exitcode:
                log.warning("%s failed with status %d.", job.workdir, child.exitcode)
                failed.append(job)

    try:
        for number, job in enumerate(planned, start=1):
            if not free:
                wait_for_one()
            is_finished = workdir.is_finished(job.workdir)
            state = " is finished" if is_finished else ""
            log.info("Run %d/%d: %s%s.", number, len(planned), job.workdir, state)
            if not is_finished:
                slot, prefix = free.pop(0), f"[{number}] " if at_once > 1 else ""
                child = _SPAWN.Process(target=_run, args=(main, job.arguments(), slot, prefix))
                child.start()
                running[child] = job, slot
        while running:
            wait_for_one()
    finally:  # If the sweep is stopped, so are its runs, which then save.
        for left in running:
            left.terminate()
        for left in running:
            left.join()
    return [job for job in planned if job in failed]


def slots(count: int, platform: str, devices: int, environment: Mapping[str, str]) -> list[Slot]:
    """Shares out the machine's `devices` among `count` runs. On a CPU it shares out the cores."""
    if platform == "cpu":
        if not hasattr(os, "sched_getaffinity"):  # macOS cannot pin a process.
            return [Slot()] * count
        return [Slot(cores=own) for own in _shares(sorted(os.sched_getaffinity(0)), count)]
    if platform != "gpu":
        raise UserError(
            f"--jobs shares out GPUs or CPU cores, but a {platform.upper()} host serves one "
            "process. Leave it out, or give each host some of the commands from --print."
        )
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",")[:devices] if listed else [*map(str, range(devices))]
    memory = {}
    if (runs_on_each := math.ceil(count / devices)) > 1:
        fraction = float(environment.get(_MEMORY_FRACTION, 0.75)) / runs_on_each
        memory = {_MEMORY_FRACTION: f"{fraction:.4g}"}
    return [Slot({"CUDA_VISIBLE_DEVICES": ",".join(own)} | memory) for own in _shares(names, count)]


def _shares(items: Sequence[_Item], count: int) -> list[Sequence[_Item]]:
    """Returns `count` equal shares. If the items are too few, shares take one each in turn."""
    size = max(1, len(items) // count)
    return [items[index * size % len(items) :][:size] for index in range(count)]


def _visible_devices() -> tuple[str, int]:
    """Asks JAX in another process, since the process that asks keeps hold of the devices."""
    with ProcessPoolExecutor(1, _SPAWN) as pool:
        return pool.submit(_ask_jax).result()


def _ask_jax() -> tuple[str, int]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    return jax.default_backend(), jax.local_device_count()


def _run(main: _Main, argv: Sequence[str], slot: Slot, prefix: str) -> None:
    os.environ.update(slot.environment)
    if slot.cores:
        os.sched_setaffinity(0, slot.cores)
    if prefix:
        sys.stdout = sys.stderr = _Prefixed(sys.stderr, prefix)
    raise SystemExit(main(argv))


class _Prefixed(io.TextIOBase):
    """Writes whole lines after a prefix, so that the output of several runs can be told apart."""

    def __init__(self, stream: TextIO, prefix: str):
        self._stream, self._prefix, self._unfinished = stream, prefix, ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        self._stream.write("".join(f"{self._prefix}{line}\n" for line in lines))
        self._stream.flush()
        return len(text)

    def fileno(self) -> int:
        return self._stream.fileno()
