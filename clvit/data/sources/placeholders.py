"""The names of the folders that `predict --sort-into` and `discover` make."""

import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator

UNKNOWN = "_unknown"

_LONGEST_NAME = 200  # Bytes. File systems allow 255, and a number and an ending follow.
# What Windows or a path would read otherwise, and a start that would hide the folder.
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$')


def group_name(number: int, count: int) -> str:
    """Names one of `count` groups, counted from 1, so that the names sort as the numbers do."""
    return f"group-{number:0{max(2, len(str(count)))}}"


def is_placeholder(name: str) -> bool:
    """Whether `name` stands for images that have no class yet."""
    return name == UNKNOWN or bool(re.fullmatch(r"group-\d{2,}", name))


def folder_names(classes: Iterable[str]) -> dict[str, str]:
    """Returns each class's folder, and that of no class. They differ whatever a disk ignores.

    >>> folder_names(["cat", "Cat", "AC/DC", ".."])
    {'': '_unknown', 'cat': 'cat', 'Cat': 'Cat-2', 'AC/DC': 'AC%2FDC', '..': '%2E%2E'}
    """
    found, taken = {"": UNKNOWN}, {UNKNOWN}
    for name in classes:
        safe = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", name)
        found[name] = next(one for one in numbered(safe) if _folded(one) not in taken)
        taken.add(_folded(found[name]))
    return found


def numbered(stem: str, ending: str = "") -> Iterator[str]:
    """Yields a file's name, cut to a length that every disk takes, and then it with 2, 3..."""
    if len(os.fsencode(stem)) > _LONGEST_NAME:
        stem = os.fsencode(stem)[:_LONGEST_NAME].decode(errors="ignore")
    return (f"{stem}{f'-{k}' if k > 1 else ''}{ending}" for k in itertools.count(1))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
