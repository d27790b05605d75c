"""Finds the images under a folder, among all else that folders collect."""

import contextlib
import dataclasses
import functools
import logging
import mimetypes
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from clvit.data import threads
from clvit.data.examples import digest
from clvit.data.images import bit_depth, decoder, pixel_ranges
from clvit.data.labelled import ImageRef
from clvit.data.sources import archives, names
from clvit.errors import UserError
from clvit.storage import files

log = logging.getLogger(__name__)

Stamps = Mapping[bytes, bytes]  # The digests of files that are known to decode, by their stamps.
Examine = Callable[[ImageRef], object]  # It raises `images.Unreadable` for a broken image.

_LARGE_FILE = 64 * 2**20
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
    for _ in range(archives.MAX_DEPTH):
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
    if depth > archives.MAX_DEPTH:
        raise too_deep(folder)
    for path in children(folder):
        if not path.is_dir():
            if files.is_remote(path) or path.is_file() or not path.exists():  # Not a pipe.
                yield path
        elif not _leads_back(path):
            yield from walk(path, quietly, depth + 1)
        elif not quietly:
            log.warning("%s", _link_warning(path))


def too_deep(folder: Path) -> UserError:
    """Returns the error for folders that are nested beyond the limit."""
    return UserError(
        f"Folders are nested more than {archives.MAX_DEPTH} deep at {str(folder)[:200]}, which is "
        "the limit. Move the images up."
    )


def holds_images(folder: Path) -> bool:
    """Whether any file under `folder` is named as an image."""
    return any(map(is_named_as_image, walk(folder, quietly=True)))


def is_named_as_image(path: Path) -> bool:
    """Whether a file that does not decode is a broken image, and not a note."""
    return _is_image_suffix(path.suffix.lower())


def files_under(folder: Path) -> list[ImageRef]:
    """Returns the files at any depth that may be images."""
    found = [*walk(folder)]
    if packed := [*filter(archives.is_named_as_archive, found)]:
        log.warning("Passed over %s: an archive inside a folder is not opened.", names.few(packed))
    return [reference(path) for path in found if not archives.is_named_as_archive(path)]


def reference(path: Path) -> ImageRef:
    """Returns the image at `path`, unopened."""
    return ImageRef(str(path), path)


def probe(image: ImageRef) -> None:
    """Decodes the image at the smallest size, to see whether it is broken."""
    with contextlib.suppress(pixel_ranges.Unknown):  # Any range would give a picture.
        image.read(decoder.Decoding(8, pixel_ranges.MEASURE))


def scan(
    candidates: Sequence[ImageRef], stamps: Stamps | None = None, examine: Examine = probe
) -> list[ImageRef | decoder.Unreadable]:
    """Returns each image with its digests, or the reason why it gives no picture, on all cores.

    A file is read once, and `examine` is given an image of those very bytes. So the digest is of
    what was decoded, even if the file is replaced meanwhile. A file in `stamps` is not opened.
    """

    def inspect(image: ImageRef) -> ImageRef | decoder.Unreadable:
        stamp, size = _stamp_and_size(image)
        if known := (stamps or {}).get(stamp):
            return dataclasses.replace(image, digest=known, file_digest=known, stamp=stamp)
        try:
            if size > _LARGE_FILE and not is_named_as_image(Path(image.name)):
                probe(image)  # A video fails at its header, and so is never held in memory.
            content = image.content()
            is_file, loaded = isinstance(content, bytes), ImageRef(image.name, lambda: content)
            if not is_file:  # Only a valid image has pixels to digest.
                probe(loaded)
            own = loaded.identify()
            examine(dataclasses.replace(loaded, digest=own))
        except decoder.Unreadable as error:
            return decoder.Unreadable(error.name, error.problem)  # Its traceback holds the file.
        pages = bit_depth.count_pages(content) if isinstance(content, bytes) else 1
        return dataclasses.replace(
            image, digest=own, file_digest=own if is_file else b"", stamp=stamp, pages=pages
        )

    return [found for _, found in threads.ahead(inspect, candidates, 4 * threads.cores())]


def readable(
    outcomes: Sequence[ImageRef | decoder.Unreadable], may_be_notes: bool = False
) -> tuple[list[ImageRef], int]:
    """Returns the images among `scan`'s outcomes, and names and counts the broken ones."""
    broken = [
        one
        for one in outcomes
        if isinstance(one, decoder.Unreadable)
        and (not may_be_notes or is_named_as_image(Path(one.name)))
    ]
    for error in broken[:3]:
        log.warning("Skipped %s: %s.", error.name, error.problem)
    if broken[3:]:
        log.warning("Skipped %d more file(s) that give no picture.", len(broken) - 3)
    return [one for one in outcomes if isinstance(one, ImageRef)], len(broken)


def _stamp_and_size(image: ImageRef) -> tuple[bytes, int]:
    """Digests a file's name and version. An image that has no file has no stamp."""
    if not isinstance(path := image.origin, os.PathLike):
        return b"", 0
    try:
        status = path.stat()
    except OSError:
        return b"", 0
    if not isinstance(status, os.stat_result):  # A bucket's, or an archive's.
        return digest(os.fsencode(f"{path} {status}")), 0
    # Unlike the other times, a copy cannot preserve `st_ctime`.
    version = status.st_size, status.st_ctime_ns, status.st_ino
    return digest(os.fsencode(f"{path.name} {version}")), status.st_size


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
