"""Finds the images under a folder, among all else that folders collect."""

import contextlib
import logging
import mimetypes
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from clvit import files
from clvit.data import images
from clvit.data.examples import digest
from clvit.errors import UserError

log = logging.getLogger(__name__)

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")


def children(folder: Path) -> list[Path]:
    """Returns what `folder` holds, by name, but for hidden files and systems' clutter."""
    try:
        paths = sorted(folder.iterdir(), key=lambda path: path.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror or error}.") from error
    return [path for path in paths if path.name[0] != "." and path.name.lower() not in _CLUTTER]


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields the files at any depth. It follows links, but not back into a folder that it is in."""
    if (real := folder.resolve()) in above:
        return
    for path in children(folder):
        if path.is_dir():
            yield from walk(path, (*above, real))
        elif (
            files.is_remote(path) or path.is_file() or not path.exists()
        ):  # Not a pipe or a device.
            yield path


def is_named_as_image(path: Path) -> bool:
    """Whether a file that does not decode is a broken image, and not a note."""
    kind, _ = mimetypes.guess_type(f"file{path.suffix.lower()}", strict=False)
    return (kind or "").startswith("image/")


def scan(folder: Path) -> tuple[dict[Path, bytes], int]:
    """Returns the digest of each image that decodes, and how many others were named and skipped.

    The cache remembers the good files, so one that has not changed is not read again.
    """
    paths = list(walk(folder))
    memo = files.cache_dir() / "scans" / f"{digest(os.fsencode(folder.resolve())).hex()}.json"
    known: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError):
        known = files.read_json(memo)

    def inspect(path: Path) -> tuple[str, str] | images.Unreadable:
        if (stamp := _stamp(path)) in known:
            return stamp, known[stamp]
        try:
            images.decode(path, images.Decoding(short_side=8), str(path))
        except images.Unreadable as error:
            return error
        return stamp, digest(path.read_bytes()).hex()

    found, good, skipped = {}, {}, 0
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as threads:
        for path, outcome in zip(paths, threads.map(inspect, paths), strict=True):
            if isinstance(outcome, tuple):
                good[outcome[0]], found[path] = outcome[1], bytes.fromhex(outcome[1])
            elif is_named_as_image(path):
                log.warning("Skipped %s: %s.", path, outcome.problem)
                skipped += 1
    if good != known:
        with contextlib.suppress(OSError), files.locked(memo):  # It only saves time.
            files.write_json(memo, good, indent=None)
    return found, skipped


def _stamp(path: Path) -> str:
    """Names a file and its version. Unlike the other times, a copy cannot preserve `st_ctime`."""
    try:
        status = path.stat()
    except OSError:
        return ""
    version = (
        status if files.is_remote(path) else (status.st_size, status.st_ctime_ns, status.st_ino)
    )
    return f"{path.name} {version}"
