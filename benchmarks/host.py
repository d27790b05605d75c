"""The host's work for a training step: python -m benchmarks.host CONFIG DEVICES [KEY=VALUE ...]

It takes the main phase of the second task on simulated devices, with an empty step that has the
real one's arguments. The sampling and the augmentation are the real ones.

On an idle Zen 5, hc2d_cifar takes 0.24 ms a step for one device, and 0.22 ms for eight.
"""

import statistics
import sys

import jax
from jaxtyping import PyTree

from clvit.commands import process
from clvit.config import loading
from clvit.data import tasks as splits
from clvit.runs.check import runs, target
from clvit.training import devices
from clvit.training.phase import Phase

_REPEATS = 3


class _EmptyModel:
    """Empties every program that runs the model."""

    def __init__(self) -> None:
        self._empty: dict[object, devices.Program] = {}

    def __call__(self, program: devices.Program, arguments: tuple[PyTree, ...]) -> PyTree:
        if program.name in ("sample", "finish"):
            return program.mapped(*arguments)
        if program not in self._empty:
            self._empty[program] = target.stub(program, jax.eval_shape(program.mapped, *arguments))
        return self._empty[program].mapped(*arguments)


def main(name: str, count: str, *overrides: str) -> None:
    """Prints the median of three timings."""
    process.configure()
    jax.config.update("jax_num_cpu_devices", int(count))
    jax.config.update("jax_platforms", "cpu")
    values = {"measure.drift": "false"} | dict(pair.split("=", 1) for pair in overrides)
    run = runs.open_run(config := loading.load(name, values).config)
    first, second = splits.cut(splits.cached(run.dataset, config.data.cache_mb), run.task_sizes)[:2]
    state, (before, stages) = run.first_state(), run.stages([first, second])
    main_phase = [getattr(stage, "name", "") for stage in stages].index("train")
    for stage in (*before, *stages[:main_phase]):
        with devices.intercepted(_EmptyModel()):
            if isinstance(stage, Phase):
                state = state | {stage.result: state["params"]}
            else:
                state = stage(state)
    phase = stages[main_phase]
    assert isinstance(phase, Phase)
    with devices.intercepted(_EmptyModel()):
        trainings = (run.engine.start(phase, 1, state) for _ in range(_REPEATS))
        seconds = statistics.median(map(target.host_seconds_per_step, trainings))
    print(f"{name} on {count} device(s): {1e3 * seconds:.3f} ms of the host's time a step.")


if __name__ == "__main__":
    main(*sys.argv[1:])
