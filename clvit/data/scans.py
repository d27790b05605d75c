"""Finds the images under a folder, among all else that folders collect."""

import contextlib
import dataclasses
import functools
import logging
import mimetypes
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from clvit import files
from clvit.data import archives, images, names, ranges
from clvit.data.examples import digest
from clvit.data.labelled import ImageRef
from clvit.errors import UserError

log = logging.getLogger(__name__)

MAX_DEPTH = 100

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")


def children(folder: Path) -> list[Path]:
    """Returns what `folder` holds, by name, but for hidden files and systems' clutter."""
    with _listing(folder):
        return sorted(filter(_is_shown, folder.iterdir()), key=lambda path: path.name)


def subfolders(folder: Path) -> list[Path]:
    """Returns the `children` that are folders, but for links back to one that `folder` is in."""
    return [path for path in _folders_in(folder) if not _leads_back(path)]


def links_back(folder: Path) -> list[str]:
    """Returns a warning for each link that `subfolders` leaves out."""
    return [*map(_link_warning, filter(_leads_back, _folders_in(folder)))]


def unwrapped(folder: Path) -> Path:
    """Descends through folders that only wrap another, as in train/train/ and train/images/."""
    for _ in range(MAX_DEPTH):
        inner = subfolders(folder)
        is_wrapper = len(inner) == 1 and (
            names.is_generic(inner[0].name) or inner[0].name == folder.name
        )
        if not is_wrapper or any(map(is_named_as_image, children(folder))):
            break
        folder = inner[0]
    return folder


def branches(folder: Path) -> list[Path]:
    """Returns the subfolders that `folder` divides into, below any wrappers."""
    return subfolders(unwrapped(folder))


def walk(folder: Path, quietly: bool = False, depth: int = 0) -> Iterator[Path]:
    """Yields the files at any depth. It follows links, but names and leaves those that go back."""
    if depth > MAX_DEPTH:
        raise too_deep(folder)
    for path in children(folder):
        if not path.is_dir():
            if files.is_remote(path) or path.is_file() or not path.exists():  # Not a pipe.
                yield path
        elif not _leads_back(path):
            yield from walk(path, quietly, depth + 1)
        elif not quietly:
            log.warning("%s", _link_warning(path))


def walking_order(path: Path) -> list[str]:
    """Sorts paths as `walk` yields them, so that the order of a table's rows changes nothing."""
    return str(path).split("/")


def too_deep(folder: Path) -> UserError:
    """Returns the error for folders that are nested beyond the limit."""
    return UserError(
        f"Folders are nested more than {MAX_DEPTH} deep at {str(folder)[:200]}, which is the "
        "limit. Move the images up."
    )


def holds_images(folder: Path) -> bool:
    """Whether any file under `folder` is named as an image."""
    return any(map(is_named_as_image, walk(folder, quietly=True)))


def is_named_as_image(path: Path) -> bool:
    """Whether a file that does not decode is a broken image, and not a note."""
    return _is_image_suffix(path.suffix.lower())


def scan_folder(folder: Path) -> tuple[list[ImageRef], int]:
    """Scans all files under `folder`. Those that are no images are passed over."""
    paths = []
    for path in walk(folder):
        if archives.is_named_as_archive(path):
            log.warning("Passed over %s: an archive inside a folder is not opened.", path)
        else:
            paths.append(ImageRef(str(path), path))
    return scan(paths, os.fspath(folder.resolve()), may_be_notes=True)


def scan(
    candidates: Sequence[ImageRef], key: str, may_be_notes: bool = False
) -> tuple[list[ImageRef], int]:
    """Returns the images that decode, with their digests, and how many were named and skipped.

    The cache remembers the good files under `key`, so one that has not changed is not read again.
    """
    memo = files.cache_dir() / "scans" / f"{digest(os.fsencode(key)).hex()}.json"
    known: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError):
        known = files.read_json(memo)

    def inspect(image: ImageRef) -> tuple[str, str] | images.Unreadable:
        if (stamp := _stamp(image)) and stamp in known:
            return stamp, known[stamp]
        try:
            with contextlib.suppress(ranges.Unknown):  # Any range would give a picture.
                image.read(images.Decoding(8, ranges.MEASURE))
        except images.Unreadable as error:
            return error
        return stamp, image.identify().hex()

    good: dict[str, str] = {}
    found, skipped = [], 0
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as threads:
        for image, outcome in zip(candidates, threads.map(inspect, candidates), strict=True):
            if isinstance(outcome, tuple):
                found.append(dataclasses.replace(image, digest=bytes.fromhex(outcome[1])))
                good |= {outcome[0]: outcome[1]} if outcome[0] else {}
            elif not may_be_notes or is_named_as_image(Path(image.name)):
                log.warning("Skipped %s: %s.", image.name, outcome.problem)
                skipped += 1
    if good != known:
        with contextlib.suppress(OSError), files.locked(memo):  # It only saves time.
            files.write_json(memo, good, indent=None)
    return found, skipped


def _stamp(image: ImageRef) -> str:
    """Names a file and its version, or is empty for an image that has no file."""
    if not isinstance(path := image.origin, os.PathLike):
        return ""
    try:
        status = path.stat()
    except OSError:
        return ""
    if not isinstance(status, os.stat_result):  # A bucket's, or an archive's.
        return f"{path} {status}"
    # Unlike the other times, a copy cannot preserve `st_ctime`.
    return f"{path.name} {(status.st_size, status.st_ctime_ns, status.st_ino)}"


def _folders_in(folder: Path) -> list[Path]:
    if not isinstance(folder, Path):
        return [path for path in children(folder) if path.is_dir()]
    with _listing(folder), os.scandir(folder) as entries:  # It needs no call for each file.
        found = sorted(entry.name for entry in entries if _is_folder(entry))
    return [*filter(_is_shown, map(folder.joinpath, found))]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()


def _leads_back(folder: Path) -> bool:
    """Whether `folder` is a link to one that it lies in. Through it, a class would hold all."""
    if not isinstance(folder, Path) or not folder.is_symlink():
        return False
    target, spelled = folder.resolve(), Path(os.path.normpath(folder.absolute()))
    return any(parent.resolve().is_relative_to(target) for parent in spelled.parents)


def _link_warning(link: Path) -> str:
    return f"Passed over {link}: it links back to {link.resolve()}, which it lies in."


def _is_shown(path: Path) -> bool:
    return path.name[0] != "." and path.name.lower() not in _CLUTTER


@functools.lru_cache(maxsize=1024)
def _is_image_suffix(suffix: str) -> bool:
    kind, _ = mimetypes.guess_type(f"file{suffix}", strict=False)
    return (kind or "").startswith("image/")


@contextlib.contextmanager
def _listing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror or error}.") from error
