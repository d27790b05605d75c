"""The cache folder, and writes that others see whole or not at all."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from clvit.errors import UserError


def cache_dir() -> Path:
    """Returns the folder for downloads, prepared data and compiled programs."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "clvit"
    return Path(os.environ.get("CLVIT_CACHE") or default).expanduser().absolute()


def locked(path: Path) -> filelock.BaseFileLock:
    """Returns a lock between processes on `path`. It ends with the process that holds it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(path.with_name(f"{path.name}.lock"))


def build_once(path: Path, build: Callable[[Path], object]) -> Path:
    """Makes the cached file or folder `path` unless it exists, and returns it.

    `build` writes to the path that it is given, which becomes `path` only on success. Of several
    processes that ask at once, one builds and the others wait.
    """
    if path.exists():
        return path
    scratch = path.with_name(f"{path.name}.partial")
    try:
        with locked(path):
            if not path.exists():
                shutil.rmtree(scratch, ignore_errors=True)  # A killed process may have left it.
                scratch.mkdir()
                try:
                    build(scratch / path.name)
                    (scratch / path.name).rename(path)
                finally:
                    shutil.rmtree(scratch)
    except OSError as error:
        raise UserError(
            f"Could not build {path}: {error}.\n"
            "If the cache's folder is full or read-only, set CLVIT_CACHE to another."
        ) from error
    return path


def write_json(path: Path, value: Any) -> None:
    """Replaces `path` in one step, so that a kill leaves the old content or the new."""
    scratch = path.with_name(f"{path.name}.partial")
    with scratch.open("w", encoding="utf-8") as file:
        json.dump(value, file, indent=1)
        file.write("\n")
        file.flush()
        os.fsync(file.fileno())
    scratch.replace(path)


def read_json(path: Path) -> Any:
    """Reads what `write_json` wrote."""
    return json.loads(path.read_bytes())
