"""Searches everything that clvit wrote for any trace of an image."""

import contextlib
import dataclasses
import hashlib
import zipfile
import zlib

import imagecodecs
import numpy as np
from PIL import Image

from clvit.data import image_summary
from clvit.data.images import near_duplicates


@dataclasses.dataclass(frozen=True)
class Secret:
    """The byte strings that would give an image away, by what they are."""

    needles: dict[str, bytes]
    marker: bytes

    @classmethod
    def of(cls, path, model):
        """`model` is any `Model` on the backbone whose features are to be looked for."""
        content, pixels = path.read_bytes(), np.asarray(Image.open(path))
        digest, backbone = hashlib.sha256(content).digest()[:16], model._predictor.backbone
        ((_, features),) = backbone.stream([path], backbone.pixels)
        needles = {
            "name": path.stem.encode(),
            "digest": digest,
            "digest as text": digest.hex().encode(),
            "file": content[-60:-12],
            "pixels": pixels.tobytes(),
            "pixel digest": image_summary.pixel_digest(pixels),
            "fingerprint": near_duplicates.fingerprint(pixels).tobytes(),
            "features": features[:8].astype(np.float32).tobytes(),
            "features in float64": features[:8].astype(float).tobytes(),
        }
        return cls(needles, hashlib.sha256(b"withdrawn" + digest).digest()[:16])

    def traces(self, contents):
        """Returns what is found where."""
        pairs = ((what, place) for what in self.needles for place in contents)
        return [(what, place) for what, place in pairs if self.needles[what] in contents[place]]

    def is_marked(self, contents):
        return any(self.marker in content for content in contents.values())


def contents_of(*folders):
    """Returns each file's name and bytes, together with whatever can be decompressed from it."""
    found = {}
    for path in (path for folder in folders for path in folder.rglob("*")):
        if path.is_file():
            parts = [str(path.name).encode(), content := path.read_bytes()]
            with contextlib.suppress(zlib.error):
                parts.append(zlib.decompress(content))
            with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
                parts += map(archive.read, archive.namelist())
            found[str(path)] = b"".join([*parts, *_zstd_frames(content)])
    return found


def _zstd_frames(content, magic=b"\x28\xb5\x2f\xfd"):
    """Orbax compresses each array, and the small ones again within its index."""
    start = content.find(magic)
    while start >= 0:
        if frame := _unpacked(content[start:]):
            yield frame
            yield from _zstd_frames(frame)
        start = content.find(magic, start + 1)


def _unpacked(rest):
    """Decodes the frame with which `rest` begins. Its blocks' headers say where it ends."""
    with contextlib.suppress(imagecodecs.ZstdError, IndexError):
        flags, is_last = rest[4], False
        is_single = flags >> 5 & 1
        end = 5 + (not is_single) + (0, 1, 2, 4)[flags & 3] + (is_single, 2, 4, 8)[flags >> 6]
        while not is_last and end < len(rest):
            header = int.from_bytes(rest[end : end + 3], "little")
            is_last, end = header & 1, end + 3 + (1 if header >> 1 & 3 == 1 else header >> 3)
        return bytes(imagecodecs.zstd_decode(rest[: end + (flags & 4)], out=2**22))
    return b""
