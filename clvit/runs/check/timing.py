"""Times a run's first two tasks on a sample of their images, and projects the whole run."""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
import time
from typing import Any

import jax
from ml_collections import ConfigDict

from clvit.data import tasks as splits
from clvit.data import workers
from clvit.data.examples import Dataset
from clvit.runs.check import cards, runs
from clvit.training.engine import Engine, Training
from clvit.training.phase import Phase, State


class Clock:
    """A clock that stops while JAX traces or compiles. It works only inside its `with` block."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []

    def __enter__(self) -> "Clock":
        jax.monitoring.register_event_time_span_listener(self._note)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._note)

    def __call__(self) -> float:
        return time.perf_counter() - self.compiling()

    def compiling(self) -> float:
        """Returns the seconds spent tracing and compiling so far."""
        return sum(end - start for start, end in self._spans)

    def _note(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            # Drop nested spans: this one includes the tracing of the functions that it calls.
            while self._spans and self._spans[-1][0] >= start_time:
                self._spans.pop()
            self._spans.append((start_time, end_time))


log = logging.getLogger(__name__)

WINDOW_SECONDS = 3.0  # For how long a phase's steps are timed.
_SAMPLE_BATCHES = 8  # A task's sample has at least this many batches of images.
_SAMPLE_IMAGES = 1000  # Its minimum size for small images, where fixed costs would dominate.


@dataclasses.dataclass(frozen=True)
class PhaseCost:
    """The measured costs of one kind of phase.

    Attributes:
        step_seconds: The time of one step, including any wait for its batch.
        compute_seconds: The time of one step on a batch that is already loaded.
        input_seconds: The time for one core to make a batch.
        start_seconds: The time to start and end the phase, with its frozen pass and its workers.
        device_bytes: The memory that the compiled step needs on each device.
    """

    step_seconds: float
    compute_seconds: float
    input_seconds: float
    start_seconds: float
    device_bytes: int


@dataclasses.dataclass(frozen=True)
class Projection:
    """The projected time of the whole run.

    Attributes:
        seconds: The time for each activity.
        phases: The costs of each kind of phase, and its number of "steps" in the whole run.
        is_whole: False if time ran out. Untimed phases are then assumed as slow as the slowest.
    """

    seconds: dict[str, float]
    phases: dict[str, dict[str, Any]]
    is_whole: bool


@dataclasses.dataclass
class _Costs:
    """A task's costs, scaled to its full size."""

    paces: dict[str, PhaseCost] = dataclasses.field(default_factory=dict)
    other_stages: float = 0.0
    each_test_image: float = 0.0


def project(config: ConfigDict, limit_seconds: float) -> Projection:
    """Projects the run's time. It starts no new stage after about `limit_seconds`."""
    run = runs.open_run(config)
    deadline = time.monotonic() + limit_seconds
    with Clock() as clock:
        start, sample = clock(), _sample(run, config)
        share = _size(sample) / _size(run.dataset)
        sample = splits.cached(sample, config.data.cache_mb * share)
        loading = (clock() - start) / share if config.data.cache_mb else 0.0
        costs, state, is_whole = _time_first_tasks(run, sample, clock, deadline)
        start = clock()
        runs.save(state)
        saving, compiling = clock() - start, clock.compiling()

    seconds: dict[str, float] = collections.defaultdict(float)
    steps = collections.Counter[str]()
    paces = {name: pace for task in costs for name, pace in task.paces.items()}
    scored = 0
    for task, phases in zip(run.tasks, run.phases, strict=True):
        own = costs[min(task.index, len(costs) - 1)]
        for name, phase in phases.items():
            slowest = max(paces.values(), key=lambda pace: pace.step_seconds)
            pace = own.paces.get(name) or paces.get(name, slowest)
            seconds[name] += pace.start_seconds + pace.step_seconds * phase.sampling.steps
            steps[name] += phase.sampling.steps
        scored = len(task.test) + (0 if run.scores_once else scored)
        seconds["other stages"] += own.other_stages
        seconds["evaluation"] += own.each_test_image * scored
    timed_saves = sum(seconds.values()) / max(config.checkpoint_seconds, saving)
    parts = {"saving": saving * (len(run.tasks) + timed_saves), "loading": loading}
    return Projection(
        {**seconds, **parts, "compiling": compiling},
        {name: {"steps": steps[name]} | dataclasses.asdict(pace) for name, pace in paces.items()},
        is_whole,
    )


def _sample(run: runs.Run, config: ConfigDict) -> Dataset:
    images = _SAMPLE_BATCHES * config.batch_size
    images = images if config.model.image_size > 64 else max(images, _SAMPLE_IMAGES)
    return runs.sample(run, math.ceil(images / min(filter(None, run.task_sizes[:2]))))


def _size(dataset: Dataset) -> int:
    return len(dataset.train) + len(dataset.test)


def _time_first_tasks(
    run: runs.Run, sample: Dataset, clock: Clock, deadline: float
) -> tuple[list[_Costs], State, bool]:
    """Times two tasks, or more if later ones have new phases. The flag is False if time ran out."""
    tasks, state = splits.cut(sample, run.task_sizes), run.first_state()
    costs: list[_Costs] = []
    paces: dict[str, PhaseCost] = {}
    for task, stages in zip(tasks, run.stages(tasks), strict=True):
        if task.index > 1 and all(name in paces for phases in run.phases for name in phases):
            break
        log.info("Timing task %d.", task.index + 1)
        costs.append(own := _Costs())
        scale = len(run.tasks[task.index].train) / len(task.train)
        for stage in stages:
            # The next stage may pass over the sample, at about a third of a step per batch.
            slowest = max((pace.step_seconds for pace in paces.values()), default=0)
            if paces and time.monotonic() + slowest * _SAMPLE_BATCHES / 3 > deadline:
                return costs, state, False
            if isinstance(stage, Phase):
                full = run.phases[task.index].get(stage.name, stage)
                pace, params = _time_phase(run.engine, stage, full, task.index, state, clock)
                paces[stage.name] = own.paces[stage.name] = pace
                state = state | {stage.result: params}
            else:
                start, state = clock(), stage(state)
                own.other_stages += (clock() - start) * scale
        start, seen = clock(), tasks[: task.index + 1]
        run.score(state, seen)
        scored = len(task.test) if run.scores_once else sum(len(one.test) for one in seen)
        own.each_test_image = (clock() - start) / scored
    return costs, state, True


def _time_phase(
    engine: Engine, phase: Phase, full: Phase, task: int, state: State, clock: Clock
) -> tuple[PhaseCost, Any]:
    """Times the first steps of `phase`, the sample's version of `full`. Also returns its params."""
    # Match the full phase's steps and size, which decide the workers and the token cache.
    epochs = math.ceil(max(full.sampling.steps, 200) / phase.sampling.steps_per_epoch)
    scale = full.sampling.epoch_size / phase.sampling.epoch_size
    engine = runs.for_sample(engine, scale, engine.uploads.most_bytes)
    phase = dataclasses.replace(
        phase,
        sampling=dataclasses.replace(phase.sampling, epochs=epochs),
        schedule=functools.partial(_capped, phase),
    )
    start, training = clock(), engine.start(phase, task, state)
    is_prepared = training.feed.table is not None or training.resident
    starting = (clock() - start) * (scale if is_prepared else 1)

    with contextlib.closing(training.steps()) as steps:
        warm = workers.TRIAL_STEPS + 2  # By then any workers have delivered.
        warming, warm_steps = _take(training, steps, clock, 3 * WINDOW_SECONDS, warm)
        seconds, count = _take(training, steps, clock, WINDOW_SECONDS)
    step = compute = seconds / count
    making = 0.0
    if not training.resident:
        start, batches = clock(), [training.feed(index) for index in range(2)]
        making = (clock() - start) / len(batches)
        again = map(training.take, [batches[0]] * count)
        seconds, count = _take(training, again, clock, WINDOW_SECONDS / 3)
        compute = seconds / count

    start, params = clock(), training.params()
    starting += clock() - start + max(0, warming - warm_steps * step)
    program, arguments = training.next_call()
    needs = cards.device_bytes(program.mapped.lower(*arguments).compile())
    return PhaseCost(step, compute, making, starting, needs), params


def _capped(phase: Phase, epoch: float) -> float:
    return phase.schedule(min(epoch, phase.sampling.epochs))


def _take(
    training: Training, steps: Any, clock: Clock, seconds: float, most: float = math.inf
) -> tuple[float, int]:
    """Makes up to `most` calls in about `seconds`. Returns the time taken and the steps done."""
    start, first = clock(), training.step
    for calls, _ in enumerate(steps, 1):
        if calls == 1:  # The host waits one call late, which would double a slow step's cost.
            training.wait()
        if calls >= most or clock() - start >= seconds:
            break
    training.read_metrics()
    return clock() - start, training.step - first
