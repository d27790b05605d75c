"""Settings of the whole process. A command may choose these; importing a library must not."""

import ctypes
import io
import logging
import os
import platform
import re
import resource
import signal
import sys
import warnings
from pathlib import Path
from types import FrameType
from typing import Any

from clvit.commands import accelerators
from clvit.errors import Stopped

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_OPEN_FILES = 4096
_UNREADABLE_PROGRAM = r"Error reading persistent compilation cache entry for '([\w.-]+)'"


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), file=sys.stderr)


def _stop(number: int, frame: FrameType | None) -> None:
    raise Stopped(number)


def compiled_programs() -> Path:
    """Returns the folder of JAX's compilation cache, unless the user has chosen another."""
    from clvit.storage import files

    return files.cache_dir() / "compiled"


def _replace_unreadable_programs() -> None:
    """JAX warns of an entry that a kill has cut short, and compiles it, but never overwrites it."""
    show = warnings.showwarning

    def remove_or_show(message: Warning | str, *details: Any, **more: Any) -> None:
        found, entries = re.match(_UNREADABLE_PROGRAM, str(message)), []
        if found and os.environ.get("JAX_COMPILATION_CACHE_DIR") == str(compiled_programs()):
            # The warning names only the function, so all its entries go.
            entries = [*compiled_programs().glob(f"{found[1]}-*-cache")]
        if not entries or not os.access(compiled_programs(), os.W_OK):
            show(message, *details, **more)
            return
        for entry in entries:
            entry.unlink(missing_ok=True)

    warnings.showwarning = remove_or_show
    warnings.filterwarnings("always", _UNREADABLE_PROGRAM)


def configure(trains: bool = True) -> None:
    """Sets up signals, logging, the compilation cache and limits. Call it before importing JAX."""
    signal.signal(signal.SIGTERM, _stop)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name goes out as the bytes that it is.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    warnings.filterwarnings("ignore", module="PIL")  # We name the images that cannot be used.
    log = logging.getLogger("clvit")
    log.handlers, log.propagate = [_AboveTheBar()], False
    log.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax and tfds narrate at WARNING.

    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(compiled_programs()))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
    _replace_unreadable_programs()
    if not trains:  # JAX would take 75% of a GPU's memory at once, which a run may already hold.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        # A TPU serves one process. JAX insists on it unless this is empty, and then takes the CPU.
        os.environ.setdefault("JAX_PLATFORMS", "")

    # ArrayRecord keeps every shard open, and ImageNet has as many as the usual limit on files.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES and not 0 <= hard < _OPEN_FILES:  # A negative limit is no limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, hard))

    if platform.libc_ver()[0] == "glibc" and not accelerators.may_be_used():
        # Each step on a CPU allocates its scratch memory anew. glibc would hand that back to the
        # kernel in between, and the next step would fault every page in again. Beside an
        # accelerator, a single arena would only make the decoding threads wait for each other.
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1), (_M_ARENA_MAX, 1)):
            mallopt(option, value)
