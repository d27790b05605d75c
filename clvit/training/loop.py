"""The task loop: each task's stages, then evaluation, with saves along the way."""

import dataclasses
import logging
import math
import time
from collections.abc import Sequence

from tensorboardX import SummaryWriter

from clvit.data.tasks import Task
from clvit.training.checkpoints import Checkpoints, Record
from clvit.training.engine import Engine, Training
from clvit.training.evaluation import Evaluator
from clvit.training.phase import Phase, Stage, State
from clvit.training.progress import Progress

log = logging.getLogger(__name__)

_LOGS_PER_PHASE = 20
_MOST_STEPS_BETWEEN_LOGS = 200
_TRAINING = "training"  # The state entry that holds a phase under way.


@dataclasses.dataclass
class Loop:
    """Takes a run from where `record` stands to its end, and keeps `record` up to date."""

    tasks: Sequence[Task]
    stages: Sequence[Sequence[Stage]]  # For each task.
    engine: Engine
    evaluator: Evaluator
    head: str  # The one whose accuracy is shown.
    checkpoints: Checkpoints
    checkpoint_seconds: float
    writer: SummaryWriter
    record: Record
    _last_save: float = dataclasses.field(default_factory=time.monotonic)

    def run(self, state: State, advice: str = "") -> State:
        """Returns the final state. `advice` is shown with the first estimate of the time left."""
        record = self.record
        progress = Progress(self._phases()[1], record.step, advice)
        try:
            for task in self.tasks[record.task :]:
                for stage in self.stages[task.index][record.stage :]:
                    if isinstance(stage, Phase):
                        state = self._train(stage, state, progress)
                    else:
                        state = stage(state)
                    record.stage, record.step = record.stage + 1, 0
                    if self._save_is_due():
                        self._save(state)
                self._evaluate(task, state)
                record.task, record.stage = task.index + 1, 0
                self._save(state)
        finally:
            progress.close()
        return state

    def _train(self, phase: Phase, state: State, progress: Progress) -> State:
        record, length = self.record, phase.sampling.steps
        saved = state.get(_TRAINING)
        state = {name: value for name, value in state.items() if name != _TRAINING}
        training = self.engine.start(phase, record.task, state, record.step, saved)
        steps_before = sum(done.sampling.steps for done in self._phases()[0])
        interval = min(math.ceil(length / _LOGS_PER_PHASE), _MOST_STEPS_BETWEEN_LOGS)
        terms: dict[str, float] = {}
        for step in training.steps():
            record.step = step
            saving = step < length and self._save_is_due()
            # Reading the metrics finds a NaN, so it comes before every save.
            if saving or step % interval == 0 or step in (1, length):
                terms = self._log(training, steps_before + step)
            if saving:
                self._save(state | {_TRAINING: training.save()})
            place = f"Task {record.task + 1}/{len(self.tasks)}, {phase.name} {step}/{length}"
            progress.step(phase.name, place, terms)
        return state | {phase.result: training.params()}

    def _log(self, training: Training, run_step: int) -> dict[str, float]:
        record, phase, terms = self.record, training.phase, training.read_metrics()
        record.first_step = record.first_step or {key: terms[key] for key in ("loss", "grad_norm")}
        record.losses.append(
            {"task": record.task, "phase": phase.name, "step": record.step} | terms
        )
        rate = phase.schedule((record.step - 1) / phase.sampling.steps_per_epoch)
        for name, value in (terms | {"learning_rate": rate}).items():
            self.writer.add_scalar(f"{phase.name}/{name}", value, run_step)
        return terms

    def _evaluate(self, task: Task, state: State) -> None:
        seen = self.tasks[: task.index + 1]
        scores = self.evaluator.score(state, seen)
        self.record.scores.append(
            {name: {"correct": score.correct, "top5": score.top5} for name, score in scores.items()}
        )
        self.record.confusion = scores[self.head].confusion
        accuracy = 100 * sum(scores[self.head].correct) / sum(len(each.test) for each in seen)
        self.writer.add_scalar("evaluation/accuracy", accuracy, len(seen))
        log.info(
            "After task %d/%d: %.1f%% on %d classes.",
            len(seen),
            len(self.tasks),
            accuracy,
            task.classes.stop,
        )

    def _phases(self) -> tuple[list[Phase], list[Phase]]:
        """Returns the finished phases and the others."""
        done: list[Phase] = []
        ahead: list[Phase] = []
        for task, stages in enumerate(self.stages):
            for index, stage in enumerate(stages):
                if isinstance(stage, Phase):
                    (
                        done if (task, index) < (self.record.task, self.record.stage) else ahead
                    ).append(stage)
        return done, ahead

    def _save_is_due(self) -> bool:
        return time.monotonic() - self._last_save >= self.checkpoint_seconds

    def _save(self, state: State) -> None:
        started = time.monotonic()
        self.record.seconds += started - self._last_save
        self.checkpoints.save(self.record, state)
        self.writer.flush()
        self._last_save = time.monotonic()
        self.record.seconds += self._last_save - started
