"""Loads a phase's batches in threads or in worker processes, and chooses how many.

Processes pass their batches through /dev/shm. Where that is too small, as under Docker's default of
64 MB, they use pipes, and a warning gives the size to ask for.
"""

import functools
import itertools
import logging
import math
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from clvit.data import streams
from clvit.data.streams import Batch
from clvit.storage import trees

log = logging.getLogger(__name__)

AUTO = -1  # The value of `data.workers` that leaves their number to `choose`.
TRIAL_STEPS = 6
_START_SECONDS = 10  # Each worker imports the libraries anew.
_MOST_WORKERS = 32
_SHARED_MEMORY = Path("/dev/shm")


def batches(load: Callable[[int], Batch], steps: range, workers: int) -> Iterator[Batch]:
    """Yields `load(step)` in order, made ahead by `workers` processes, or by threads if 0."""
    if not workers:
        yield from streams.prefetched(load, steps)
        return
    # Load the first batches before yielding any, so that loading and training are timed separately.
    start = time.perf_counter()
    first = [load(step) for step in steps[: TRIAL_STEPS if workers == AUTO else 1]]
    times, rest = [time.perf_counter()], steps[len(first) :]
    for batch in first:
        yield batch
        times.append(time.perf_counter())
    if not rest:
        return
    if workers == AUTO:
        # Skip two steps: the first compiles, and the host first waits during the second.
        step_seconds = statistics.median(b - a for a, b in itertools.pairwise(times[2:]))
        workers = choose((times[0] - start) / len(first), step_seconds, len(rest), streams.cores())
    batch_bytes = sum(leaf.nbytes for leaf in trees.flattened(first[0]).values())
    del first
    is_shared = not workers or _fits_shared_memory(batch_bytes, workers)
    yield from streams.prefetched(load, rest, workers, is_shared)


def choose(load_seconds: float, step_seconds: float, steps: int, cores: int) -> int:
    """Returns the number of workers needed, from the seconds to load and to train on a batch."""
    # Python runs one thread at a time, and the steps need part of that time too.
    if steps * (load_seconds - step_seconds / 2) < _START_SECONDS:
        return 0
    count = min(math.ceil(2 * load_seconds / step_seconds), cores - 1, _MOST_WORKERS)
    return count if count > 1 else 0  # One worker is no faster than a thread.


def _fits_shared_memory(batch_bytes: int, workers: int) -> bool:
    """A worker that overfills /dev/shm dies of a bus error, and Docker's default is only 64 MB."""
    if not _SHARED_MEMORY.exists():  # macOS does not limit shared memory.
        return True
    # grain's queues hold up to four batches for each worker, and the steps a few more.
    needed = batch_bytes * 4 * (workers + 1)
    if needed <= shutil.disk_usage(_SHARED_MEMORY).free:
        return True
    _warn_of_pipes(math.ceil(needed / 2**30))
    return False


@functools.cache  # Once a run, and not once a phase.
def _warn_of_pipes(gigabytes: int) -> None:
    log.warning(
        "%s is too small for the workers' batches, so they go through pipes, which is slower. "
        "Under Docker, add --shm-size=%dg.",
        _SHARED_MEMORY,
        gigabytes,
    )
