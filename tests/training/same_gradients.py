"""Checks each phase's first step on 1, 2, 4 and 8 devices, and in micro-batches.

It needs a process of its own with 8 devices: `test_devices.py` starts one for each config.
"""

import dataclasses
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax

from clvit.runs import experiment
from clvit.training import devices
from clvit.training.engine import Engine
from tests.helpers import tiny_config


def keep_gradients(rate):
    """An optimiser whose state is the last gradient, and the masked one where there is one."""

    def update(grads, state, params, masked_grads=None, **_):
        masked = {path: leaf for path, leaf in (masked_grads or {}).items() if leaf is not None}
        return optax.tree.zeros_like(grads), (grads, grads | masked)

    return optax.GradientTransformationExtraArgs(lambda params: (params, params), update)


def using(count):
    some = jax.devices()[:count]
    devices._sharding.cache_clear()
    return mock.patch.multiple(
        jax,
        device_count=lambda: count,
        local_device_count=lambda: count,
        local_devices=lambda: some,
    )


def first_step(engine, phase, task, state):
    training = engine.start(dataclasses.replace(phase, optimizer=keep_gradients), task, state)
    next(training.steps())
    return training.read_metrics(), devices.unreplicate(training.carry.optimizer_state)


def main(spec, *overrides):
    with (
        using(1),
        mock.patch.object(Engine, "start", autospec=True, side_effect=Engine.start) as start,
        tempfile.TemporaryDirectory() as workdir,
    ):
        experiment.run(tiny_config(*overrides, spec=spec), Path(workdir))
    for engine, phase, task, state, *_ in (call.args for call in start.call_args_list):
        if task != 1:
            continue
        outcomes = []
        for count, micro_batches in ((1, 1), (2, 3), (4, 1), (8, 1)):
            with using(count):
                own = dataclasses.replace(engine, micro_batches=micro_batches, _tables={})
                outcomes.append(jax.tree.leaves(first_step(own, phase, task, state)))
        for outcome in outcomes[1:]:
            for ours, expected in zip(outcome, outcomes[0], strict=True):
                np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-5)
        print(phase.name)


if __name__ == "__main__":
    main(*sys.argv[1:])
