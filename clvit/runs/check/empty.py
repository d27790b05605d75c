"""Stub programs that compute nothing, so that a run does only the host's work."""

import itertools
import math
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from clvit.training import devices
from clvit.training.engine import Training
from clvit.training.loop import steps_between_logs

_FEWEST_CALLS, _MOST_CALLS, _SECONDS = 4, 24, 5  # Simulated devices can take seconds to copy.


def like(program: devices.Program, results: PyTree) -> devices.Program:
    """Returns a program that takes the same arguments, and gives arrays shaped like `results`.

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
