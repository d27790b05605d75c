"""Saves a run as one JSON record and an Orbax checkpoint for each entry of its state.

An entry is written only when it has changed, so a save inside a phase costs the trained parameters
and their optimiser state, and no more. Replacing the record is what commits a save.
"""

import dataclasses
import functools
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import PyTree

from clvit import files
from clvit.errors import UserError
from clvit.training.phase import State

FORMAT = 1


@dataclasses.dataclass
class Record:
    """Where a run stands, and what it has measured.

    Attributes:
        task: The number of finished tasks.
        stage: The number of finished stages of the next.
        step: The number of finished steps of the next stage.
        origin: Digests of the data and the starting weights, and the normalisation.
        scores: After each task, each head's "correct" answers by task, and its "top5" in all.
        confusion: The latest `Score.confusion` of the run's own head.
        losses: The loss terms at intervals through every phase.
        first_step: The loss and the gradient's norm at the run's first step.
        resumes: How often the run went on from a save.
        seconds: Time spent on the work that was kept.
    """

    task: int = 0
    stage: int = 0
    step: int = 0
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)
    scores: list[dict[str, dict[str, Any]]] = dataclasses.field(default_factory=list)
    confusion: list[list[int]] = dataclasses.field(default_factory=list)
    losses: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    first_step: dict[str, float] = dataclasses.field(default_factory=dict)
    resumes: int = 0
    seconds: float = 0.0


class Checkpoints:
    """The saved state of one workdir."""

    def __init__(self, workdir: Path):
        self._record_path = workdir / "record.json"
        self._root = workdir.absolute() / "checkpoints"
        self._saves = 0
        self._on_disk: dict[str, PyTree] = {}  # By folder name.

    def restore(self) -> tuple[Record, State] | None:
        """Returns the last save, if there is one."""
        if not self._record_path.exists():
            return None
        stored = files.read_json(self._record_path)
        if stored["format"] > FORMAT:
            raise UserError(
                f"{self._record_path} was written by a newer clvit. Upgrade to open it."
            )
        self._saves = stored["saves"]
        self._on_disk = {folder: self._read(folder) for folder in set(stored["entries"].values())}
        state = {name: self._on_disk[folder] for name, folder in stored["entries"].items()}
        return Record(**stored["run"]), state

    def save(self, record: Record, state: State) -> None:
        """Writes what is new, commits it, and deletes what is no longer needed."""
        self._saves += 1
        entries = {name: self._folder_of(name, value) for name, value in state.items()}
        stored = {"format": FORMAT, "saves": self._saves, "entries": entries}
        files.write_json(self._record_path, stored | {"run": dataclasses.asdict(record)})
        self._on_disk = {folder: self._on_disk[folder] for folder in entries.values()}
        for path in self._root.iterdir():
            if path.is_dir() and path.name not in self._on_disk:
                shutil.rmtree(path)

    def _folder_of(self, name: str, value: PyTree) -> str:
        for folder, written in self._on_disk.items():
            if written is value:
                return folder
        folder = f"{name}-{self._saves}"
        _checkpointer().save(self._root / folder, value, force=True)
        _checkpointer().wait_until_finished()
        self._on_disk[folder] = value
        return folder

    def _read(self, folder: str) -> PyTree:
        return jax.tree.map(np.asarray, _checkpointer().restore(self._root / folder))


@functools.cache
def _checkpointer() -> ocp.StandardCheckpointer:
    return ocp.StandardCheckpointer()
