"""Compiles every program of a run for a GPU, on a machine without one, and estimates its time.

This is a dry run of all tasks, on a sample of the images and on simulated devices. Each program is
compiled for the GPUs when it is first called, and a stub runs in its place.
"""

import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from ml_collections import ConfigDict

from clvit import hardware
from clvit.data import tasks as splits
from clvit.data import threads
from clvit.data.tasks import Task
from clvit.models import networks
from clvit.runs.check import runs
from clvit.runs.check.cards import Card, Compiled, Compiler
from clvit.training import devices
from clvit.training.engine import Training
from clvit.training.loop import steps_between_logs
from clvit.training.phase import Phase, State, stage_names

log = logging.getLogger(__name__)

_SAMPLE_PER_CLASS = 8
_FEWEST_CALLS, _MOST_CALLS, _SECONDS = 4, 24, 5  # Bound the timing of the host's work for a step.


class Refused(Exception):
    """The compiler could not compile a program."""


@dataclasses.dataclass
class _Entry:
    name: str
    compiled: Compiled
    stub: devices.Program
    steps_per_call: int = 1
    calls: float = 0  # Over the whole run. A multi-step program counts once for each step.


@dataclasses.dataclass
class _DryRun:
    """Intercepts a run's programs, compiles each for the target, and adds up estimated times."""

    run: runs.Run
    compiler: Compiler
    card: Card
    keep_hlo: Callable[[str, str], None]
    place: str = ""
    entries: dict[Any, _Entry] = dataclasses.field(default_factory=dict)
    called: list[tuple[_Entry, float]] = dataclasses.field(default_factory=list)
    host_seconds: dict[tuple[int, ...], float] = dataclasses.field(default_factory=dict)
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    resident_bytes: float = 0

    def __call__(self, program: devices.Program, arguments: tuple[PyTree, ...]) -> PyTree:
        # Key a sampler by its output shapes, since pool sizes vary far more in a small sample.
        is_sampler = program.name == "sample"
        shapes = jax.eval_shape(program.mapped, *arguments) if is_sampler else arguments
        leaves, structure = jax.tree.flatten(shapes)
        key = program.function, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        if key not in self.entries:
            self.entries[key] = self._compiled(program, arguments)
        entry, batch = self.entries[key], arguments[-1]
        is_pass = isinstance(batch, dict) and "weight" in batch
        self.called.append((entry, float(np.mean(batch["weight"])) if is_pass else 0))
        results = entry.stub.mapped(*arguments)
        if isinstance(results, dict) and "weight" in results and is_pass:
            return results | {"weight": batch["weight"]}  # Keep the real padding weights.
        return results

    def _compiled(self, program: devices.Program, arguments: tuple[PyTree, ...]) -> _Entry:
        name, start = f"{self.place}: {program.name}", time.monotonic()
        log.info("Compiling %s.", name)
        try:
            compiled, results, hlo = self.compiler.compile(program, arguments)
        except jax.errors.JaxRuntimeError as error:
            raise Refused(f"{name}: {error}") from error
        self._spend("compiling", time.monotonic() - start)
        self.keep_hlo(name, hlo)
        return _Entry(name, compiled, stub(program, results))

    def task(self, task: Task, seen: list[Task], stages: list[Any], state: State) -> State:
        """Takes the sample through a task's stages and its evaluation."""
        whole = self.run.tasks[task.index]
        scale = len(whole.train) / len(task.train)
        in_full = self.run.phases[task.index]
        for name, stage in zip(stage_names(stages), stages, strict=True):
            self.place = f"task {task.index + 1}, {name}"
            if isinstance(stage, Phase):
                state = self._phase(stage, in_full.get(stage.name, stage), task.index, state)
            else:
                state = stage(state)
                self._count_passes("other stages", scale)
        self.place = f"task {task.index + 1}, evaluate"
        self.run.score(state, seen)
        self._count_passes("evaluation", len(whole.test) / len(task.test))
        return state

    def _phase(self, phase: Phase, full: Phase, task: int, state: State) -> State:
        scale = full.sampling.epoch_size / phase.sampling.epoch_size
        room = self.run.config.data.device_memory_fraction * self.card.memory_bytes
        engine = runs.for_sample(self.run.engine, scale, room)
        # Take as many steps on the sample as the whole pool would get.
        phase = dataclasses.replace(phase, sampling=full.sampling, schedule=full.schedule)
        training = dataclasses.replace(engine.start(phase, task, state), workers=0)
        self._count_passes("other stages", scale)
        next(training.steps())
        *feeding, step = programs = [entry for entry, _ in self.called]
        if training.resident:
            self.resident_bytes = max(self.resident_bytes, training.resident.nbytes * scale)
            for entry in programs:
                entry.steps_per_call = training.resident.length
        if (key := tuple(map(id, programs))) not in self.host_seconds:
            is_over = training.step == full.sampling.steps
            self.host_seconds[key] = host_seconds_per_step(
                engine.start(phase, task, state) if is_over else training
            )
        self.called.clear()
        on_device = self._seconds(step) + sum(self._seconds(e) / e.steps_per_call for e in feeding)
        cores = 1 if training.resident or not engine.workers else threads.cores()
        step.calls += full.sampling.steps
        self._spend(
            phase.name, full.sampling.steps * max(on_device, self.host_seconds[key] / cores)
        )
        return state | {phase.result: training.params()}

    def _count_passes(self, part: str, scale: float) -> None:
        """Adds the time that the passes since the last call would take over all the images."""
        self._spend(part, scale * sum(filled * self._seconds(one) for one, filled in self.called))
        self.called.clear()

    def _seconds(self, entry: _Entry) -> float:
        card, compiled = self.card, entry.compiled
        return compiled.flops / card.flops_per_second + compiled.kernels * card.seconds_per_kernel

    def _spend(self, part: str, seconds: float) -> None:
        self.seconds[part] = self.seconds.get(part, 0) + seconds


def rehearse(
    config: ConfigDict, card: Card, keep_hlo: Callable[[str, str], None] = lambda name, hlo: None
) -> dict[str, Any]:
    """Does a dry run with one GPU for each simulated device, and returns the JSON results."""
    compiler = Compiler.of(card, jax.device_count())
    config.data.feature_cache_mb = 0  # The stubs' embeddings must never be cached.
    config.fused_attention = False  # Even compiling it needs the cuDNN library.
    with (
        hardware.assuming("gpu"),
        devices.computing(precision := networks.resolve_precision(config.precision), 1),
    ):
        run = runs.open_run(config)
        sample = splits.cached(runs.sample(run, _SAMPLE_PER_CLASS), config.data.cache_mb)
        tasks, state = splits.cut(sample, run.task_sizes), run.first_state()
        with devices.intercepted(dry_run := _DryRun(run, compiler, card, keep_hlo)):
            for task, stages in zip(tasks, run.stages(tasks), strict=True):
                state = dry_run.task(task, tasks[: task.index + 1], stages, state)

    entries = {id(entry): entry for entry in dry_run.entries.values()}
    longest = max(dry_run.host_seconds, key=lambda key: entries[key[-1]].calls, default=None)
    return {
        "precision": precision,
        "programs": [
            {"name": one.name, **one.compiled._asdict(), "steps_per_call": one.steps_per_call}
            for one in entries.values()
        ],
        "resident_bytes": round(dry_run.resident_bytes),
        "host_seconds_per_step": dry_run.host_seconds[longest] if longest else 0.0,
        "seconds": dry_run.seconds,
        "projected_seconds": sum(dry_run.seconds.values()),
        "projection_is_estimate": True,
    }


def stub(program: devices.Program, results: PyTree) -> devices.Program:
    """Returns a program with the same arguments that returns dummy arrays shaped like `results`.

    An argument that is donated comes back unchanged, as the first result.
    """

    def empty(*arguments: PyTree) -> PyTree:
        # The barrier keeps JAX from dropping the arguments, which would make a call cheaper.
        arguments, zero = jax.lax.optimization_barrier((arguments, jnp.float32(0)))
        if program.donate:
            return arguments[0], jax.tree.map(lambda leaf: _filled(leaf, zero), results[1])
        return jax.tree.map(lambda leaf: _filled(leaf, zero), results)

    return devices.Program(empty, program.donate)


def _filled(like: jax.ShapeDtypeStruct, zero: Array) -> Array:
    """Fills floats with values from 0.1 to 1, since stages fit heads to them and divide by them."""
    shape = like.shape[1:]
    if not jnp.issubdtype(like.dtype, jnp.floating):
        return jnp.full(shape, zero, like.dtype)
    ramp = jnp.arange(math.prod(shape), dtype=jnp.float32).reshape(shape) + zero
    return (0.55 + 0.45 * jnp.sin(ramp % 9973 * (ramp % 89))).astype(like.dtype)


def host_seconds_per_step(training: Training) -> float:
    """Returns the host's CPU seconds for one step, when the devices' programs are stubs.

    That is the time to call the devices and read the metrics, plus the time to make the batch on
    one core unless the devices make it.
    """
    interval = steps_between_logs(training.phase)

    def streamed() -> Iterator[int]:  # `steps` would make the batches on other threads.
        for step in range(training.step, training.phase.sampling.steps):
            training.take(training.feed(step))
            yield training.step

    # With the pool on the devices, a call ends only at the end of a block or to log.
    calls = training.steps(interval, call_seconds=math.inf) if training.resident else streamed()
    start, first, deadline = time.thread_time(), training.step, math.inf
    for index, _ in enumerate(itertools.islice(calls, 1 + _MOST_CALLS)):
        if training.step % interval == 0:
            training.read_metrics()
        if index == 0 and training.step < training.phase.sampling.steps:  # That call compiled.
            start, first, deadline = time.thread_time(), training.step, time.monotonic() + _SECONDS
        elif index >= _FEWEST_CALLS and time.monotonic() > deadline:
            break
    return (time.thread_time() - start) / (training.step - first)
