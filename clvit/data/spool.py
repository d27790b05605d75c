"""A temporary file without a name, which vanishes even if the process is killed."""

import os
import tempfile
import threading
import weakref
from multiprocessing import reduction
from typing import Any

from clvit.storage import files


class Spool:
    """Holds byte strings for any thread to read back. Pickling shares it with a worker process."""

    def __init__(self, descriptor: int | None = None):
        if descriptor is None:
            with files.using_temporary_space(), tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        self._descriptor, self._lock, self.size = descriptor, threading.Lock(), 0
        weakref.finalize(self, os.close, descriptor)

    def write(self, content: bytes) -> int:
        """Appends `content`, and returns its offset."""
        with self._lock:
            offset, self.size = self.size, self.size + len(content)
        done = 0
        with files.using_temporary_space():
            while done < len(content):  # A write that fills the disk is cut short, and succeeds.
                done += os.pwrite(self._descriptor, memoryview(content)[done:], offset + done)
        return offset

    def read(self, offset: int, size: int) -> bytes:
        """Returns what was written at `offset`."""
        return os.pread(self._descriptor, size, offset)

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (reduction.DupFd(self._descriptor),)


def _received(handle: Any) -> Spool:
    return Spool(handle.detach())
