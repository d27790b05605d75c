"""The types in which a learner describes its training to the engine."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import optax
from jaxtyping import Array, ArrayLike, Float, PyTree

from clvit.data.examples import Examples
from clvit.data.streams import Batch, Pool, Sampling

# A run's whole state, on the host: "params", and any entries that the learner adds.
# Entries are replaced and never changed in place, which is how a save knows what to write.
State = dict[str, PyTree]
Scalar = Float[Array, ""]
Terms = dict[str, Scalar]
# (params, context, batch) -> the mean loss, weighted by batch["weight"], and terms to log.
Loss = Callable[[PyTree, PyTree, Batch], tuple[Scalar, Terms]]
FlatParams = dict[str, ArrayLike]  # By path, such as "head/linear/kernel".


class Gradients(NamedTuple):
    """A batch's loss and gradient. All of it is averaged over devices, `extra_args` included."""

    loss: Scalar
    terms: Terms
    grads: FlatParams
    extra_args: dict[str, PyTree]  # Keyword arguments for the optimiser's update.


# The loss of one batch, as a function of the trained parameters and the context.
BatchLoss = Callable[[FlatParams, PyTree], tuple[Scalar, Terms]]
Differentiate = Callable[[BatchLoss, FlatParams, PyTree], Gradients]


def plain_gradients(loss: BatchLoss, trained: FlatParams, context: PyTree) -> Gradients:
    """Differentiates in the ordinary way."""
    (value, terms), grads = jax.value_and_grad(loss, has_aux=True)(trained, context)
    return Gradients(value, terms, grads, {})


@dataclasses.dataclass(frozen=True)
class FrozenPass:
    """Work on a batch that no trained parameter affects, such as a frozen encoder's pass.

    Attributes:
        name: Consecutive phases of a task that give the same name share views and results.
        apply: Maps (params, context, batch) to fields that replace or join the batch's.
        views: If not 0, each image has just this many augmented views. The pass then runs once for
            each, memory allowing, and every epoch reuses the results.
        table: Maps (params, examples) to those results, if they can be had more cheaply.
    """

    name: str
    apply: Callable[[PyTree, PyTree, Batch], Batch]
    views: int = 0
    table: Callable[[PyTree, Examples], Batch] | None = None


@dataclasses.dataclass(frozen=True)
class Phase:
    """A stretch of gradient steps, with an optimiser that starts afresh.

    A step is compiled once for each distinct `loss` and `optimizer`. Make them once, not for each
    task, and put what varies in `context`.

    Attributes:
        name: Names its logs and its random stream. Unique within a task.
        pool: Picks the data, given the state at its start. It may ask for replay batches too.
        sampling: Its length and batches.
        trains: Patterns, such as "head/*", of the parameters to train. The others are neither
            differentiated nor shown to the optimiser.
        loss: What to minimise.
        context: Picks the arrays that the loss needs beside the parameters and the batch.
        optimizer: Makes the optimiser for a learning rate.
        schedule: Gives the learning rate at a fractional epoch.
        differentiate: Takes the loss's gradient.
        frozen_pass: Runs on each batch before the loss.
        result: The state entry that receives the trained parameters. Unless that is "params", the
            model itself stays as it was.
    """

    name: str
    pool: Callable[[State], Pool]
    sampling: Sampling
    trains: tuple[str, ...]
    loss: Loss
    context: Callable[[State], PyTree]
    optimizer: Callable[[Scalar], optax.GradientTransformation]
    schedule: Callable[[float], float]
    differentiate: Differentiate = plain_gradients
    frozen_pass: FrozenPass | None = None
    result: str = "params"


@dataclasses.dataclass(frozen=True)
class Update:
    """A stage that takes no gradient step. A stopped run finds its place again by `name`."""

    name: str
    apply: Callable[[State], State]

    def __call__(self, state: State) -> State:
        return self.apply(state)


# A task is a list of stages. A bare function is an `Update` that goes by the function's name.
Stage = Phase | Callable[[State], State]


def stage_names(stages: Sequence[Stage]) -> list[str]:
    """Returns a name for each stage of a task. One that comes again is numbered, as "NAME 2"."""
    counts, names = collections.Counter[str](), []
    for stage in stages:
        function = getattr(stage, "func", stage)  # As in a `functools.partial`.
        name = getattr(stage, "name", getattr(function, "__name__", type(function).__name__))
        counts[name] += 1
        names.append(f"{name} {counts[name]}" if counts[name] > 1 else name)
    return names
