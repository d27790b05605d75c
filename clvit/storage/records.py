"""A record as bytes. It carries its own digest, so that no damage to it goes unnoticed."""

import hashlib
import json
from pathlib import Path
from typing import Any

from clvit.errors import UserError
from clvit.storage import files, format_1_integrity

FORMAT = 3

Json = dict[str, Any]


class Damaged(UserError):
    """A commit cannot be read back as it was written."""


def encode(record: Json) -> bytes:
    """Returns the content of a record's file."""
    as_read = json.loads(json.dumps(record))
    return files.as_json_bytes(as_read | {"sha256": commit_of(as_read)}, indent=None)


def decode(content: bytes, path: Path) -> Json:
    """Returns the record, if it is whole and this release can read it. `path` is for messages."""
    try:
        record = json.loads(content)
        version = int(record["format"])
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise Damaged(f"{path} is damaged: it is cut short, or is not a record.") from error
    if version > FORMAT:
        raise UserError(
            f"{path} was written by a newer clvit, in format {version}; this one reads up to "
            f"{FORMAT}. Upgrade clvit to open it."
        )
    if version == 1 and "sha256" not in record:
        if fault := format_1_integrity.fault(record, path.parent):
            raise Damaged(f"{path} is damaged: {fault}.")
    elif record.pop("sha256", None) != commit_of(record):
        raise Damaged(f"{path} is damaged: it has changed since it was written.")
    return record


def checkpoints_of(record: Json) -> set[str]:
    """Returns the names of the checkpoints that hold the record's arrays."""
    return {name for keys in record["arrays"].values() for name, _ in keys.values()}


def commit_of(record: Json) -> str:
    """Returns the digest that tells this commit from every other."""
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
