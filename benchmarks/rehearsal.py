"""Takes a paper-scale config through two tasks on 8 simulated devices, in bfloat16.

python -m benchmarks.rehearsal hc2d_cifar [KEY=VALUE ...]

The model has its full size, and the run has one image a class and a batch of 8. Each step of the
second task is then compiled for the config's own batch, which gives its memory on each device.
"""

import contextlib
import dataclasses
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from clvit import experiment
from clvit.checkup import timing
from clvit.commands import process
from clvit.config import loading
from clvit.training import devices
from clvit.training.engine import Engine, Training
from clvit.training.phase import Phase, State

_DEVICES = 8


class _TwoTasksDone(Exception):
    """The run keeps all its tasks, so that its heads and tokens have their real shapes."""


def main(name: str, *overrides: str) -> None:
    """Prints each phase's memory."""
    process.configure()
    jax.config.update("jax_num_cpu_devices", _DEVICES)
    jax.config.update("jax_platforms", "cpu")
    config = loading.load(name, dict(pair.split("=", 1) for pair in overrides)).config
    epochs = {key: "1" for key in loading.flatten(config) if key.endswith(".epochs")}
    few = {"data.train_per_class": "1", "data.test_per_class": "1", "data.workers": "0"}
    small = {"batch_size": str(_DEVICES), "precision": "bfloat16", "train.warmup_epochs": "0"}
    start, second_task = Engine.start, []

    def watched(engine: Engine, phase: Phase, task: int, state: State, *rest: Any) -> Training:
        if task == 2:
            raise _TwoTasksDone
        if task == 1:
            second_task.append((engine, phase, state))
        return start(engine, phase, task, state, *rest)

    with (
        tempfile.TemporaryDirectory() as workdir,
        mock.patch.object(Engine, "start", watched),
        contextlib.suppress(_TwoTasksDone),
    ):
        experiment.run(loading.overridden(config, epochs | few | small), Path(workdir))
    for engine, phase, state in second_task:
        sampling = dataclasses.replace(phase.sampling, batch_size=config.batch_size)
        with devices.computing("bfloat16", config.micro_batches):
            training = engine.start(dataclasses.replace(phase, sampling=sampling), 1, state)
            gigabytes = (timing.step_bytes(training, training.feed(0)) or 0) / 1e9
        place = f"{name}, {phase.name}, batch {config.batch_size} on {_DEVICES} devices"
        print(f"{place}: {gigabytes:.2f} GB on each.", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
