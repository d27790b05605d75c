"""Stages that make one pass over a task's images, and the merging of consecutive passes."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import PyTree

from clvit.data.augment.transforms import Transform
from clvit.data.examples import Examples
from clvit.data.streams import Batch, example_seeds
from clvit.inference.evaluator import Evaluator
from clvit.training.phase import Stage, State

PICTURES = 6  # The number of images in one of a report's attention figures.

Measure = Callable[[PyTree, Batch], PyTree]


@dataclasses.dataclass(frozen=True)
class Survey:
    """A stage that measures every unaugmented image, and leaves the parameters as they are.

    Attributes:
        name: The stage's name.
        evaluator: Runs the pass.
        examples: The images.
        measure: Maps (params, batch) to rows, one for each image. It is compiled once a run.
        keep: Puts all the rows, or a summary of them, into the state.
        seed: If `measure` draws at random, this gives each image its "seed".
    """

    name: str
    evaluator: Evaluator
    examples: Examples
    measure: Measure
    keep: Callable[[State, PyTree], State]
    seed: int | None = None

    def __call__(self, state: State) -> State:
        seeds = None if self.seed is None else example_seeds(self.seed, len(self.examples))
        rows = self.evaluator.collect(self.measure, (state["params"],), self.examples, seeds)
        return self.keep(state, rows)


def merge_surveys(stages: Sequence[Stage]) -> list[Stage]:
    """Merges consecutive surveys of the same images into one, named after the first."""
    joined: list[Stage] = []
    for stage in stages:
        last = joined[-1] if joined else None
        if (
            isinstance(last, Survey)
            and isinstance(stage, Survey)
            and last.examples is stage.examples
            and stage.seed is None
        ):
            joined[-1] = _merged(last, stage)
        else:
            joined.append(stage)
    return joined


@dataclasses.dataclass(frozen=True)
class _MeasurePair:
    """Computes two measures in one program. Equal instances share the compiled program."""

    first: Measure
    second: Measure

    def __call__(self, params: PyTree, batch: Batch) -> tuple[PyTree, PyTree]:
        return self.first(params, batch), self.second(params, batch)


def _merged(first: Survey, second: Survey) -> Survey:
    if first.measure == second.measure:
        return dataclasses.replace(
            first, keep=lambda state, rows: second.keep(first.keep(state, rows), rows)
        )
    return dataclasses.replace(
        first,
        measure=_MeasurePair(first.measure, second.measure),
        keep=lambda state, rows: second.keep(first.keep(state, rows[0]), rows[1]),
    )


def with_pictures(
    state: State, name: str, transform: Transform, examples: Examples, maps: dict[str, np.ndarray]
) -> State:
    """Stores the model's view of `examples`, and `maps`, in state["gallery"][name] for a report."""
    images = np.stack([transform.plain(examples.read(i)) for i in range(len(examples))])
    pictures = {"images": images, "labels": examples.labels, **maps}
    return state | {"gallery": state.get("gallery", {}) | {name: pictures}}
