"""The recipes' optimisers and learning-rate schedules."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
import optax

from clvit.training.phase import FlatParams, Scalar


@dataclasses.dataclass(frozen=True)
class Adam:
    """Maps a learning rate to Adam, for flat parameters that are keyed by path.

    Attributes:
        weight_decay: The weight decay coefficient.
        decoupled: If true, the decay is AdamW's and skips biases, norms and gates. If false, it is
            an L2 term added to every gradient.
        head_factor: Multiplies the learning rate of the head's parameters.
    """

    weight_decay: float
    decoupled: bool = True
    head_factor: float = 1.0

    def __call__(self, learning_rate: Scalar) -> optax.GradientTransformation:
        if self.decoupled:
            adam = optax.adamw(learning_rate, weight_decay=self.weight_decay, mask=_is_matrix)
        else:
            adam = optax.chain(
                optax.add_decayed_weights(self.weight_decay), optax.adam(learning_rate)
            )
        return optax.chain(adam, optax.masked(optax.scale(self.head_factor), _is_head))


@dataclasses.dataclass(frozen=True)
class SGD:
    """Maps a learning rate to SGD with momentum 0.9. Weight decay is an L2 term, as in PyTorch."""

    weight_decay: float
    head_factor: float = 1.0

    def __call__(self, learning_rate: Scalar) -> optax.GradientTransformation:
        return optax.chain(
            optax.add_decayed_weights(self.weight_decay),
            optax.sgd(learning_rate, momentum=0.9),
            optax.masked(optax.scale(self.head_factor), _is_head),
        )


Optimizer = Callable[[Scalar], optax.GradientTransformation]
# Each takes the weight decay, and `head_factor` as a keyword.
OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adamw": Adam,
    "adam": functools.partial(Adam, decoupled=False),
    "sgd": SGD,
}


@dataclasses.dataclass(frozen=True)
class Clipped:
    """Wraps `optimizer` so that gradients are first clipped to a global norm of `norm`."""

    optimizer: Optimizer
    norm: float

    def __call__(self, learning_rate: Scalar) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(self.norm), self.optimizer(learning_rate))


def _is_matrix(params: FlatParams) -> dict[str, bool]:
    return {path: np.ndim(leaf) > 1 for path, leaf in params.items()}


def _is_head(params: FlatParams) -> dict[str, bool]:
    return {path: path.startswith(("head/", "slot/")) for path in params}


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The learning rate at a fractional epoch. `shape` is one of `SHAPES`."""

    shape: str
    peak: float
    epochs: int
    warmup_epochs: float = 0

    def __call__(self, epoch: float) -> float:
        return SHAPES[self.shape](self, epoch)


def _constant(schedule: Schedule, epoch: float) -> float:
    return schedule.peak


def _cosine(schedule: Schedule, epoch: float, start: float = 0, end: float = 0) -> float:
    if epoch < schedule.warmup_epochs:
        return start + (schedule.peak - start) * epoch / schedule.warmup_epochs
    return end + (schedule.peak - end) * (1 + math.cos(math.pi * epoch / schedule.epochs)) / 2


def _dytox(schedule: Schedule, epoch: float) -> float:
    """DyTox's cosine schedule is constant within an epoch, and lags by one epoch."""
    return _cosine(schedule, max(int(epoch) - 1, 0), start=1e-6, end=1e-5)


def _step(schedule: Schedule, epoch: float) -> float:
    """ARCL's schedule divides the learning rate by 10 for the last 20% of the epochs."""
    return schedule.peak if 5 * epoch < 4 * schedule.epochs else schedule.peak / 10


def _late_step(schedule: Schedule, epoch: float) -> float:
    """SLCA's schedule divides the learning rate by 10 for the last 10% of the epochs."""
    return schedule.peak if 10 * epoch < 9 * schedule.epochs else schedule.peak / 10


def _coda(schedule: Schedule, epoch: float) -> float:
    """CODA-Prompt's quarter cosine is constant within an epoch, and ends just above 0."""
    return schedule.peak * math.cos(0.495 * math.pi * int(epoch) / max(schedule.epochs - 1, 1))


SHAPES = {
    "constant": _constant,
    "cosine": _cosine,
    "dytox": _dytox,
    "step": _step,
    "late_step": _late_step,
    "coda": _coda,
}
