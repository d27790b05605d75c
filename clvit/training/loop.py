"""The task loop: each task's stages in turn, with saves along the way."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from clvit.errors import Stopped, UserError
from clvit.training.checkpoints import Checkpoints, Record
from clvit.training.engine import CALL_SECONDS, Engine, Training
from clvit.training.phase import Phase, Stage, State, stage_names
from clvit.training.profiling import Profiler
from clvit.training.progress import Progress
from clvit.training.signals import Signals

_LOGS_PER_PHASE = 20
_MOST_STEPS_BETWEEN_LOGS = 200
_TRAINING = "training"  # The state entry that holds an unfinished phase.


def steps_between_logs(phase: Phase) -> int:
    """Returns how often the phase's metrics are read from the devices."""
    return min(math.ceil(phase.sampling.steps / _LOGS_PER_PHASE), _MOST_STEPS_BETWEEN_LOGS)


@dataclasses.dataclass
class Loop:
    """Runs the remaining tasks from the position in `record`, and keeps `record` up to date.

    Attributes:
        stages: Each task's stages, by the task's index.
        engine: Runs the phases.
        checkpoints: Saves the run. None for work that is cheaper to repeat than to save.
        checkpoint_seconds: The time between saves.
        record: The run's position and measurements.
        log_metrics: Takes the latest metrics by name, and the run's step.
        profiler: Traces a few steps, if it is given.
    """

    stages: Mapping[int, Sequence[Stage]]
    engine: Engine
    checkpoints: Checkpoints | None
    checkpoint_seconds: float
    record: Record
    log_metrics: Callable[[Mapping[str, float], int], None] = lambda metrics, step: None
    profiler: Profiler | None = None
    _signals: Signals = dataclasses.field(default_factory=Signals)
    _last_save: float = dataclasses.field(default_factory=time.monotonic)

    def run(self, state: State, advice: str = "") -> State:
        """Returns the final state. `advice` is shown with the first estimate of the time left."""
        progress = Progress(self._phases()[1], self.record.step, advice)
        with self._signals, contextlib.closing(progress), contextlib.ExitStack() as at_end:
            if self.checkpoints:
                at_end.callback(self.checkpoints.wait)
            if self.profiler:
                at_end.callback(self.profiler.stop)
            while self.record.task in self.stages:
                state = self._finish_task(state, progress)
                progress.task(self._num_tasks() - self.record.task)
        return state

    def _finish_task(self, state: State, progress: Progress) -> State:
        record, stages = self.record, self.stages[self.record.task]
        names = stage_names(stages)
        for index in range(self._stages_done(), len(stages)):
            stage, record.stage = stages[index], names[index]
            if isinstance(stage, Phase):
                state = self._train(stage, state, progress)
            else:
                with self._saving_if_stopped(state):
                    state = stage(state)
            if index + 1 < len(stages):
                record.stage, record.step = names[index + 1], 0
                if (stop := self._signals.received()) or self._save_is_due():
                    self._save(state, stop)
        record.task, record.stage, record.step = record.task + 1, "", 0
        self._save(state, self._signals.received())
        return state

    def _train(self, phase: Phase, state: State, progress: Progress) -> State:
        record, length = self.record, phase.sampling.steps
        saved, rest = state.get(_TRAINING), {k: v for k, v in state.items() if k != _TRAINING}
        with self._saving_if_stopped(state):
            training = self.engine.start(phase, record.task, rest, record.step, saved)
        steps_before = sum(done.sampling.steps for done in self._phases()[0])
        interval = steps_between_logs(phase)
        terms: dict[str, float] = {}
        for step in training.steps(interval, min(CALL_SECONDS, self.checkpoint_seconds)):
            if self.profiler and record.task >= self._profiled_task():
                self.profiler.after_call(training)
            count, record.step = step - record.step, step
            # Hosts exchange signals after every multi-step call, or else every few steps.
            stop = self._signals.received(0 if training.resident else step)
            saving = step < length and (stop or self._save_is_due())
            # Reading the metrics finds a NaN, so it comes before every save.
            if saving or step % interval == 0 or step in (1, length):
                terms = self._log(training, steps_before + step)
            if saving:
                self._save(rest | {_TRAINING: training.save()}, stop)
            place = f"Task {record.task + 1}/{self._num_tasks()}, {phase.name} {step}/{length}"
            progress.step(phase.name, place, terms, count)
        if self.engine.counts_flops:
            before = rest.get("flops", {"total": 0})["total"]
            rest["flops"] = {"total": before + training.flops(record.task)}
        return rest | {phase.result: training.params()}

    def _log(self, training: Training, run_step: int) -> dict[str, float]:
        record, phase, terms = self.record, training.phase, training.read_metrics()
        record.first_step = record.first_step or {key: terms[key] for key in ("loss", "grad_norm")}
        place = {"task": record.task, "phase": phase.name, "step": record.step}
        record.losses.append(place | terms)
        learning_rate = training.learning_rate(record.step - 1)
        logged = terms | {"learning_rate": learning_rate}
        self.log_metrics({f"{phase.name}/{name}": one for name, one in logged.items()}, run_step)
        return terms

    def _profiled_task(self) -> int:
        """Returns the second task that trains, if any. The first has no teacher and no replay."""
        trained = [
            task for task, own in self.stages.items() if any(isinstance(s, Phase) for s in own)
        ]
        return trained[:2][-1]

    def _num_tasks(self) -> int:
        return max(self.stages) + 1

    def _stages_done(self) -> int:
        """Returns how many stages of the task under way have finished."""
        record = self.record
        if not record.stage:
            return 0
        if record.stage not in (names := stage_names(self.stages[record.task])):
            raise UserError(
                f"The run stopped at the stage {record.stage!r}, which its learner no longer has: "
                f"it has {', '.join(names)}.\nRestore the learner, or choose a new --workdir."
            )
        return names.index(record.stage)

    def _phases(self) -> tuple[list[Phase], list[Phase]]:
        """Returns the finished phases and the others."""
        place = self.record.task, self._stages_done()
        phases = [
            ((task, index) < place, stage)
            for task, stages in self.stages.items()
            for index, stage in enumerate(stages)
            if isinstance(stage, Phase)
        ]
        done = [phase for is_done, phase in phases if is_done]
        return done, [phase for is_done, phase in phases if not is_done]

    @contextlib.contextmanager
    def _saving_if_stopped(self, state: State) -> Iterator[None]:
        """Lets a signal interrupt the block, and then saves `state`, the state before the block."""
        try:
            with self._signals.abandonable():
                yield
        except Stopped as stopped:
            self._save(state, stopped.signal)

    def _save_is_due(self) -> bool:
        return time.monotonic() - self._last_save >= self.checkpoint_seconds

    def _save(self, state: State, stop: int = 0) -> None:
        """Starts a save. Then, if `stop` is a signal's number, ends the run."""
        if self.checkpoints:
            self.checkpoints.wait()
            now = time.monotonic()
            self.record.seconds, self._last_save = self.record.seconds + now - self._last_save, now
            self.checkpoints.save(self.record, state)
        if stop:
            raise Stopped(stop)
