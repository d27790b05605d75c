"""Lets SIGTERM and Ctrl-C stop a run at a point where it can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

import numpy as np

from clvit.errors import Stopped
from clvit.training import devices

_STEPS_BETWEEN_POLLS = 10


class Signals:
    """Inside its `with` block, a signal is deferred until `received`. A second Ctrl-C stops now."""

    def __init__(self) -> None:
        self._number, self._waits = 0, True
        self._restore = contextlib.ExitStack()

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, self._handle)
                self._restore.callback(signal.signal, number, before or signal.SIG_DFL)
        return self

    def __exit__(self, *_: object) -> None:
        self._restore.close()

    def received(self, step: int = 0) -> int:
        """Returns the signal that any host received, or 0. Hosts check only every few steps."""
        if devices.has_other_hosts() and step % _STEPS_BETWEEN_POLLS:
            return 0
        return int(devices.from_all_hosts(np.array([self._number])).max())

    @contextlib.contextmanager
    def abandonable(self) -> Iterator[None]:
        """Marks work that can simply be done again, so a signal need not wait for its end."""
        # With several hosts it must wait, or the others would hang waiting for this host.
        self._waits = devices.has_other_hosts()
        try:
            if self._number and not self._waits:
                raise Stopped(self._number)
            yield
        finally:
            self._waits = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._waits or (self._number and number == signal.SIGINT):
            raise Stopped(number)
        self._number = number
