"""Keeps a folder's last two commits, and changes them in one step.

1. `PENDING` notes the record that is about to be replaced, and the checkpoints that are ours.
2. The arrays that no kept checkpoint holds yet are written.
3. `RECORD` is replaced. This is the step: the noted record counts as `PREVIOUS` from here on.
4. That is written out, the noted checkpoints that neither record needs go, and so does `PENDING`.

After a kill, the next change begins with the fourth part. A commit that erases notes its own record
in `PENDING`, so that the same single step also puts the earlier versions out of undo's reach.
"""

import collections
import contextlib
import hashlib
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from clvit.errors import UserError
from clvit.storage import checkpoints, files, migrations, records, trees
from clvit.storage.records import FORMAT as FORMAT
from clvit.storage.records import Damaged as Damaged
from clvit.storage.records import Json
from clvit.storage.records import commit_of as commit_of

RECORD, PREVIOUS, PENDING = "record.json", "previous.json", "record.pending.json"

Arrays = dict[str, Any]  # Entries, each a nested dict of arrays on the host.
# What a commit leaves for undo: the commit that it replaces, the one before that, or nothing.
History = Literal["add", "amend", "erase"]


class Store:
    """The last two commits in one folder. Only the process that has claimed it may write."""

    def __init__(self, folder: Path):
        self._folder, self._root = folder, files.resolved(folder) / "checkpoints"
        self._whole: Json = {}  # The "arrays" of the last record that was read or written whole.
        # Arrays are replaced and never changed in place, so each is digested once.
        self._digests: dict[int, tuple[np.ndarray, str]] = {}

    def record(self, name: str = RECORD) -> Json | None:
        """Returns `RECORD` or `PREVIOUS`, if it exists."""
        with files.reading(self._folder):
            if (content := self._content(name)) is not None:
                return records.decode(content, self._folder / name)
            if self._content(PREVIOUS) is not None:
                raise Damaged(f"{self._folder} is damaged: its {RECORD} is missing.")
        return None

    def arrays(self, record: Json, only: Collection[str] | None = None) -> Arrays:
        """Reads and verifies a record's entries, or `only` some. The next commit follows it."""
        only = None if only is None else migrations.stored_names(only)
        places = {
            name: keys for name, keys in record["arrays"].items() if only is None or name in only
        }
        wanted = collections.defaultdict(set)
        for keys in places.values():
            for key, (folder, _) in keys.items():
                wanted[folder].add(key)
        contents = {one: checkpoints.read(self._root / one, wanted[one]) for one in sorted(wanted)}
        entries = {}
        for name, keys in places.items():
            for key, (folder, digest) in keys.items():
                if self._digest(contents[folder][key]) != digest:
                    raise Damaged(f"{self._root / folder} is damaged: its {key} has changed.")
            flat = {key: contents[folder][key] for key, (folder, _) in keys.items()}
            entries[name] = trees.nested(flat)
        if only is None:
            self._whole = record["arrays"]
        return migrations.entries(entries, record)

    def commit(
        self,
        notes: Json,
        entries: Arrays,
        reused: Collection[str] | None = None,
        history: History = "add",
    ) -> None:
        """Makes `notes` and `entries` the newest commit, and deletes what only older ones need.

        A checkpoint stays whole while any array in it is needed. `reused` limits that to some
        entries' checkpoints, so that all other arrays are written afresh.
        """
        newest = self._readable(RECORD)
        if newest and not self._whole:  # Nothing is reused unread.
            with contextlib.suppress(Damaged):
                self.arrays(newest)
        flats = {name: _flattened(name, tree) for name, tree in entries.items()}
        places, new = self._placed(flats, reused)
        content = records.encode({"format": FORMAT, **notes, "arrays": places})
        # A damaged commit is just replaced, and the one before it stays.
        keeps_newest = history == "add" and newest is not None and newest["arrays"] == self._whole
        erases = history == "erase"
        ours = {*new, *(self._checkpoints_of_entries(flats) if erases else ())}
        with self._changing(keeps_newest, ours, content if erases else None):
            for folder, arrays in new.items():
                checkpoints.write(self._root / folder, arrays)
            files.write_bytes(self._folder / RECORD, content)
            self._whole = places
        if erases:
            self.finish()
        live = {id(leaf) for flat in flats.values() for leaf in flat.values()}
        self._digests = {key: pair for key, pair in self._digests.items() if key in live}

    def has_two_versions(self) -> bool:
        """Whether `PREVIOUS` exists and is more than a copy of `RECORD`."""
        return self._content(PREVIOUS) not in (None, self._content(RECORD))

    def restore_previous(self) -> None:
        """Swaps the two commits. The newest may be damaged; the other must not be."""
        previous, content = self.record(PREVIOUS), self._content(PREVIOUS)
        assert previous is not None and content is not None
        self.arrays(previous)
        with self._changing(keeps_newest=True):
            files.write_bytes(self._folder / RECORD, content)

    def finish(self) -> None:
        """Deletes what a killed change left behind, or raises with the place that cannot go."""
        with files.deleting(self._folder):
            if failures := self._settle():
                raise failures[0]

    def erase(self) -> None:
        """Deletes every commit. The caller must know that clvit made the folder for them alone."""
        for name in (PENDING, PREVIOUS, RECORD):
            for path in (self._folder / name, files.partial(self._folder / name)):
                path.unlink(missing_ok=True)
        for path in files.listing(self._root):
            if re.fullmatch(r".+-\d+", path.name.removesuffix(checkpoints.UNFINISHED)):
                checkpoints.remove(path)
        files.remove_if_empty(self._root)

    def _placed(
        self, flats: dict[str, Arrays], reused: Collection[str] | None
    ) -> tuple[Json, dict[str, Arrays]]:
        """Returns each array's checkpoint and digest, and the checkpoints that are to be made."""
        with files.reading(self._folder):
            taken = " ".join([*self._needed(), *(path.name for path in files.listing(self._root))])
        number = max(map(int, re.findall(r"-(\d{1,9})\b", taken)), default=0) + 1
        known = {
            (key, digest): folder
            for keys in self._whole.values()
            for key, (folder, digest) in keys.items()
            if reused is None or folder.rpartition("-")[0] in reused
        }
        places: Json = {name: {} for name in flats}
        new: dict[str, Arrays] = {}
        for name, flat in flats.items():
            for key, leaf in flat.items():
                if (key, digest := self._digest(leaf)) not in known:
                    known[key, digest] = f"{name}-{number}"
                    new.setdefault(known[key, digest], {})[key] = leaf
                places[name][key] = [known[key, digest], digest]
        return places, new

    @contextlib.contextmanager
    def _changing(
        self, keeps_newest: bool, ours: Collection[str] = (), only_version: bytes | None = None
    ) -> Iterator[None]:
        """Surrounds the writing of checkpoints and of `RECORD`.

        Args:
            keeps_newest: Whether the record that is replaced becomes `PREVIOUS`.
            ours: Further checkpoints to delete afterwards, unless a record needs them.
            only_version: The new record, if it is to replace `PREVIOUS` too.
        """
        try:
            self._settle()
            undeleted = (self._pending() or {}).get("checkpoints", ())
            self._note(
                {*self._needed(), *ours, *undeleted},
                outgoing=self._content(RECORD) if keeps_newest else None,
                only_version=only_version,
            )
            yield
        except UserError:
            raise
        except Exception as error:  # TensorStore reports any failure as a ValueError.
            if not (isinstance(error, OSError | ValueError) or files.is_remote(self._folder)):
                raise
            cause = getattr(error, "strerror", None) or str(error).partition(" [")[0]
            fix = "Check the bucket" if files.is_remote(self._folder) else "Make room"
            raise UserError(
                f"Could not save to {self._folder}: {cause}.\n"
                f"The last save is whole. {fix}, and repeat the command."
            ) from error
        finally:
            # Whether the change counts is decided. If tidying fails, the next change tries again.
            with contextlib.suppress(UserError), files.reading(self._folder):
                self._settle()

    def _note(self, ours: Collection[str], **contents: bytes | None) -> None:
        texts = {key: content and content.decode("latin-1") for key, content in contents.items()}
        pending = {"outgoing": None, **texts, "checkpoints": sorted(ours)}
        files.write_json(self._folder / PENDING, pending, indent=None)

    def _settle(self) -> list[OSError]:
        """Ends a pending change. What cannot be deleted stays noted, for the next one to try."""
        if not (pending := self._pending()):
            return []
        if (previous := self._next_previous(pending)) is not None:
            files.write_bytes(self._folder / PREVIOUS, previous)
        unneeded, failures = set(pending["checkpoints"]) - self._needed(), {}
        for path in files.listing(self._root):
            if (name := path.name.removesuffix(checkpoints.UNFINISHED)) in unneeded:
                try:
                    checkpoints.remove(path)
                except OSError as error:
                    failures[name] = error
        files.remove_if_empty(self._root)
        if failures:
            self._note(failures)
        else:
            (self._folder / PENDING).unlink()
        return [*failures.values()]

    def _pending(self) -> Json | None:
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            pending = files.read_json(self._folder / PENDING)
            return pending | {key: pending[key] for key in ("outgoing", "checkpoints")}
        return None

    def _next_previous(self, pending: Json | None) -> bytes | None:
        """Returns what a pending change has made the previous record, if it has come that far."""
        if not pending:
            return None
        newest = self._content(RECORD)
        if only_version := pending.get("only_version"):
            return newest if only_version.encode("latin-1") == newest else None
        outgoing = pending["outgoing"] and pending["outgoing"].encode("latin-1")
        return outgoing if outgoing != newest else None

    def _checkpoints_of_entries(self, entries: Collection[str]) -> set[str]:
        """Finds them by name, since a damaged record no longer says which checkpoints it had."""
        names = {*entries, *(self._readable(RECORD) or {}).get("arrays", ())}
        with files.reading(self._folder):
            found = [p.name.removesuffix(checkpoints.UNFINISHED) for p in files.listing(self._root)]
        return {one for one in found if re.sub(r"-\d+$", "", one) in names}

    def _content(self, name: str) -> bytes | None:
        if name == PREVIOUS and (previous := self._next_previous(self._pending())) is not None:
            return previous
        return files.read_if_there(self._folder / name)

    def _readable(self, name: str) -> Json | None:
        with contextlib.suppress(Damaged):
            return self.record(name)
        return None

    def _needed(self) -> set[str]:
        """Returns the checkpoints that the two records name."""
        kept = filter(None, map(self._readable, (RECORD, PREVIOUS)))
        return {name for record in kept for name in records.checkpoints_of(record)}

    def _digest(self, leaf: np.ndarray) -> str:
        if id(leaf) not in self._digests:
            self._digests[id(leaf)] = leaf, digest_of(leaf)
        return self._digests[id(leaf)][1]


def digest_of(leaf: np.ndarray) -> str:
    """Returns the digest by which a record knows an array."""
    digest = hashlib.sha256(f"{leaf.dtype}{leaf.shape}".encode())
    digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]


def _flattened(name: str, tree: Any) -> dict[str, np.ndarray]:
    arrays = {key: np.asarray(leaf) for key, leaf in trees.flattened(tree).items()}
    if empty := [key for key, leaf in arrays.items() if not leaf.size]:
        raise TypeError(f"Orbax cannot store the empty array {name}/{empty[0]}. Leave it out.")
    return arrays
