"""The recipes' optimisers and learning-rate schedules."""

import dataclasses
import math

import jax
import optax

from clvit.training.phase import Scalar


@dataclasses.dataclass(frozen=True)
class AdamW:
    """Makes AdamW for a rate. Biases, norms and gates are exempt from the decay."""

    weight_decay: float

    def __call__(self, rate: Scalar) -> optax.GradientTransformation:
        return optax.adamw(
            rate,
            weight_decay=self.weight_decay,
            mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),
        )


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
    """DyTox's cosine holds still within an epoch, and runs one epoch late."""
    return _cosine(schedule, max(int(epoch) - 1, 0), start=1e-6, end=1e-5)


SHAPES = {"constant": _constant, "cosine": _cosine, "dytox": _dytox}
