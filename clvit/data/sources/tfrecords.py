"""Copies a tfds data set from TFRecord, which has no random access, to ArrayRecord."""

import logging
import struct
from collections.abc import Iterator
from pathlib import Path

import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from etils import epath
from tqdm import tqdm

from clvit.errors import UserError

log = logging.getLogger(__name__)

# A record is its length, a checksum of the length, the data and a checksum of the data.
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4


def convert(source: str, target: Path) -> None:
    """Writes the data set in the folder `source` to `target`, record for record."""
    info = tfds.builder_from_directory(source).info
    log.info("Converting %s for random access. This happens once.", source)
    target.mkdir()
    shards = [
        (epath.Path(path), length)
        for split in info.splits.values()
        for path, length in zip(split.filepaths, split.shard_lengths, strict=True)
    ]
    for path, length in tqdm(shards, unit="shard", disable=None, leave=False):
        name = path.name.replace(".tfrecord", ".array_record")
        writer = ArrayRecordWriter(str(target / name), "group_size:1")
        copied = 0
        for record in _whole_records(path):
            writer.write(record)
            copied += 1
        writer.close()
        if copied != length:
            raise UserError(
                f"{path} holds {copied} of its {length} records. Restore or prepare it again."
            )
    info.set_file_format("array_record", override=True, override_if_initialized=True)
    info.write_to_directory(target)


def _whole_records(path: epath.Path) -> Iterator[bytes]:
    if not path.exists():
        return
    with path.open("rb") as file:
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            record = file.read(_HEADER.unpack(header)[0])
            if len(file.read(_FOOTER_BYTES)) == _FOOTER_BYTES:
                yield record
