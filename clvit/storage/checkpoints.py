"""Writes, reads and deletes one Orbax checkpoint: a folder of arrays by name.

Orbax sees only local folders. In a bucket it would bring two more clients beside `etils.epath`,
each with its own credentials, and with writes that the others' cached listings miss.

Reading goes straight to TensorStore, in which Orbax keeps the arrays, and so needs no JAX.
"""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from clvit.storage import files
from clvit.storage.records import Damaged

UNFINISHED = ".orbax-checkpoint-tmp"  # Orbax adds it to the folder's name while it writes.
_ORBAX_FILES = re.compile(
    r"_CHECKPOINT_METADATA|_METADATA|_sharding|commit_success\.txt|array_metadatas(/process_\d+)?"
    r"|ocdbt\.process_\d+|(ocdbt\.process_\d+/)?(d|d/[0-9a-f]{32}|manifest\.ocdbt)(\.__lock)?"
)


def write(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    """Makes the checkpoint `folder`."""
    if not files.is_remote(folder):
        _save(folder, arrays)
        return
    with files.scratch_folder() as scratch:
        _save(local := scratch / folder.name, arrays)
        for name in _files_in(local):
            files.write_bytes(folder / name, (local / name).read_bytes())


def read(folder: Path, keys: Collection[str]) -> dict[str, np.ndarray]:
    """Returns those of the arrays that `write` was given."""
    if not files.is_remote(folder):
        return _restored(folder, folder, keys)
    # A bucket that cannot be reached is not damage, and must not send a run back to an older save.
    with files.reading(folder), files.scratch_folder() as scratch:
        local = scratch / folder.name
        for name in _files_in(folder):
            (local / name).parent.mkdir(parents=True, exist_ok=True)
            (local / name).write_bytes((folder / name).read_bytes())
        return _restored(local, folder, keys)


def remove(folder: Path) -> None:
    """Deletes Orbax's files in `folder`, and the folder unless something else was put there."""
    files.remove_matching(folder, _ORBAX_FILES)


def _save(local: Path, arrays: dict[str, np.ndarray]) -> None:
    try:
        _checkpointer().save(local, arrays)
    except ValueError as error:  # TensorStore gives the system's error only as text.
        for number in files.NO_ROOM:
            if os.strerror(number) in str(error):
                raise OSError(number, os.strerror(number), str(local)) from error
        raise
    if (note := local / "commit_success.txt").exists():
        note.write_bytes(b"")  # Orbax needs only the file, into which it writes the absolute path.


def _restored(local: Path, folder: Path, keys: Collection[str]) -> dict[str, np.ndarray]:
    import tensorstore

    database = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{local}/"}}
    try:
        root = tensorstore.KvStore.open(database).result()
        opening = {
            key: tensorstore.open({"driver": "zarr"}, kvstore=root / f"{key}/", read=True)
            for key in keys
        }
        reading = {key: array.result().read() for key, array in opening.items()}
        return {key: values.result() for key, values in reading.items()}
    except ValueError as error:  # TensorStore raises it for whatever goes wrong.
        raise Damaged(f"{folder} is damaged or missing.") from error


def _files_in(folder: Path) -> Iterator[str]:
    for path in files.listing(folder):
        if path.is_dir():
            yield from (f"{path.name}/{name}" for name in _files_in(path))
        else:
            yield path.name


def _checkpointer() -> Any:
    import jax
    import orbax.checkpoint as ocp

    # The arrays are on the host, so no other process of a run takes part or is waited for.
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
