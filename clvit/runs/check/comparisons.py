"""Compares the real training step on all devices with a float32 reference on the CPU."""

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree
from ml_collections import ConfigDict
from PIL import Image

from clvit.data import streams
from clvit.data.augment import autoaugment, crops, operations
from clvit.runs.check import runs, samples
from clvit.training import devices
from clvit.training.device_feeds import DeviceFeed
from clvit.training.engine import Engine, Training
from clvit.training.phase import FlatParams, Gradients, Phase, Scalar, State, Terms
from clvit.training.step import join_params, split_params

# Relative errors. TF32, which GPUs use for float32 by default, would exceed the first.
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1}
_UPDATE_TOLERANCE = 1e-3  # An update is read as a small difference of float32 parameters.
_PIXEL_TOLERANCE = 0.05  # An image's mean error, in grey levels.
_LEARNING_RATE = 1e-2
# The reference runs once, so optimising it would only cost time.
_jit_unoptimised = functools.partial(
    jax.jit, compiler_options={"xla_backend_optimization_level": 0}
)


class Comparison(NamedTuple):
    """One result. `error` is None if the devices gave no finite answer; `note` may say why."""

    name: str
    error: float | None
    tolerance: float
    passed: bool
    note: str = ""


def compare(like: ConfigDict, precision: str) -> Iterator[Comparison]:
    """Compares in float32 and in `precision`, with the compute options of the config `like`."""
    with tempfile.TemporaryDirectory() as folder:
        yield from compare_method("hc2d", functools.partial(samples.hc2d, like), precision)
        arcl = functools.partial(samples.arcl, like, folder=Path(folder))
        yield from compare_method("arcl", arcl, precision)
    yield from _catching_errors("augmentation", _compare_augmentation())


def compare_method(
    method: str, config_in: Callable[[str], ConfigDict], precision: str
) -> Iterator[Comparison]:
    """Compares one step of each phase of the second task, the first that uses the method."""

    def comparisons() -> Iterator[Comparison]:
        by_precision = {name: runs.open_run(config_in(name)) for name in {"float32", precision}}
        for phase, state in _second_task(by_precision["float32"]):
            expected = _on_the_cpu(by_precision["float32"].engine, phase, state)
            for name in sorted(by_precision, reverse=True):
                run, place = by_precision[name], f"{method}/{phase.name}/{name}"
                phases = (one for one in run.stages(run.tasks)[1] if isinstance(one, Phase))
                own = next(one for one in phases if one.name == phase.name)
                step = _compare_step(place, name, run.engine, own, state, expected)
                yield from _catching_errors(place, step)

    return _catching_errors(method, comparisons())


def _second_task(run: runs.Run) -> list[tuple[Phase, State]]:
    """Returns the second task's phases, each with a state to start from.

    Random noise replaces training. It needs no compilation, and makes students and teachers differ.
    """
    rng, found = np.random.default_rng(0), []

    def perturbed(leaf: Any) -> np.ndarray:
        return leaf + 0.05 * rng.standard_normal(leaf.shape, np.float32)

    with jax.default_matmul_precision("highest"):
        state = run.first_state()
        for task, stages in enumerate(run.stages(run.tasks)):
            last = max(index for index, one in enumerate(stages) if isinstance(one, Phase))
            for stage in stages[: last + 1] if task else stages:
                if not isinstance(stage, Phase):
                    state = stage(state)
                    continue
                trained, frozen = split_params(state["params"], stage.trains)
                state = state | {"params": join_params(jax.tree.map(perturbed, trained), frozen)}
                found += [(stage, state)] if task else []
                trained = jax.tree.map(perturbed, trained)
                state = state | {stage.result: join_params(trained, frozen)}
    return found


@contextlib.contextmanager
def _host() -> Iterator[None]:
    with jax.default_device(jax.devices("cpu")[0]), jax.default_matmul_precision("highest"):
        yield


def _on_the_cpu(engine: Engine, phase: Phase, state: State) -> Gradients:
    """Computes the reference gradients on the whole batch, without padding or micro-batches."""
    feed, size = engine.start(phase, 1, state).feed, phase.sampling.batch_size
    batch = dataclasses.replace(feed, share=streams.Share(size, range(size)))(0)
    if isinstance(feed, DeviceFeed):
        with _host():
            batch = _jit_unoptimised(feed.finish)(batch)

    @_jit_unoptimised
    def gradients(trained: FlatParams, frozen: FlatParams, context: PyTree, batch: Any) -> Any:
        def loss(trained: FlatParams, context: PyTree) -> tuple[Scalar, Terms]:
            return phase.loss(join_params(trained, frozen), context, batch)

        return phase.differentiate(loss, trained, context)

    arguments = *split_params(state["params"], phase.trains), phase.context(state), batch
    with _host():
        return jax.device_get(gradients(*jax.device_get(arguments)))


def _compare_step(
    place: str, precision: str, engine: Engine, phase: Phase, state: State, expected: Gradients
) -> Iterator[Comparison]:
    recorder = _recording_gradients(phase.optimizer, expected)
    watched = dataclasses.replace(phase, optimizer=recorder, schedule=lambda epoch: _LEARNING_RATE)
    with devices.computing(precision, engine.micro_batches):
        training = engine.start(watched, 1, state)
        next(training.steps())
    _, grads, extra_args = devices.unreplicate(training.carry.optimizer_state)
    # Report a non-finite loss as a failed comparison. `read_metrics` would raise instead.
    loss = training.unchecked_metrics()["loss"]
    tolerance = TOLERANCES[precision]
    yield _comparison(f"{place}/loss", _error(loss, expected.loss), tolerance)
    yield _comparison(f"{place}/gradient", _error(grads, expected.grads), tolerance)
    if masked := expected.extra_args.get("masked_grads"):
        error = _error(extra_args["masked_grads"], masked)
        yield _comparison(f"{place}/masked_gradient", error, tolerance)

    # Adam's first update is the gradient's sign, which rounding decides wherever that is near 0.
    # So the CPU's optimiser is given the devices' gradients.
    before = split_params(state["params"], phase.trains)[0]

    @_jit_unoptimised
    def update(params: FlatParams, grads: FlatParams, extra_args: PyTree) -> optax.Updates:
        optimizer = phase.optimizer(jnp.asarray(_LEARNING_RATE))
        return optimizer.update(grads, optimizer.init(params), params, **extra_args)[0]

    with _host():
        updates = jax.device_get(update(before, grads, extra_args))
    replicas = jax.device_get(training.carry.trained)  # Check every device's replica.
    errors = [
        _error({path: replicas[path][device] - before[path] for path in before}, updates)
        for device in range(jax.local_device_count())
    ]
    yield _comparison(f"{place}/update", np.max(errors), _UPDATE_TOLERANCE)
    if np.isfinite(errors).all():  # A run never saves non-finite parameters.
        yield _comparison(f"{place}/restore", _restoring_error(engine, training, state), 0)


def _restoring_error(engine: Engine, training: Training, state: State) -> float:
    restored = runs.saved_and_restored({"params": state["params"], "training": training.save()})
    state = state | {"params": restored["params"]}
    resumed = engine.start(training.phase, 1, state, training.step, restored["training"])
    return _error(*(jax.device_get((one.carry, one.frozen)) for one in (resumed, training)))


def _recording_gradients(
    optimizer: Callable[[Any], optax.GradientTransformation], like: Gradients
) -> Callable[[Any], optax.GradientTransformation]:
    """Returns `optimizer` with a state that also keeps the gradients that it was last given."""
    blank = jax.tree.map(np.zeros_like, (like.grads, like.extra_args))

    def recording(learning_rate: Any) -> optax.GradientTransformation:
        inner = optimizer(learning_rate)

        def update(grads: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
            updates, inner_state = inner.update(grads, state[0], params, **extra_args)
            return updates, (inner_state, grads, extra_args)

        return optax.GradientTransformationExtraArgs(
            lambda params: (inner.init(params), *blank), update
        )

    return recording


def _compare_augmentation() -> Iterator[Comparison]:
    """Compares each operation, and an enlargement to 224 pixels, with Pillow's."""
    noise = np.random.default_rng(0).integers(30, 220, size=(32, 32, 3), dtype=np.uint8)
    strength = 0.73

    def augment(canvas: Array) -> tuple[Array, Array]:
        shape, indices = jnp.array([32, 32]), jnp.arange(1, len(operations.NAMES))
        each = jax.vmap(operations.apply, (None, None, 0, None))
        enlarged = crops.resized(canvas, crops.central_box(shape), 224)
        return each(canvas, shape, indices, jnp.float32(strength)), enlarged

    image = Image.fromarray(noise)
    expected = (
        [autoaugment.OPERATIONS[name](image, strength) for name in operations.NAMES[1:]],
        image.resize((224, 224), Image.Resampling.BICUBIC),
    )
    found = devices.unreplicate(devices.Program(augment)(devices.replicate(noise)))
    for name, ours, theirs in zip(("augmentation", "resizing"), found, expected, strict=True):
        errors = np.abs(ours.astype(int) - np.asarray(theirs))
        yield _comparison(name, errors.mean(axis=(-3, -2, -1)).max(), _PIXEL_TOLERANCE)


def _error(found: PyTree, expected: PyTree) -> float:
    """Returns the relative error ‖found - expected‖ / ‖expected‖ over all leaves."""
    ours, theirs = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=np.float64)
        for tree in (found, expected)
    )
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def _comparison(name: str, error: float, tolerance: float) -> Comparison:
    if not math.isfinite(error):
        return Comparison(name, None, tolerance, False, "The result is not finite.")
    return Comparison(name, float(error), tolerance, bool(error <= tolerance))


def _catching_errors(name: str, comparisons: Iterator[Comparison]) -> Iterator[Comparison]:
    """Turns a driver or kernel error into a failed comparison, so that it is reported too."""
    try:
        yield from comparisons
    except RuntimeError as error:
        yield Comparison(name, None, 0, False, f"{type(error).__name__}: {error}")
