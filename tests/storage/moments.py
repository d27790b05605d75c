"""Everything that a kill could leave of a folder, from one unbroken run of a command.

The folder is copied before and after each call that changes a file. Unlike an exception raised
there, a copy shows the folder before any `finally` has tidied it.
"""

import builtins
import contextlib
import io
import os
import threading
from pathlib import Path

import pytest

_CALLS = ("link", "mkdir", "open", "remove", "rename", "replace", "rmdir", "symlink", "unlink")
_open = io.open


def content(folder, inside=""):
    """Returns each file's bytes, each link's target and None for each folder, by name."""
    found = {}
    # TensorStore's threads are not stopped meanwhile, so a file may vanish.
    with contextlib.suppress(FileNotFoundError):
        for entry in [*os.scandir(folder)]:
            name = inside + entry.name
            with contextlib.suppress(FileNotFoundError):
                if entry.is_symlink():
                    found[name] = Path(entry).readlink()
                elif entry.is_dir():
                    found |= {name: None} | content(entry.path, f"{name}/")
                else:
                    with _open(entry.path, "rb", buffering=0) as file:
                        found[name] = file.read()
    return found


def rebuilt(moment, folder):
    folder.mkdir(parents=True)
    for name, own in sorted(moment.items()):
        if own is None:
            (folder / name).mkdir()
        elif isinstance(own, Path):
            (folder / name).symlink_to(own)
        else:
            (folder / name).write_bytes(own)
    return folder


@contextlib.contextmanager
def watching(folder):
    """Yields a list that gains each new `content` of `folder`."""
    moments, turn = [content(folder)], threading.RLock()

    def watched(call, is_open):
        def wrapper(*arguments, **options):
            if is_open and not {*"wax+"} & {*options.get("mode", (*arguments, "r")[1])}:
                return call(*arguments, **options)
            with turn:
                look()
                result = call(*arguments, **options)
                look()
                return result

        return wrapper

    def look():
        if (now := content(folder)) != moments[-1]:
            moments.append(now)

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [(io, "open"), (builtins, "open"), *((os, name) for name in _CALLS)]:
            patch.setattr(owner, name, watched(getattr(owner, name), owner is not os))
        yield moments
    look()


def outside_checkpoints(moments):
    """Keeps one of each stretch of moments that differ only inside Orbax's folders."""

    def outline(moment):
        return {name: own for name, own in moment.items() if "checkpoints/" not in name}

    return [
        now for k, now in enumerate(moments) if not k or outline(now) != outline(moments[k - 1])
    ]
