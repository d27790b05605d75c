"""Runs each side of a comparison in its own process, with its own memory and threads."""

import ctypes
import importlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from clvit.commands import process

_LEAST_SECONDS = 0.5  # Of one turn.
_side: Any = None


class Worker:
    """Builds `benchmarks.<name>(*arguments)` in a new process, and calls its methods there."""

    def __init__(self, name: str, *arguments: Any):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._built = self._pool.submit(_build, name, *arguments)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def wait(self) -> None:
        """Returns once the side is built."""
        self._built.result()

    def call(self, method: str) -> Any:
        """Returns what the side's method does."""
        return self.start(method).result()

    def start(self, method: str) -> Future[Any]:
        """Starts the side's method, without waiting for it."""
        self.wait()
        return self._pool.submit(_call, method)

    def rate(self) -> float:
        """Takes a turn, and returns the work done in a second."""
        self.wait()
        return self._pool.submit(_rate).result()

    def reset_peak(self) -> None:
        """Forgets the host memory that building and checking took."""
        self._pool.submit(_reset_peak).result()

    def peak_bytes(self) -> int:
        """Returns the accelerator's peak, or else the whole process's."""
        return self.call("device_peak_bytes") or self._pool.submit(_peak).result()


def median_rates(workers: Mapping[str, Worker], rounds: int) -> dict[str, float]:
    """Lets the workers take turns, so that a slow spell of the machine falls on all alike."""
    turns = [{name: one.rate() for name, one in workers.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in workers}


def _build(name: str, *arguments: Any) -> None:
    global _side
    process.configure()  # The baselines gain from its setting of the allocator too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Our step would spread over all GPUs, and the baselines use one.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    module, _, kind = name.rpartition(".")
    _side = getattr(importlib.import_module(f"benchmarks.{module}"), kind)(*arguments)


def _call(method: str) -> Any:
    return getattr(_side, method)()


def _rate() -> float:
    time.sleep(0.05)  # The last side's threads spin for a moment after their work.
    start, work = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < _LEAST_SECONDS:
        work += _side.run()
    return work / seconds


def _reset_peak() -> None:
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def _peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
