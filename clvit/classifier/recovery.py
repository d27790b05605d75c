"""Says what to do about a damaged model. It first makes sure that the advice will work."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path

from clvit.errors import UserError
from clvit.storage import store


@contextlib.contextmanager
def advising(folder: Path) -> Iterator[None]:
    """Adds a way out to the message, if the newest version in `folder` proves to be damaged."""
    try:
        yield
    except store.Damaged as damage:
        raise UserError(f"{damage}\n{_advice(folder)}") from damage


def _advice(folder: Path) -> str:
    kept = store.Store(folder)
    with contextlib.suppress(store.Damaged):
        if previous := kept.record(store.PREVIOUS):
            kept.arrays(previous)
            if "model" not in previous:
                return (
                    "The save before is whole. Repeat its run's command, which goes on from there."
                )
            return (
                f"`clvit classes {shlex.quote(str(folder))} undo` goes back to the version after "
                f"{previous['model']['change']}, which is whole."
            )
    return "No earlier version is whole. Restore a backup, or make the model again in a new folder."
