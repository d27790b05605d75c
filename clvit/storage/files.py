"""Paths on a disk or in a bucket, the cache, and writes that others see whole or not at all."""

import contextlib
import errno
import fcntl
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

from clvit.errors import UserError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PARTIAL = ".clvit-partial"
_SCRATCH = "clvit-scratch-"


def as_path(text: str | os.PathLike[str]) -> Path:
    """Reads a local path, or a URL such as gs://bucket/name, which `etils.epath` then serves."""
    if "://" not in (text := os.fspath(text)):
        return Path(text).expanduser()
    from etils import epath

    try:
        return cast(Path, epath.Path(text))
    except KeyError:
        raise UserError(
            f"{text} is a URL that clvit cannot open. Give a path, or gs://BUCKET/NAME."
        ) from None


def is_remote(path: Path) -> bool:
    """Whether `path` is in a bucket."""
    return "://" in os.fspath(path)


def resolved(path: Path) -> Path:
    """Returns the absolute path. Use it for `resolve`, which turns gs://a into $PWD/gs:/a."""
    return path if is_remote(path) else path.resolve()


def refresh(path: Path) -> None:
    """Forgets a bucket's cached listings, which miss what other processes have written since."""
    if is_remote(path):
        # etils has no public way to its fsspec client. Orbax reaches it in this way too.
        backend = getattr(path, "_backend", None)
        if backend and hasattr(backend, "fs"):
            backend.fs(path).invalidate_cache()


def cache_dir() -> Path:
    """Returns the folder for downloads, prepared data and compiled programs."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "clvit"
    return Path(os.environ.get("CLVIT_CACHE") or default).expanduser().absolute()


@contextlib.contextmanager
def lock(path: Path, wait: bool) -> Iterator[bool]:
    """Locks a folder, or a file that it creates, and yields whether the file system has locks.

    The kernel frees the lock when its process dies. Unless it may `wait`, it raises
    `BlockingIOError` if another process has the lock.
    """
    if is_remote(path):
        yield False
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        has_locks = True
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except (BlockingIOError, PermissionError) as error:
            raise BlockingIOError(errno.EAGAIN, "It is locked") from error
        except OSError:  # Such as Lustre mounted without `flock`, or NFS without its lock daemon.
            has_locks = False
        if has_locks and not path.exists():  # Its last holder deleted it, so it keeps nobody out.
            raise BlockingIOError(errno.EAGAIN, "It is locked")
        yield has_locks
    finally:
        os.close(descriptor)


def cache_lock(path: Path) -> contextlib.AbstractContextManager[bool]:
    """Waits for the lock that guards `path`, in the cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return lock(path.with_name(f"{path.name}.lock"), wait=True)


def build_once(path: Path, build: Callable[[Path], object]) -> Path:
    """Makes the cached file or folder `path` unless it exists, and returns it.

    `build` writes to the path that it is given, which becomes `path` only on success. Of several
    processes that ask at once, one builds and the others wait. Without locks, each builds its own.
    """
    if path.exists():
        return path
    prefix = f"{partial(path).name}-"
    try:
        with cache_lock(path) as is_alone:
            for other in path.parent.iterdir():
                if is_alone and other.name.startswith(prefix):  # A killed process left it.
                    shutil.rmtree(other, ignore_errors=True)
            if not path.exists():
                with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as scratch:
                    build(built := Path(scratch, path.name))
                    if not path.exists():
                        built.rename(path)
    except OSError as error:
        raise UserError(
            f"Could not build {path}: {error}.\n"
            "If the cache's folder is full or read-only, set CLVIT_CACHE to another."
        ) from error
    return path


def partial(path: Path) -> Path:
    """Returns the hidden name under which `path` is written until it is whole."""
    return path.with_name(f".{path.name}{_PARTIAL}")


@contextlib.contextmanager
def staged(path: Path, content: bytes) -> Iterator[None]:
    """Writes `content` to a hidden file, which replaces `path` if the work inside succeeds."""
    # A bucket shows an object only once it is whole, and a device must not be replaced.
    if is_remote(path) or path.is_char_device() or path.is_fifo():
        yield
        path.write_bytes(content)
        return
    scratch = partial(path)
    try:
        with scratch.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield
        scratch.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            scratch.unlink()
        raise


def write_bytes(path: Path, content: bytes) -> None:
    """Replaces `path` in one step, so that a kill leaves the old content or the new."""
    with staged(path, content):
        pass


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    """Replaces `path` in one step."""
    write_bytes(path, as_json_bytes(value, indent))


def as_json_bytes(value: Any, indent: int | None = 1) -> bytes:
    """Returns what `write_json` writes."""
    return f"{json.dumps(value, indent=indent)}\n".encode()


def read_json(path: Path) -> Any:
    """Reads what `write_json` wrote."""
    return json.loads(path.read_bytes())


def read_if_there(path: Path) -> bytes | None:
    """Returns a file's content, or None if there is no such file."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


@contextlib.contextmanager
def on_disk(path: Path) -> Iterator[Path]:
    """Yields the file itself, or a local copy of one in a bucket, for a library that needs that."""
    if not is_remote(path):
        yield path
        return
    with scratch_folder() as scratch:
        (copy := scratch / path.name).write_bytes(path.read_bytes())
        yield copy


@contextlib.contextmanager
def using_temporary_space() -> Iterator[None]:
    """Turns a lack of room into a message that names the temporary folder."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise UserError(
            f"The temporary folder {tempfile.gettempdir()} is full: {_cause(error)}. "
            "Make room there, or set TMPDIR to another folder."
        ) from error


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a temporary folder. It is locked, so that one left by a kill can be recognised."""
    with (
        using_temporary_space(),
        tempfile.TemporaryDirectory(prefix=_SCRATCH) as name,
        lock(Path(name), wait=True),
    ):
        yield Path(name)


def remove_abandoned_scratch() -> None:
    """Deletes this user's scratch folders whose process was killed."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH}*"):
        with deleting(folder), contextlib.suppress(BlockingIOError, FileNotFoundError):
            # An empty one holds nothing to erase, and its owner may be about to lock it.
            if folder.lstat().st_uid == os.getuid() and is_real_folder(folder) and listing(folder):
                with lock(folder, wait=False) as is_abandoned:
                    if is_abandoned:
                        shutil.rmtree(folder)


def is_real_folder(path: Path) -> bool:
    """Whether `path` is a folder, and not a link to one."""
    return path.is_dir() and (is_remote(path) or not path.is_symlink())


def listing(folder: Path) -> list[Path]:
    """Returns what `folder` holds, which is nothing if it is not a folder."""
    # A bucket may list a placeholder for the folder itself.
    return sorted(path for path in folder.iterdir() if path != folder) if folder.is_dir() else []


def remove_matching(folder: Path, ours: re.Pattern[str], _inside: str = "") -> None:
    """Deletes the files whose paths within `folder` match, and the folders that this empties.

    It follows no link. Whatever else has been put there stays.
    """
    if not is_real_folder(folder):
        return
    for path in listing(folder):
        if ours.fullmatch(name := _inside + path.name):
            if is_real_folder(path):
                remove_matching(path, ours, f"{name}/")
            else:
                path.unlink(missing_ok=True)
    remove_if_empty(folder)


def remove_if_empty(folder: Path) -> None:
    """Deletes a folder that holds nothing. In a bucket, a folder ends with its last file."""
    if not is_remote(folder):
        with contextlib.suppress(OSError):
            folder.rmdir()


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to reach `path` into a message."""
    try:
        yield
    except Exception as error:
        if not _is_failure(error, path):
            raise
        fix = "its name and your credentials" if is_remote(path) else "its permissions"
        raise UserError(f"Cannot read {path}: {_cause(error)}. Check {fix}.") from error


@contextlib.contextmanager
def deleting(place: Path) -> Iterator[None]:
    """Turns a failure to delete `place`, or anything in it, into a message."""
    try:
        yield
    except Exception as error:
        if not _is_failure(error, place):
            raise
        raise UserError(
            f"Cannot delete {getattr(error, 'filename', None) or place}: {_cause(error)}. It may "
            "hold data of the images, so make it writable and repeat the command."
        ) from error


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Creates `folder`, and turns a failure to write there into a message."""
    if is_remote(folder) and re.search(r"[*?\[#]", os.fspath(folder)):
        # Its client would take the name for a pattern, and delete whatever matches.
        raise UserError(f"{folder} has one of * ? [ # in its name. Choose another folder.")
    try:
        if not is_remote(folder):  # A bucket has no folders but the names of its files.
            folder.mkdir(parents=True, exist_ok=True)
        yield
    except Exception as error:
        if not _is_failure(error, folder):
            raise
        fix = "Make room, or choose" if getattr(error, "errno", 0) in NO_ROOM else "Choose"
        raise UserError(
            f"Cannot write to {folder}: {_cause(error)}. {fix} another folder."
        ) from error


def _is_failure(error: Exception, path: Path) -> bool:
    # The errors of a bucket's client, its HTTP library and its credentials share no narrower base.
    return isinstance(error, OSError) or (is_remote(path) and not isinstance(error, UserError))


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or " ".join(str(error).split()).rstrip(".")
