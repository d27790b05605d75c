"""The saves of a `learn` that has not finished: a marked folder for each attempt, in a scratch one.

The user may keep files of their own in the scratch folder. Those are never touched.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from clvit.errors import UserError
from clvit.storage import files, migrations, store, workdir

FOLDER = "learning"  # The scratch folder, within a model's.

_MARK = b"This folder holds the saves of a `clvit learn` that has not finished.\n"


def begin(scratch: Path, identity: str) -> Path:
    """Returns the folder of the attempt with this digest, and discards every other attempt."""
    folder = scratch / identity
    with files.writing_to(folder):
        for other in _attempts(scratch):
            if other != folder:
                _discard(other)
        files.write_bytes(folder / workdir.MARK, _MARK)
    return folder


@contextlib.contextmanager
def tidying(scratch: Path) -> Iterator[None]:
    """Discards the attempts once the work inside is done. If it fails, those with a save stay."""
    is_done = False
    try:
        yield
        is_done = True
    finally:
        # What is left only takes room, and the next `learn` tries again.
        with contextlib.suppress(UserError), files.reading(scratch):
            for folder in _attempts(scratch):
                if is_done or not workdir.has_save(folder):
                    _discard(folder)
            files.remove_if_empty(scratch)


def exist(scratch: Path) -> bool:
    """Whether any attempt has left its folder."""
    with files.reading(scratch):
        return bool(_attempts(scratch))


def discard_all(scratch: Path) -> None:
    """Discards the attempts, or raises with the place that cannot be deleted."""
    with files.deleting(scratch):
        for folder in _attempts(scratch):
            _discard(folder)
        files.remove_if_empty(scratch)


def _attempts(scratch: Path) -> list[Path]:
    named = (path for path in files.listing(scratch) if re.fullmatch("[0-9a-f]{16}", path.name))
    return [folder for folder in named if files.is_real_folder(folder) and _is_ours(folder)]


def _is_ours(folder: Path) -> bool:
    if (mark := files.read_if_there(folder / workdir.MARK)) is not None:
        return mark == _MARK
    with contextlib.suppress(UserError):
        return migrations.is_unmarked_attempt(store.Store(folder).record() or {})
    return False


def _discard(folder: Path) -> None:
    store.Store(folder).erase()
    (folder / workdir.MARK).unlink(missing_ok=True)
    files.remove_if_empty(folder)
