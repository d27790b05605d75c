"""Keeps a frozen backbone's embeddings on the disk, so that other runs need not compute them again.

A shard is a file of image digests and their embeddings. It is written atomically under a unique
name and never changes. Processes can therefore share the folder without locks, and a missing or
damaged shard is a cache miss. Only runs use the cache: `learn` stores nothing about an image
outside the model's folder.
"""

import contextlib
import dataclasses
import hashlib
import io
import logging
import os
import re
import uuid
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Float, PyTree

from clvit.data.examples import Examples
from clvit.data.images.decoder import Decoding
from clvit.storage import files, provenance

log = logging.getLogger(__name__)

_Rows = Float[np.ndarray, "examples width"]
_ByDigest = dict[bytes, Float[np.ndarray, " width"]]

_ROWS_PER_SHARD = 1024  # An interrupted pass loses at most this many embeddings.
# The code and libraries that can affect an embedding, besides the libraries in `provenance`.
_CODE = ("clvit/data", "clvit/models", "clvit/inference")
_LIBRARIES = ("imagecodecs", "onnxruntime", "pi-heif", "tifffile")
_SHARD_NAME = re.compile(
    r"\.?[0-9a-f]{32}-[0-9a-f]{32}\.npz.*"
)  # Also matches half-written shards.


@dataclasses.dataclass(eq=False)
class FeatureCache:
    """A run's view of the cache. Above `megabytes`, the least recently used shards are deleted."""

    megabytes: float
    decoding: Decoding
    _can_write: bool = True
    # Parameters are replaced and never changed in place, so each is digested once.
    _digests: dict[int, tuple[np.ndarray, str]] = dataclasses.field(default_factory=dict)

    def embeddings(
        self,
        setting: object,
        params: PyTree,
        examples: Examples,
        compute: Callable[[Examples], Iterable[_Rows]],
    ) -> _Rows:
        """Returns each example's embedding.

        Args:
            setting: Anything else that affects the embeddings, such as the crop. Its `repr` is
                hashed.
            params: The parameters that they depend on.
            examples: The images.
            compute: Yields the embeddings of those that are not in the cache, a batch at a time.
        """
        versions = provenance.code_sha256(_CODE), provenance.versions(_LIBRARIES)
        described = repr((setting, self.decoding, versions, self._digested(params)))
        key, digests = hashlib.sha256(described.encode()).hexdigest()[:32], examples.digests()
        found = _look_up(key, {*digests})
        missing = {digest: place for place, digest in enumerate(digests) if digest not in found}
        if missing:
            waiting = iter(missing)
            for rows in _in_shards(compute(examples.take(np.array([*missing.values()])))):
                new = {next(waiting): row for row in rows}
                self._write(key, new)
                found |= new
        return np.stack([found[digest] for digest in digests])

    def _digested(self, tree: PyTree) -> PyTree:
        if isinstance(tree, dict):
            return {name: self._digested(tree[name]) for name in sorted(tree)}
        if id(tree) not in self._digests:
            content = np.ascontiguousarray(tree).data
            self._digests[id(tree)] = tree, hashlib.sha256(content).hexdigest()
        return self._digests[id(tree)][1]

    def _write(self, key: str, rows: _ByDigest) -> None:
        if not self._can_write:
            return
        digests = np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1)
        np.savez(content := io.BytesIO(), images=digests, rows=np.stack([*rows.values()]))
        try:
            _folder().mkdir(parents=True, exist_ok=True)
            files.write_bytes(_folder() / f"{key}-{uuid.uuid4().hex}.npz", content.getvalue())
            _trim(self.megabytes * 2**20)
        except OSError as error:
            self._can_write = False
            log.warning("The features are not cached in %s: %s.", _folder(), error.strerror)


def purge(digests: Collection[bytes]) -> None:
    """Deletes every shard that holds one of these images, and every unreadable shard."""
    with files.deleting(_folder()):
        for path in files.listing(_folder()):
            if _SHARD_NAME.fullmatch(path.name):
                stored = _array(path, "images")
                if stored is None or not {*map(bytes, stored)}.isdisjoint(digests):
                    path.unlink(missing_ok=True)


def _folder() -> Path:
    return files.cache_dir() / "features"


def _look_up(key: str, wanted: set[bytes]) -> _ByDigest:
    found: _ByDigest = {}
    for path in sorted(_folder().glob(f"{key}-*.npz")):
        images = _array(path, "images")
        stored = [] if images is None else [*map(bytes, images)]
        places = [place for place, digest in enumerate(stored) if digest in wanted]
        if places and (rows := _array(path, "rows")) is not None:
            found |= zip((stored[place] for place in places), rows[places], strict=True)
            with contextlib.suppress(OSError):
                os.utime(path)
    return found


def _array(shard: Path, name: str) -> np.ndarray | None:
    """Returns one of the shard's arrays, or None if it is damaged or gone."""
    try:
        with zipfile.ZipFile(shard) as archive:
            # Reading all of it checks the checksum before NumPy parses the header.
            return np.load(io.BytesIO(archive.read(f"{name}.npy")))
    except Exception:  # Damage raises errors of many kinds, which share no narrower base.
        return None


def _in_shards(batches: Iterable[_Rows]) -> Iterator[_Rows]:
    waiting: list[_Rows] = []
    for batch in batches:
        waiting.append(batch)
        if sum(map(len, waiting)) >= _ROWS_PER_SHARD:
            yield np.concatenate(waiting)
            waiting = []
    if waiting:
        yield np.concatenate(waiting)


def _trim(room: float) -> None:
    stats = {}
    for path in _folder().iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another run is trimming too.
            if _SHARD_NAME.fullmatch(path.name):
                stats[path] = path.stat()
    for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns, reverse=True):
        if (room := room - stats[path].st_size) < 0:
            path.unlink(missing_ok=True)
