"""Saves a run in the background, and restores its latest undamaged save."""

import copy
import dataclasses
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from clvit.errors import UserError
from clvit.storage import migrations, store
from clvit.training import devices
from clvit.training.phase import State

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Record:
    """A run's position and its measurements so far.

    Attributes:
        task: The number of finished tasks.
        stage: The name of the stage to resume at, or "" to start the task from its beginning.
        step: The number of finished steps of that stage.
        origin: Digests of the data and the starting weights, and the normalisation.
        scores: After each task, each head's "correct" answers by task, and its "top5" in all.
        confusion: The latest `Score.confusion` of the run's own head.
        losses: The loss terms at intervals through every phase.
        first_step: The loss and the gradient's norm at the run's first step.
        code_sha256: The digest of the code that last worked on it.
        resumes: How many times the run has resumed from a save.
        seconds: Time spent on the work that was kept.
        fused_attention: Whether cuDNN's attention passed its trial when the run began.
    """

    task: int = 0
    stage: str = ""
    step: int = 0
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)
    scores: list[dict[str, dict[str, Any]]] = dataclasses.field(default_factory=list)
    confusion: list[list[int]] = dataclasses.field(default_factory=list)
    losses: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    first_step: dict[str, float] = dataclasses.field(default_factory=dict)
    code_sha256: str = ""
    resumes: int = 0
    seconds: float = 0.0
    fused_attention: bool = False


class Checkpoints:
    """The saved state of one workdir. Of several hosts, all read it and the first writes it.

    Attributes:
        restored_model: The "model" entry of the save that `restore` returned, if it had one.
    """

    def __init__(self, workdir: Path):
        self.restored_model: dict[str, Any] | None = None
        self._store = store.Store(workdir)
        self._writer = ThreadPoolExecutor(1)
        self._under_way: Future[None] | None = None

    def restore(self) -> tuple[Record, State] | None:
        """Returns the latest save, or the previous one if that is damaged, or None."""
        try:
            return self._restore(store.RECORD)
        except store.Damaged as damage:
            try:
                earlier = self._restore(store.PREVIOUS)
            except store.Damaged:
                earlier = None
            if not earlier:
                raise UserError(
                    f"{damage}\nThere is no earlier undamaged save. "
                    "Restore a backup, or choose a new --workdir."
                ) from damage
            log.warning("%s The run resumes from the previous save.", damage)
            return earlier

    def save(self, record: Record, state: State, **notes: Any) -> None:
        """Waits for the previous save, and starts another. The next `wait` raises its errors."""
        self.wait()
        if devices.is_first_host():
            # A shallow copy is enough, because the record's lists are only appended to.
            run = {name: copy.copy(value) for name, value in vars(record).items()}
            self._under_way = self._writer.submit(self._store.commit, {"run": run} | notes, state)

    def wait(self) -> None:
        """Returns when the last save is on the disk."""
        under_way, self._under_way = self._under_way, None
        if under_way:
            under_way.result()

    def _restore(self, name: str) -> tuple[Record, State] | None:
        stored = self._store.record(name)
        self.restored_model = migrations.model(stored) if stored and "model" in stored else None
        return (Record(**stored["run"]), self._store.arrays(stored)) if stored else None
