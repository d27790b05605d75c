"""Remembers which files of a benchmark's folder decode, so that the next run need not read them.

An entry is rows of a file's stamp and digest, under zlib's checksum. Only runs use it: a model
keeps the stamps of its images in its own folder.
"""

import contextlib
import os
import re
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path

from clvit.data.examples import digest
from clvit.data.labelled import ImageRef
from clvit.storage import files

_OURS = re.compile(r"\.?[0-9a-f]{32}\.(?!.*\.lock$).*")  # Also what a kill left half written.


def read(source: str) -> dict[bytes, bytes]:
    """Returns each known file's digest by its stamp. A damaged entry knows none."""
    return _stamps(_entry(source)) or {}


def write(source: str, known: dict[bytes, bytes], images: Iterable[ImageRef]) -> None:
    """Adds these images to the `known` ones."""
    if new := {one.stamp: one.digest for one in images if one.stamp and one.stamp not in known}:
        rows = b"".join(stamp + own for stamp, own in (known | new).items())
        with contextlib.suppress(OSError), files.cache_lock(_entry(source)):  # It only saves time.
            files.write_bytes(_entry(source), zlib.compress(rows))


def purge(digests: Collection[bytes]) -> None:
    """Deletes each entry that holds one of these images, or that cannot be read to tell."""
    with files.deleting(_folder()):
        for path in files.listing(_folder()):
            if _OURS.fullmatch(path.name):
                stamps = _stamps(path)
                if stamps is None or not {*stamps.values()}.isdisjoint(digests):
                    path.unlink(missing_ok=True)


def _folder() -> Path:
    return files.cache_dir() / "scans"


def _entry(source: str) -> Path:
    place = files.resolved(files.as_path(source))
    return _folder() / f"{digest(os.fsencode(place)).hex()}.stamps"


def _stamps(path: Path) -> dict[bytes, bytes] | None:
    try:
        rows = zlib.decompress(path.read_bytes())
    except (OSError, zlib.error):
        return None
    return {rows[k : k + 16]: rows[k + 16 : k + 32] for k in range(0, len(rows), 32)}
