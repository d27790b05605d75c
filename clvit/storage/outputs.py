"""Replaces a set of files, such as an export or a report, in a folder that is the user's.

A hidden manifest lists the digest of each file that clvit wrote there. No other file is replaced.
"""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from clvit.errors import UserError
from clvit.storage import files


def digest(content: bytes) -> str:
    """Returns the digest by which a file is recognised."""
    return hashlib.sha256(content).hexdigest()[:32]


def replace(folder: Path, kind: str, contents: Mapping[str, bytes]) -> None:
    """Writes `contents`, and deletes what is left of the last set of that `kind`.

    A full disk leaves the old set. A kill can leave a set without its main file, which no reader
    accepts and the next call replaces, but never a mix of two sets.

    Args:
        folder: Where the names start.
        kind: Such as "export". Sets of different kinds can share a folder.
        contents: Each file, by name. The first is the main one.
    """
    manifest, main = folder / f".clvit-{kind}.json", next(iter(contents))
    with files.writing_to(folder), files.lock(folder, wait=True):
        old = _unchanged(folder, manifest)
        for name in contents.keys() - old.keys():
            if (folder / name).exists():
                raise UserError(
                    f"{folder} holds another program's {name}, or one that was changed since "
                    "clvit wrote it. Move it away, or choose another --out."
                )
        new = [(name, digest(content)) for name, content in contents.items()]
        with contextlib.ExitStack() as staged:
            # A stack unwinds backwards, so the main file is put in place last.
            for name, content in contents.items():
                if not files.is_remote(folder):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                staged.enter_context(files.staged(folder / name, content))
            files.write_json(manifest, [*old.items(), *new])
            for name in sorted(old, key=lambda name: name != main):
                (folder / name).unlink()
        files.write_json(manifest, new)


def _unchanged(folder: Path, manifest: Path) -> dict[str, str]:
    """Returns the digest of each file of the manifest that is still as clvit wrote it."""
    with contextlib.suppress(ValueError, TypeError):  # A damaged manifest vouches for no file.
        return {
            name: noted
            for name, noted in json.loads(files.read_if_there(manifest) or "[]")
            if not {"/", ".."} & {*PurePosixPath(name).parts}
            and (content := files.read_if_there(folder / name)) is not None
            and digest(content) == noted
        }
    return {}
