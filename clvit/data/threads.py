"""Applies a function to a stream in background threads, ahead of the consumer."""

import collections
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def cores() -> int:
    """Returns how many cores this process may use. Under Slurm, the node has more."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def ahead(
    work: Callable[[_Item], _Result | None], items: Iterable[_Item], count: int
) -> Iterator[tuple[_Item, _Result]]:
    """Yields (item, work(item)) in order, with `count` in flight. None results are skipped."""
    pending: collections.deque[tuple[_Item, Future[_Result | None]]] = collections.deque()

    def finished(left: int) -> Iterator[tuple[_Item, _Result]]:
        while len(pending) > left:
            item, future = pending.popleft()
            if (result := future.result()) is not None:
                yield item, result

    threads = ThreadPoolExecutor(min(count, cores()))
    try:
        for item in items:
            pending.append((item, threads.submit(work, item)))
            yield from finished(count - 1)
        yield from finished(0)
    finally:
        threads.shutdown(cancel_futures=True)
