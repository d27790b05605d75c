"""Writes a run's scalars for TensorBoard.

tensorboardX's `SummaryWriter` writes in a thread. On a full disk that thread dies, and the run then
waits for it for ever. Its `EventsWriter` raises in the caller instead.
"""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from clvit.errors import UserError
from clvit.storage import files

LogScalar = Callable[[str, float, int], None]  # A name, a value and a step.

_FLUSH_SECONDS = 30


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
