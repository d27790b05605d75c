"""Settings of the whole process. A command may choose these; importing a library must not."""

import ctypes
import io
import logging
import os
import platform
import resource
import signal
import sys
import warnings
from types import FrameType

from clvit.errors import Stopped

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_OPEN_FILES = 4096


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), file=sys.stderr)


def _stop(number: int, frame: FrameType | None) -> None:
    raise Stopped(number)


def _report_unraisable(failure: "sys.UnraisableHookArgs") -> None:
    # Orbax closes its event loop at a damaged checkpoint's first bad array. Each read that is
    # still under way would then print a traceback, and bury our message.
    if str(failure.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(failure)


def configure() -> None:
    """Sets up signals, logging, the compilation cache and limits. Call it before importing JAX."""
    from clvit import files

    signal.signal(signal.SIGTERM, _stop)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name goes out as the bytes that it is.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    warnings.filterwarnings("ignore", module="PIL")  # We name the images that cannot be used.
    log = logging.getLogger("clvit")
    log.handlers, log.propagate = [_AboveTheBar()], False
    log.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax and tfds narrate at WARNING.
    sys.unraisablehook = _report_unraisable

    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(files.cache_dir() / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")

    # ArrayRecord keeps every shard open, and ImageNet has as many as the usual limit on files.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES and not 0 <= hard < _OPEN_FILES:  # A negative limit is no limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, hard))

    if platform.libc_ver()[0] == "glibc":
        # Each step on a CPU allocates its scratch memory anew. glibc would hand that back to the
        # kernel in between, and the next step would fault every page in again.
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1), (_M_ARENA_MAX, 1)):
            mallopt(option, value)
