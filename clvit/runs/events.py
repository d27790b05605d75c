"""Writes a run's scalars for TensorBoard, and passes them to the config's logger.

tensorboardX's `SummaryWriter` writes in a thread. On a full disk that thread dies, and the run then
waits for it for ever. Its `EventsWriter` raises in the caller instead.
"""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from clvit.errors import UserError
from clvit.storage import files

LogScalar = Callable[[str, float, int], None]  # A name, a value and a step.

_FLUSH_SECONDS = 30


@dataclasses.dataclass
class Metrics:
    """Sends a run's metrics to TensorBoard's file and to a callback. By default both do nothing."""

    log_scalar: LogScalar = lambda name, value, step: None
    callback: Callable[[dict[str, float]], object] = lambda metrics: None

    def of_steps(self, metrics: Mapping[str, float], step: int) -> None:
        """Logs a phase's terms at the run's `step`."""
        self._log(metrics, "step", step)

    def of_task(self, metrics: Mapping[str, float], tasks_done: int) -> None:
        """Logs the scores after a task."""
        self._log(metrics, "task", tasks_done)

    def _log(self, metrics: Mapping[str, float], axis: str, place: int) -> None:
        for name, value in metrics.items():
            self.log_scalar(name, value, place)
        self.callback({**metrics, axis: place})


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[LogScalar]:
    """Yields a function that adds to a new events file in `folder`."""
    with contextlib.ExitStack() as held:
        with files.writing_to(folder):
            # A bucket's files cannot grow, so each flush uploads a local one again.
            is_remote = files.is_remote(folder)
            local = Path(held.enter_context(tempfile.TemporaryDirectory())) if is_remote else folder
            writer = EventsWriter(str(local.absolute() / "events"))
        next_flush = 0.0

        def flush() -> None:
            with files.writing_to(folder):
                writer.flush()
                for path in local.iterdir() if is_remote else ():
                    files.write_bytes(folder / path.name, path.read_bytes())

        def log_scalar(name: str, value: float, step: int) -> None:
            nonlocal next_flush
            event = Event(wall_time=time.time(), step=step, summary=summary.scalar(name, value))
            with files.writing_to(folder):
                writer.write_event(event)
            if time.monotonic() >= next_flush:
                next_flush = time.monotonic() + _FLUSH_SECONDS
                flush()

        try:
            yield log_scalar
        finally:  # A failure here must not hide why the run ended, nor cost it its results.
            with contextlib.suppress(UserError, OSError):
                flush()
                writer.close()
