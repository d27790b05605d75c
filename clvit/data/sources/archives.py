"""Makes a zip or tar file pass for a folder. No member is ever written out under its own name."""

import contextlib
import dataclasses
import functools
import io
import itertools
import logging
import lzma
import os
import posixpath
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Self, cast

from clvit.data.spool import Spool
from clvit.errors import UserError
from clvit.storage import files

log = logging.getLogger(__name__)

MAX_ENTRIES = 2_000_000
MAX_BYTES = 200 * 10**9  # Unpacked.
MAX_MEMBER_BYTES = 10**9  # A member is read into memory whole.
MAX_EXPANSION = 200  # Images hardly compress, so an archive that grows more holds something else.

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)
_UTF8_FLAG, _ENCRYPTED_FLAG = 0x800, 0x1

_Parts = tuple[str, ...]
_Reader = Callable[[], bytes]


@dataclasses.dataclass(eq=False)
class _Index:
    """What an archive holds. It can be pickled, so that worker processes read from it too."""

    path: Path
    version: str
    readers: dict[_Parts, _Reader] = dataclasses.field(default_factory=dict)
    folders: dict[_Parts, set[str]] = dataclasses.field(default_factory=lambda: {(): set()})
    entries: int = 0
    size: int = 0

    def count(self, size: int, packed_size: int) -> None:
        """Holds one more entry against the limits."""
        self.entries, self.size = self.entries + 1, self.size + size
        if self.entries > MAX_ENTRIES:
            excess = f"has more than {MAX_ENTRIES:,} entries"
        elif self.size > MAX_BYTES:
            excess = f"unpacks to more than {MAX_BYTES / 1e9:g} GB"
        elif self.size > max(MAX_MEMBER_BYTES, MAX_EXPANSION * packed_size):
            excess = f"unpacks to more than {MAX_EXPANSION} times its size"
        else:
            return
        raise UserError(f"{self.path} {excess}, which is the limit. Unpack it and give the folder.")

    def add(self, name: str, reader: _Reader | None) -> None:
        """Adds a file, or with no `reader` a folder."""
        parts = _parts(name)
        for depth, part in enumerate(parts):
            self.folders.setdefault(parts[:depth], set()).add(part)
        if reader:
            self.readers[parts] = reader
        else:
            self.folders.setdefault(parts, set())


@dataclasses.dataclass(frozen=True)
class Member:
    """A place in an archive, with those methods of `Path` that reading needs."""

    index: _Index
    inner: _Parts = ()

    def __fspath__(self) -> str:
        return "/".join((str(self.index.path), *self.inner))

    __str__ = __fspath__

    def __truediv__(self, name: str) -> "Member":
        return Member(self.index, _parts(posixpath.normpath("/".join((*self.inner, name)))))

    @property
    def name(self) -> str:
        return self.inner[-1] if self.inner else self.index.path.name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Member":
        return Member(self.index, self.inner[:-1])

    def is_dir(self) -> bool:
        return self.inner in self.index.folders

    def is_file(self) -> bool:
        return self.inner in self.index.readers

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def iterdir(self) -> Iterator["Member"]:
        return (Member(self.index, (*self.inner, name)) for name in self.index.folders[self.inner])

    def resolve(self) -> Path:
        """Returns the absolute path that would name it if the archive were a folder."""
        return self.index.path.resolve().joinpath(*self.inner)

    def stat(self) -> str:
        """Returns a value that changes whenever the archive does."""
        return f"{self.inner} {self.index.version}"

    def read_bytes(self) -> bytes:
        if not self.is_file():
            raise FileNotFoundError("the archive has no such file")
        try:
            return self.index.readers[self.inner]()
        except (*_DAMAGE, NotImplementedError) as error:
            raise OSError(f"the archive does not give it: {error}") from error

    def open(self, mode: str = "rb") -> IO[bytes]:
        return io.BytesIO(self.read_bytes())


def is_named_as_archive(path: Path) -> bool:
    """Whether `path` ends as a zip or a tar file does."""
    return path.name.lower().endswith(_SUFFIXES)


def is_member(path: Path) -> bool:
    """Whether `path` is an opened archive, or lies in one."""
    return isinstance(path, Member)


def is_root(path: Path) -> bool:
    """Whether `path` is an opened archive."""
    return isinstance(path, Member) and not path.inner


def around(path: Path) -> Path | None:
    """Returns the unopened archive that `path` names or leads into, as a.zip/train does."""
    places = () if is_member(path) else (path, *path.parents)
    return next((one for one in places if is_named_as_archive(one) and one.is_file()), None)


def enter(path: Path) -> Path:
    """Returns the `Member` that `path` names, or `path` itself if it is in no archive."""
    return enter_all([path])[0]


def enter_all(paths: Iterable[Path]) -> list[Path]:
    """Does the same for several paths, and opens each archive once."""
    indexed = functools.cache(_indexed)
    return [
        cast(Path, Member(indexed(archive), path.relative_to(archive).parts))
        if (archive := around(path))
        else path
        for path in paths
    ]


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


def _indexed(path: Path) -> _Index:
    try:
        status = path.stat()
        is_remote = files.is_remote(path)
        version = status if is_remote else (status.st_size, status.st_ctime_ns, status.st_ino)
        index = _Index(path, str(version))
        with path.open("rb") as file:
            is_zip, size = file.read(2) == b"PK", file.seek(0, os.SEEK_END)
        (_add_zip if is_zip or path.suffix.lower() == ".zip" else _add_tar)(index, size)
    except (*_DAMAGE, OSError, ValueError, NotImplementedError) as error:
        reason = getattr(error, "strerror", None) or "it is cut short, or no tar file or zip file"
        raise UserError(
            f"Cannot read {path}: {reason}. Copy it again, or unpack it and give the folder."
        ) from error
    return index


def _add_zip(index: _Index, packed_size: int) -> None:
    location = index.path.resolve(), index.version
    for entry in _open_zip(*location).infolist():
        index.count(entry.file_size, packed_size)
        if entry.flag_bits & _ENCRYPTED_FLAG:
            raise UserError(f"{index.path} needs a password. Unpack it and give the folder.")
        name = entry.filename
        if not entry.flag_bits & _UTF8_FLAG:  # macOS writes UTF-8 too, but does not say so.
            with contextlib.suppress(UnicodeError):
                name = name.encode("cp437").decode()
        if name.endswith(("/", "\\")):
            index.add(name, None)
        elif entry.file_size > MAX_MEMBER_BYTES:
            index.add(name, _too_large)
        else:
            index.add(name, functools.partial(_read_zip, *location, entry))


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


def _add_tar(index: _Index, packed_size: int) -> None:
    """A compressed tar has no random access, so its members are copied into a temporary file."""
    links = {}
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(index.path.open("rb"))
        tar = stack.enter_context(tarfile.open(fileobj=file, tarinfo=_StrictHeader))
        copy = None if tar.fileobj is file else Spool()
        read = copy.read if copy else functools.partial(_read_span, index.path.resolve())
        for entry in tar:
            index.count(entry.size, packed_size)
            if entry.isdir():
                index.add(entry.name, None)
            elif entry.issym() or entry.islnk():
                start = posixpath.dirname(entry.name) if entry.issym() else ""
                links[entry.name] = posixpath.normpath(posixpath.join(start, entry.linkname))
            elif entry.size > MAX_MEMBER_BYTES:
                index.add(entry.name, _too_large)
            elif entry.issparse() and not copy:
                log.warning("Passed over %s/%s: it is a sparse file.", index.path, entry.name)
            elif entry.isfile():
                offset = copy.size if copy else entry.offset_data
                if copy:
                    shutil.copyfileobj(cast(IO[bytes], tar.extractfile(entry)), copy)
                index.add(entry.name, functools.partial(read, offset, entry.size))
        cast(IO[bytes], tar.fileobj).read(2**20)  # The compression's checksum follows the padding.
    for name, target in links.items():
        if not target.startswith(("/", "../")) and (reader := index.readers.get(_parts(target))):
            index.add(name, reader)
        else:
            log.warning("Passed over %s/%s: it links to no file in the archive.", index.path, name)


def _read_span(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _too_large() -> bytes:
    raise OSError(f"it is larger than {MAX_MEMBER_BYTES / 1e9:g} GB")


def _parts(name: str) -> _Parts:
    """Splits a member's name. Some Windows tools separate folders by backslashes."""
    return tuple(part for part in name.replace("\\", "/").split("/") if part not in ("", ".", ".."))
