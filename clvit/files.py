"""Paths on a disk or in a bucket, the cache, and writes that others see whole or not at all."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import filelock
from etils import epath

from clvit.errors import UserError


def as_path(text: str | os.PathLike[str]) -> Path:
    """Reads a local path, or a URL such as gs://bucket/name, which `etils.epath` then serves."""
    text = os.fspath(text)
    return cast(Path, epath.Path(text)) if "://" in text else Path(text).expanduser()


def is_remote(path: Path) -> bool:
    """Whether `path` is in a bucket."""
    return "://" in os.fspath(path)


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


def write_bytes(path: Path, content: bytes) -> None:
    """Replaces `path` in one step, so that a kill leaves the old content or the new."""
    if is_remote(path):  # A bucket shows an object only once it is whole.
        path.write_bytes(content)
        return
    scratch = path.with_name(f"{path.name}.partial")
    with scratch.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    scratch.replace(path)


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    """Replaces `path` in one step."""
    write_bytes(path, f"{json.dumps(value, indent=indent)}\n".encode())


def read_json(path: Path) -> Any:
    """Reads what `write_json` wrote."""
    return json.loads(path.read_bytes())


def remove_tree(path: Path) -> None:
    """Deletes a folder and all in it, if it exists."""
    epath.Path(path).rmtree(missing_ok=True)


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Creates `folder`, and turns a failure to write there into a message."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write to {folder}: {error.strerror or error}. "
            "Make room, or choose another folder."
        ) from error
