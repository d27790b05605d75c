"""The stored format of workdirs and models: a JSON record, and the Orbax checkpoints that it names.

A commit writes only the arrays that no kept checkpoint holds yet. Replacing the record is what
makes it count, and the commit before it stays whole. See `docs/format.md`.
"""

import contextlib
import hashlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import traverse_util

from clvit import files
from clvit.errors import UserError

FORMAT = 1
RECORD, PREVIOUS = "record.json", "previous.json"

Arrays = dict[str, Any]  # Entries, each a nested dict of arrays on the host.
_Json = dict[str, Any]


class Damaged(UserError):
    """A commit cannot be read back as it was written."""


class Store:
    """The last two commits in one folder. Only the process that has claimed it may write."""

    def __init__(self, folder: Path):
        self._folder, self._root = folder, folder.resolve() / "checkpoints"
        self._current: _Json | None = None
        # Arrays are replaced and never changed in place, so each is digested once.
        self._digests: dict[int, tuple[np.ndarray, str]] = {}

    def record(self, name: str = RECORD) -> _Json | None:
        """Returns `RECORD` or `PREVIOUS`, if it exists."""
        path = self._folder / name
        if not path.exists() and not (self._folder / PREVIOUS).exists():
            return None
        try:
            record = files.read_json(path)
            version = int(record["format"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{path} is damaged ({error}).") from error
        if version > FORMAT:
            raise UserError(
                f"{path} was written by a newer clvit, in format {version}; this one reads up to "
                f"{FORMAT}. Upgrade clvit to open it."
            )
        return record

    def arrays(self, record: _Json, only: Collection[str] | None = None) -> Arrays:
        """Reads and verifies a record's entries, or `only` some. The next commit follows it."""
        places = {name: keys for name, keys in record["arrays"].items() if not only or name in only}
        folders = {folder for keys in places.values() for folder, _ in keys.values()}
        contents = {folder: self._read(folder) for folder in sorted(folders)}
        entries = {}
        for name, keys in places.items():
            for key, (folder, digest) in keys.items():
                if key not in contents[folder] or self._digest(contents[folder][key]) != digest:
                    raise Damaged(f"{self._root / folder} is damaged: its {key} has changed.")
            flat = {key: contents[folder][key] for key, (folder, _) in keys.items()}
            entries[name] = traverse_util.unflatten_dict(flat, sep="/")
        self._current = record
        return entries

    def commit(self, notes: _Json, entries: Arrays) -> None:
        """Makes `notes` and `entries` the newest commit, and deletes what only older ones need."""
        if not self._current:  # Nothing is reused unread, and a damaged commit is just replaced.
            with contextlib.suppress(Damaged):
                if record := self.record():
                    self.arrays(record)
        before = self._current
        number = max(self._numbers(), default=0) + 1
        known = {
            (key, digest): folder
            for keys in (before["arrays"].values() if before else ())
            for key, (folder, digest) in keys.items()
        }
        places: _Json = {}
        flats = {name: _flattened(name, tree) for name, tree in entries.items()}
        try:
            for name, flat in flats.items():
                digests = {key: self._digest(leaf) for key, leaf in flat.items()}
                folder = f"{name}-{number}"
                if new := {key: flat[key] for key in flat if (key, digests[key]) not in known}:
                    _checkpointer().save(self._root / folder, new)
                    known |= {(key, digests[key]): folder for key in new}
                places[name] = {key: [known[key, digests[key]], digests[key]] for key in flat}
            self._replace({"format": FORMAT, **notes, "arrays": places}, before)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            with contextlib.suppress(OSError, UserError):
                self._prune()
            cause = getattr(error, "strerror", None) or str(error).partition(" [")[0]
            raise UserError(
                f"Could not save to {self._folder}: {cause}.\n"
                "The last save is whole. Make room, and repeat the command."
            ) from error
        live = {id(leaf) for flat in flats.values() for leaf in flat.values()}
        self._digests = {key: pair for key, pair in self._digests.items() if key in live}
        self._prune()

    def restore_previous(self) -> None:
        """Swaps the two commits. The newest may be damaged; the other must not be."""
        previous = self.record(PREVIOUS)
        assert previous is not None
        self.arrays(previous)
        newest = None
        with contextlib.suppress(Damaged):
            newest = self.record()
        files.write_json(self._folder / RECORD, previous, indent=None)
        if newest:
            files.write_json(self._folder / PREVIOUS, newest, indent=None)

    def _replace(self, record: _Json, before: _Json | None) -> None:
        if before:
            files.write_json(self._folder / PREVIOUS, before, indent=None)
        files.write_json(self._folder / RECORD, record, indent=None)
        self._current = record

    def _prune(self) -> None:
        records = [self._current]
        for name in (RECORD, PREVIOUS):
            with contextlib.suppress(Damaged):
                records.append(self.record(name))
        needed = {
            folder
            for record in filter(None, records)
            for keys in record["arrays"].values()
            for folder, _ in keys.values()
        }
        for path in self._checkpoints():
            if path.name not in needed:
                files.remove_tree(path)

    def _checkpoints(self) -> list[Path]:
        return (
            [path for path in self._root.iterdir() if path.is_dir()] if self._root.exists() else []
        )

    def _numbers(self) -> list[int]:
        names = " ".join(path.name for path in self._checkpoints())
        return [int(number) for number in re.findall(r"-(\d+)", names)]

    def _digest(self, leaf: np.ndarray) -> str:
        if id(leaf) not in self._digests:
            digest = hashlib.sha256(f"{leaf.dtype}{leaf.shape}".encode())
            digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
            self._digests[id(leaf)] = leaf, digest.hexdigest()[:32]
        return self._digests[id(leaf)][1]

    def _read(self, folder: str) -> dict[str, np.ndarray]:
        try:
            return jax.tree.map(np.asarray, _checkpointer().restore(self._root / folder))
        except Exception as error:  # Orbax's and TensorStore's errors share no narrower base.
            raise Damaged(f"{self._root / folder} is damaged or missing.") from error


def _flattened(name: str, tree: Any) -> dict[str, np.ndarray]:
    flat = traverse_util.flatten_dict(tree, sep="/")
    arrays = {key: np.asarray(leaf) for key, leaf in flat.items()}
    if empty := [key for key, leaf in arrays.items() if not leaf.size]:
        raise TypeError(f"Orbax cannot store the empty array {name}/{empty[0]}. Leave it out.")
    return arrays


def _checkpointer() -> ocp.Checkpointer:
    # The arrays are on the host, so no other process of a run takes part or is waited for.
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
