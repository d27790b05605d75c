"""Runs a command of clvit's with no compiled program at hand, and says where its time went.

python -m benchmarks.whole_run --config=hc2d_cifar:cpu --workdir=runs/timed
"""

import os
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from clvit import commands
from clvit.commands import process


def main() -> int:
    """Counts tracing and lowering as compiling, and any wait of the host's for a batch as lost."""
    start, waits = time.perf_counter(), []
    process.configure()
    from clvit.data import streams
    from clvit.runs.check.timing import Clock

    def timed(*arguments: Any, prefetched: Any = streams.prefetched) -> Iterator[streams.Batch]:
        asked = time.perf_counter()
        for batch in prefetched(*arguments):
            waits.append(time.perf_counter() - asked)
            yield batch
            asked = time.perf_counter()

    with Clock() as clock, mock.patch.object(streams, "prefetched", timed):
        status = commands.main()
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"{seconds:.0f} seconds: {clock.compiling() / seconds:.1%} compiling and "
        f"{sum(waits) / seconds:.1%} waiting for data. Peak memory: {peak * 1024 / 1e9:.2f} GB."
    )
    return status


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = empty
        sys.exit(main())
