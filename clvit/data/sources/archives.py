"""Reads a zip or tar file as a folder. No member is ever written out under its own name.

Zip and plain tar files are read in place. A compressed tar is unpacked into one nameless file under
TMPDIR. An archive inside a folder or inside another archive is not opened.
"""

import contextlib
import dataclasses
import functools
import io
import itertools
import logging
import lzma
import os
import posixpath
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Self, cast

import zipp

from clvit.data.sources import names, text
from clvit.data.sources.rows import Ambiguous
from clvit.data.spool import Spool
from clvit.errors import UserError
from clvit.storage import files

log = logging.getLogger(__name__)

MAX_DEPTH = 100
MAX_ENTRIES = 2_000_000
MAX_BYTES = 200 * 10**9  # Unpacked.
MAX_MEMBER_BYTES = 10**9  # A member is read into memory whole.
MAX_EXPANSION = 200  # Images hardly compress, so an archive that grows more holds something else.

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)
_UTF8_FLAG, _ENCRYPTED_FLAG = 0x800, 0x1

_Entry = tuple[str | bytes, Callable[[], bytes] | None]  # A folder has no function to read it.


@dataclasses.dataclass(eq=False)
class _Index:
    """An archive's contents, which `zipp.Path` reads as a zip file. Workers can unpickle it."""

    filename: Path
    version: str
    readers: dict[str, Callable[[], bytes]] = dataclasses.field(default_factory=dict)
    folders: dict[str, set[str]] = dataclasses.field(default_factory=lambda: {"": set()})
    has_legacy_names: bool = False

    def resolve_dir(self, name: str) -> str:
        name = posixpath.normpath(name)
        return "" if name == "." else f"{name}/" if f"{name}/" in self.folders else name

    def open(self, name: str, mode: str, pwd: None) -> IO[bytes]:
        try:
            return io.BytesIO(self.readers[name]())
        except (*_DAMAGE, NotImplementedError) as error:
            raise OSError(f"the archive does not give it: {error}") from error


class Member(zipp.Path):
    """A path in an archive. It lists a folder from the index, where zipp would scan every name."""

    def __init__(self, root: _Index, at: str = ""):
        self.root, self.at = root, at

    def __fspath__(self) -> str:
        return f"{self.root.filename}/{self.at}".rstrip("/")

    __str__ = __fspath__

    def exists(self) -> bool:
        return self.at in self.root.readers or self.at in self.root.folders

    def iterdir(self) -> Iterator["Member"]:
        return (Member(self.root, at) for at in self.root.folders[self.at])

    def resolve(self) -> Path:
        return self.root.filename.resolve() / self.at

    def stat(self) -> str:
        """Returns a value that changes whenever the archive does."""
        return f"{tuple(self.at.split('/'))} {self.root.version}"


def is_named_as_archive(path: Path) -> bool:
    """Whether `path` ends as a zip or a tar file does."""
    return path.name.lower().endswith(_SUFFIXES)


def is_member(path: Path) -> bool:
    """Whether `path` is an opened archive, or lies in one."""
    return isinstance(path, Member)


def is_root(path: Path) -> bool:
    """Whether `path` is an opened archive."""
    return isinstance(path, Member) and not path.at


def around(path: Path) -> Path | None:
    """Returns the unopened archive that `path` names or leads into, as a.zip/train does."""
    places = () if is_member(path) else (path, *path.parents)
    return next((one for one in places if is_named_as_archive(one) and one.is_file()), None)


def enter(path: Path, encoding: str = "") -> Path:
    """Returns the `Member` that `path` names, or `path` itself if it is in no archive."""
    return enter_all([path], encoding)[0]


def enter_all(paths: Iterable[Path], encoding: str = "") -> list[Path]:
    """Enters several paths, and opens each archive once."""
    root = functools.cache(lambda archive: Member(_indexed(archive, encoding)))
    return [
        root(archive).joinpath(*path.relative_to(archive).parts)
        if (archive := around(path))
        else path
        for path in paths
    ]


def refuse_legacy_names(path: Path) -> None:
    """Raises if `path` is in an archive whose names are in an unknown code page."""
    if isinstance(path, Member) and path.root.has_legacy_names:
        raise Ambiguous(f"The names in {path.root.filename} are not in Unicode. {text.ADVICE}")


def first_names(path: Path) -> list[str]:
    """Returns the names of a tar's first few entries, without reading on. Other files have none."""
    found: list[str] = []
    with contextlib.suppress(*_DAMAGE, OSError):
        if path.is_file():
            with path.open("rb") as file, tarfile.open(fileobj=file) as tar:
                for entry in itertools.islice(tar, 8):
                    found.append(posixpath.basename(entry.name))
                    if entry.size > 2**20:
                        break
    return found


def _indexed(path: Path, encoding: str) -> _Index:
    try:
        status = path.stat()
        is_remote = files.is_remote(path)
        version = status if is_remote else (status.st_size, status.st_ctime_ns, status.st_ino)
        index = _Index(path, str(version))
        with path.open("rb") as file:
            is_zip, size = file.read(2) == b"PK", file.seek(0, os.SEEK_END)
        read = _zip_entries if is_zip or path.suffix.lower() == ".zip" else _tar_entries
        entries = [*read(index, size)]
    except (*_DAMAGE, OSError, ValueError, NotImplementedError) as error:
        reason = getattr(error, "strerror", None) or "it is cut short, or no tar file or zip file"
        raise UserError(
            f"Cannot read {path}: {reason}. Copy it again, or unpack it and give the folder."
        ) from error
    raw = b"\0".join(name for name, _ in entries if isinstance(name, bytes))
    decoded = text.decode(raw, encoding)
    index.has_legacy_names = decoded is None
    # Until the code page is known, the names serve only to tell files apart.
    spelled = iter((decoded or raw.decode("cp437")).split("\0"))
    for name, reader in entries:
        _add(index, next(spelled) if isinstance(name, bytes) else name, reader)
    return index


def _add(index: _Index, name: str, reader: Callable[[], bytes] | None) -> None:
    """Adds a file or a folder under its normal name. Some Windows tools write backslashes."""
    slashed = name.replace("\\", "/")
    parts = [*filter(None, posixpath.normpath(f"/{slashed}").split("/"))]
    if len(parts) > MAX_DEPTH:
        raise _over_limit(index, f"has folders that are nested more than {MAX_DEPTH} deep")
    at = ""
    for depth, part in enumerate(parts, start=1):
        parent, at = at, at + part + ("" if reader and depth == len(parts) else "/")
        index.folders.setdefault(parent, set()).add(at)
    if not reader or not at:
        index.folders.setdefault(at, set())
    elif (first := index.readers.setdefault(at, reader)) is not reader and first() != reader():
        raise UserError(f"{index.filename} has two different files named {at}. Rename one.")


def _check_limits(index: _Index, entries: int, size: int, packed_size: int) -> None:
    if entries > MAX_ENTRIES:
        raise _over_limit(index, f"has more than {MAX_ENTRIES:,} entries")
    if size > MAX_BYTES:
        raise _over_limit(index, f"unpacks to more than {MAX_BYTES / 1e9:g} GB")
    if size > max(MAX_MEMBER_BYTES, MAX_EXPANSION * packed_size):
        raise _over_limit(index, f"unpacks to more than {MAX_EXPANSION} times its size")


def _over_limit(index: _Index, excess: str) -> UserError:
    advice = "Unpack it and give the folder."
    return UserError(f"{index.filename} {excess}, which is the limit. {advice}")


def _zip_entries(index: _Index, packed_size: int) -> Iterator[_Entry]:
    with index.filename.open("rb") as file:
        # A large zip states its number of entries at its end. `zipfile` would first load them all.
        file.seek(max(0, packed_size - 2**17))
        for count in re.findall(rb"PK\x06\x06,\0{7}.{20}(.{8})", file.read(), re.DOTALL):
            _check_limits(index, int.from_bytes(count, "little"), 0, packed_size)
    location = index.filename.resolve(), index.version
    entries = _open_zip(*location).infolist()
    _check_limits(index, len(entries), sum(entry.file_size for entry in entries), packed_size)
    for entry in entries:
        if entry.flag_bits & _ENCRYPTED_FLAG:
            raise UserError(f"{index.filename} needs a password. Unpack it and give the folder.")
        read = functools.partial(_read_zip, *location, entry)
        is_folder = not entry.file_size and entry.filename.endswith(("/", "\\"))
        too_large = entry.file_size > MAX_MEMBER_BYTES
        yield _zip_name(entry), None if is_folder else _too_large if too_large else read


def _zip_name(entry: zipfile.ZipInfo) -> str | bytes:
    """Returns the name, or its bytes if the zip does not say how it is encoded."""
    if entry.flag_bits & _UTF8_FLAG or entry.orig_filename.isascii():
        return entry.filename
    raw = entry.orig_filename.encode("cp437").partition(b"\0")[0]
    # Python reads the Unicode Path field only from 3.12 on. It holds the raw name's checksum.
    checksum = re.escape(zlib.crc32(raw).to_bytes(4, "little"))
    if field := re.search(b"up(..)\x01" + checksum + b"(.+)", entry.extra, re.DOTALL):
        return field[2][: int.from_bytes(field[1], "little") - 5].decode()
    return raw


@functools.lru_cache(maxsize=8)
def _open_zip(path: Path, version: str) -> zipfile.ZipFile:
    """Keeps the file open, since reading its directory for each image would take too long."""
    return zipfile.ZipFile(path.open("rb") if files.is_remote(path) else path)


def _read_zip(path: Path, version: str, entry: zipfile.ZipInfo) -> bytes:
    return _open_zip(path, version).read(entry)


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` would take a cut or damaged header for the end, and lose the rest in silence."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(str(error)) from error


def _tar_entries(index: _Index, packed_size: int) -> Iterator[_Entry]:
    """A compressed tar has no random access, so its members are copied into a temporary file."""
    path, links, size = index.filename, {}, 0
    readers: dict[str, Any] = {}
    with path.open("rb") as file, tarfile.open(fileobj=file, tarinfo=_StrictHeader) as tar:
        copy = None if tar.fileobj is file else Spool()
        read = copy.read if copy else functools.partial(_read_span, path.resolve())
        for count, entry in enumerate(tar, start=1):
            _check_limits(index, count, size := size + entry.size, packed_size)
            if entry.isdir():
                readers[entry.name] = None
            elif entry.size > MAX_MEMBER_BYTES:
                readers[entry.name] = _too_large
            elif entry.isfile() and (copy or not entry.issparse()):
                offset = copy.size if copy else entry.offset_data
                if copy:
                    shutil.copyfileobj(cast(IO[bytes], tar.extractfile(entry)), copy)
                # As on unpacking, a file that was appended replaces the earlier one of its name.
                readers[entry.name] = functools.partial(read, offset, entry.size)
            else:
                start = posixpath.dirname(entry.name) if entry.issym() else ""
                links[entry.name] = posixpath.normpath(posixpath.join(start, entry.linkname))
        cast(IO[bytes], tar.fileobj).read(2**20)  # The compression's checksum follows the padding.
    targets = {posixpath.normpath(name): reader for name, reader in readers.items() if reader}
    readers |= {name: targets[target] for name, target in links.items() if target in targets}
    if lost := [name for name in links if name not in readers]:
        log.warning("Passed over sparse files or broken links in %s: %s.", path, names.few(lost))
    yield from (
        (name if name.isascii() else os.fsencode(name), one) for name, one in readers.items()
    )


def _read_span(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _too_large() -> bytes:
    raise OSError(f"it is larger than {MAX_MEMBER_BYTES / 1e9:g} GB")
