"""A run's or a model's folder: who may write to it, and what it says about how it was made."""

import contextlib
import logging
import mimetypes
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from clvit.errors import UserError
from clvit.storage import files, store

log = logging.getLogger(__name__)

MARK = "clvit.txt"
_MARK_TEXT = b"This folder is a clvit workdir or model.\n"
_LOCK = ".lock"
# What a run overwrites, each with a file and some bytes in it that show that a run wrote it.
_RUN_FILES = {
    "attention.npz": ("results.json", b'"params_sha256"'),
    "config.json": ("config.json", b'"checkpoint_seconds"'),
    "environment.json": ("environment.json", b'"clvit"'),
    "parameters.txt": ("parameters.txt", b"| Name"),
    "report.html": ("report.html", b"<title>clvit report"),
    "results.json": ("results.json", b'"params_sha256"'),
}
_OURS = (*_RUN_FILES, "checkpoints", "learning", store.PREVIOUS, store.RECORD)


def has_save(folder: Path) -> bool:
    """Whether a run or a model has been saved in `folder`."""
    records = (folder / name for name in (store.RECORD, store.PREVIOUS))
    with files.reading(folder):
        files.refresh(folder)
        return (folder / MARK).exists() and any(record.exists() for record in records)


def is_finished(workdir: Path) -> bool:
    """Whether the run in `workdir` has gone through all its tasks."""
    return has_save(workdir) and (workdir / "results.json").exists()


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Creates `folder` if need be, and keeps other writers out of it meanwhile.

    If the work inside fails before it has written anything, the folder is left as it was found.
    """
    with files.reading(folder):
        if not has_save(folder):
            _refuse_others_files(folder)
        added = [path for path in (folder / MARK, folder / _LOCK, folder) if not path.exists()]
    with contextlib.ExitStack() as stack:
        with files.writing_to(folder):
            _lock(folder, stack)
        try:
            if not (folder / MARK).exists():
                with files.writing_to(folder):
                    files.write_bytes(folder / MARK, _MARK_TEXT)
            yield
        except BaseException:
            with contextlib.suppress(UserError), files.reading(folder):
                _undo_claim(folder, added)
            raise


def _lock(folder: Path, stack: contextlib.ExitStack) -> None:
    try:
        has_locks = stack.enter_context(files.lock(folder / _LOCK, wait=False))
    except BlockingIOError as error:
        raise UserError(
            f"Another process is using {folder}. Wait, or choose a new folder."
        ) from error
    if not has_locks:  # A marker file in its place would outlive a kill, and block the restart.
        log.warning(
            "%s is on storage without file locks, so nothing keeps a second process out of it. "
            "Start only one there at a time.",
            folder,
        )


def _undo_claim(folder: Path, added: list[Path]) -> None:
    if not any((folder / name).exists() for name in _OURS):
        for path in added:
            if path == folder:
                files.remove_if_empty(folder)
            else:
                path.unlink(missing_ok=True)


def _refuse_others_files(folder: Path) -> None:
    """Raises if a first save in `folder` would overwrite, or stand among, the user's files."""
    theirs = [name for name in _OURS if (folder / name).exists()]
    if is_marked := (folder / MARK).exists():
        # It was stopped before its first save, and anything may have been put there since.
        theirs = [
            name
            for name in theirs
            if name in _RUN_FILES and not _was_written_by_a_run(folder, name)
        ]
    if theirs:
        raise UserError(f"{folder} holds another program's {theirs[0]}. Choose a new folder.")
    if not is_marked:
        _refuse_images(folder)


def _was_written_by_a_run(folder: Path, name: str) -> bool:
    witness, sign = _RUN_FILES[name]
    return sign in (files.read_if_there(folder / witness) or b"")


def _refuse_images(folder: Path) -> None:
    """Our subfolders would be read as classes there. A forgotten MODEL_DIR argument leads here."""
    if image := next((path for path in _images_under(folder) if path.parent != folder), None):
        raise UserError(
            f"{folder} holds images, such as {image}. Give the model or the run a new folder."
        )


def _images_under(folder: Path, depth: int = 8) -> Iterator[Path]:
    for path in files.listing(folder):
        if not path.name.startswith("."):
            if (mimetypes.guess_type(path.name, strict=False)[0] or "").startswith("image/"):
                yield path
            elif depth:
                yield from _images_under(path, depth - 1)


def describe_run(workdir: Path, config: Mapping[str, Any], devices: str, precision: str) -> None:
    """Writes the resolved config, and the versions and hardware that run it."""
    from clvit.storage import provenance

    environment = {"versions": provenance.versions(), "devices": devices, "precision": precision}
    with files.writing_to(workdir):
        files.write_json(workdir / "config.json", config)
        files.write_json(workdir / "environment.json", environment)
