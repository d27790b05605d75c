"""Scores a run's heads on the test images of the tasks so far."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree

from clvit.data.examples import Examples
from clvit.data.tasks import Task
from clvit.inference.evaluator import Rows
from clvit.learners.base import Setup
from clvit.training.phase import State


class Score(NamedTuple):
    """One head's counts of test images."""

    correct: list[int]  # For each task.
    top5: int
    confusion: list[list[int]]  # [j][k]: task j's images that were given a class of task k.


@dataclasses.dataclass
class Scorer:
    """Under a frozen backbone, it embeds each test image once a run, not once a task."""

    setup: Setup
    _embeddings: list[Rows] = dataclasses.field(default_factory=list)  # Each task's.
    _norm: PyTree = None  # That of the head, which they went through.

    def score(self, state: State, tasks: Sequence[Task]) -> dict[str, Score]:
        """Scores each head on the tasks' test images, choosing among all the tasks' classes."""
        labels = np.concatenate([task.test.labels for task in tasks])
        seen = range(tasks[-1].classes.stop)
        served = {head: head.served(head.fitted(state), seen, 1) for head in self.setup.heads}
        best: dict[str, list[np.ndarray]] = {head.name: [] for head in served}
        for embeddings in self._embedded(state["params"], tasks):
            for head, arrays in served.items():
                ranking = np.argsort(-head.logits(arrays, embeddings), kind="stable")
                best[head.name].append(ranking[:, :5].copy())
        return {name: _counted(np.concatenate(own), labels, tasks) for name, own in best.items()}

    def _embedded(self, params: PyTree, tasks: Sequence[Task]) -> Iterator[Rows]:
        evaluator = self.setup.evaluator
        if not (self.setup.is_frozen or self.setup.has_frozen(len(tasks))):
            test = Examples.joined([task.test for task in tasks])
            return evaluator.in_batches(evaluator.embed, (params,), test)
        norm = jax.tree.leaves(params["head"].get("norm"))
        if self._norm is not None and not all(map(np.array_equal, norm, self._norm)):
            self._embeddings = []
        self._norm = norm
        for task in tasks[len(self._embeddings) :]:
            self._embeddings.append(evaluator.collect(evaluator.embed, (params,), task.test))
        return iter(self._embeddings[: len(tasks)])


def _counted(
    best: Int[np.ndarray, "examples guesses"],
    labels: Int[np.ndarray, " examples"],
    tasks: Sequence[Task],
) -> Score:
    count = len(tasks)
    task_of = np.repeat(np.arange(count), [len(task.classes) for task in tasks])
    truth, answers = task_of[labels], best[:, 0]
    confusion = np.bincount(truth * count + task_of[answers], minlength=count**2)
    return Score(
        correct=np.bincount(truth[answers == labels], minlength=count).tolist(),
        top5=int((best == labels[:, None]).sum()),
        confusion=confusion.reshape(count, count).tolist(),
    )
