"""Replaces a set of files in one step, such as an export or a report, in a folder of the user's.

No file system renames several files at once. So each name first becomes a link, through
`.clvit-swap/shown`, to its old content. Pointing `shown` at the new files is the one step, and the
links then give way to the files themselves. At any moment the names show one whole set.
"""

import hashlib
import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from clvit.errors import UserError
from clvit.storage import files

_SWAP = ".clvit-swap"


def digests(contents: Mapping[str, bytes]) -> dict[str, str]:
    """Returns what one file of a set notes about the others, to know them again."""
    return {name: hashlib.sha256(content).hexdigest()[:32] for name, content in contents.items()}


def unchanged(folder: Path, noted: Mapping[str, str]) -> list[str]:
    """Returns those of the `noted` files that are in `folder` as they were written."""
    inside = (name for name in noted if not {"/", ".."} & {*PurePosixPath(name).parts})
    return [
        name
        for name in inside
        if (content := files.read_if_there(folder / name)) is not None
        and digests({name: content})[name] == noted[name]
    ]


def replace(folder: Path, contents: Mapping[str, bytes], old: Collection[str]) -> None:
    """Puts `contents` in the place of the `old` files, and refuses to touch any other.

    Args:
        folder: Where the names start.
        contents: Each file, by name. The first is the one that notes the others.
        old: The files there that clvit wrote.
    """
    with files.writing_to(folder), files.holding(folder, wait=True):
        for name in contents:
            if name not in old and (folder / name).exists():
                raise UserError(
                    f"{folder} holds another program's {name}, or one that was changed since "
                    "clvit wrote it. Move it away, or choose another --out."
                )
        if files.is_remote(folder):
            _replace_in_turn(folder, contents, old)
            return
        _settle(folder)  # A killed process may have left links.
        try:
            _swap(folder, contents, old)
        finally:
            _settle(folder)


def _swap(folder: Path, contents: Mapping[str, bytes], old: Collection[str]) -> None:
    swap = folder / _SWAP
    for name, content in contents.items():
        files.write_bytes(_with_parent(swap / "new" / name), content)
    try:
        for name in old:
            _with_parent(swap / "old" / name).hardlink_to((folder / name).resolve())
        _point(swap / "shown", swap / "old", swap)
    except OSError as error:
        if error.errno in files.NO_ROOM:
            raise
        shutil.rmtree(swap)  # This file system has no links, as FAT has none.
        _replace_in_turn(folder, contents, old)
        return
    for name in dict.fromkeys([*contents, *old]):
        _point(_with_parent(folder / name), swap / "shown" / name, swap)
    _point(swap / "shown", swap / "new", swap)


def _settle(folder: Path) -> None:
    """Turns each link into the file that it shows. That ends a swap, or takes it back."""
    swap = folder / _SWAP
    if not files.is_real_folder(swap):
        return
    sides = (swap / "old", swap / "new")
    for name in sorted({path.relative_to(side) for side in sides for path in side.rglob("*")}):
        link, shown = folder / name, swap / "shown" / name
        if link.is_symlink() and _SWAP in link.readlink().parts:
            if shown.exists():
                shown.replace(link)
            else:
                link.unlink()
    shutil.rmtree(swap)


def _point(link: Path, target: Path, swap: Path) -> None:
    """Makes `link` a link to `target`, which is in `swap`, in one step."""
    real_target = swap.resolve() / target.relative_to(swap)
    (swap / "link").symlink_to(os.path.relpath(real_target, link.parent.resolve()))
    (swap / "link").replace(link)


def _replace_in_turn(folder: Path, contents: Mapping[str, bytes], old: Collection[str]) -> None:
    """Without links, a stop can leave a set that lacks files, but never one that mixes two."""
    first = next(iter(contents))
    for name in old:
        if name != first:  # It stays until it is replaced, since it vouches for the others.
            (folder / name).unlink(missing_ok=True)
    for name, content in contents.items():
        files.write_bytes(_with_parent(folder / name), content)


def _with_parent(path: Path) -> Path:
    if not files.is_remote(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    return path
