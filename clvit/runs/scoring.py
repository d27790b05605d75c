"""Scores a run's heads on the test images of the tasks so far."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree

from clvit.data.examples import Examples
from clvit.data.tasks import Task
from clvit.heads import kept_features
from clvit.inference.evaluator import Rows
from clvit.learners.base import Setup
from clvit.training.phase import State


class Score(NamedTuple):
    """One head's counts of test images."""

    correct: list[int]  # For each task.
    top5: int
    confusion: list[list[int]]  # [j][k]: task j's images that were given a class of task k.
    within_task: list[int]  # Like `correct`, but predicting only among the classes of the task.


@dataclasses.dataclass
class Scorer:
    """Scores the heads. With a frozen backbone, it embeds each test image only once per run."""

    setup: Setup
    _embeddings: list[Rows] = dataclasses.field(default_factory=list)  # One array for each task.
    _norm: PyTree = None  # The head's norm parameters when `_embeddings` were computed.

    def score(self, state: State, tasks: Sequence[Task]) -> dict[str, Score]:
        """Scores each head on the tasks' test images, choosing among all the tasks' classes."""
        seen = range(tasks[-1].classes.stop)
        served = {head: head.served(head.fitted(state), seen, 1) for head in self.setup.heads}
        task_of_image = np.repeat(np.arange(len(tasks)), [len(task.test) for task in tasks])
        task_of_class = np.repeat(np.arange(len(tasks)), [len(task.classes) for task in tasks])
        guesses: dict[str, list[np.ndarray]] = {head.name: [] for head in served}
        start = 0
        for embeddings in self._embedded(state["params"], tasks):
            is_own = task_of_image[start : start + len(embeddings), None] == task_of_class
            start += len(embeddings)
            for head, arrays in served.items():
                logits = head.logits(arrays, embeddings)
                within = np.where(is_own, logits, -np.inf).argmax(axis=1)
                best = np.argsort(-logits, kind="stable")[:, :5]
                guesses[head.name].append(np.column_stack([within, best]))
        return {
            name: _counted(np.concatenate(own), tasks, task_of_image, task_of_class)
            for name, own in guesses.items()
        }

    def score_refitted(self, state: State, tasks: Sequence[Task]) -> Score:
        """Scores the head refitted on all earlier training images, as an upper bound."""
        head, evaluator = self.setup.heads[0], self.setup.evaluator
        train = Examples.joined([task.train for task in tasks])
        inputs = head.inputs(evaluator.collect(evaluator.embed, (state["params"],), train))
        stats = head.add(None, inputs, train.labels)
        if head.reads_features and "features" in state:
            fitted = kept_features.fitted(
                head, stats, kept_features.columns_of(train, inputs, True)
            )
        else:
            fitted = head.fit(stats, {}, len(tasks) - 1)
        heads = state["heads"] | {head.name: fitted}
        return self.score(state | {"heads": heads}, tasks)[head.name]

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
    guesses: Int[np.ndarray, "examples guesses"],
    tasks: Sequence[Task],
    task_of_image: Int[np.ndarray, " examples"],
    task_of_class: Int[np.ndarray, " classes"],
) -> Score:
    """An image's `guesses` are the best class of its own task, and then the best five of all."""
    count, labels = len(tasks), np.concatenate([task.test.labels for task in tasks])
    is_right = guesses == labels[:, None]
    within, correct = (np.bincount(task_of_image[is_right[:, k]], minlength=count) for k in (0, 1))
    score = Score(correct.tolist(), int(is_right[:, 1:].sum()), [], [])
    if tasks[0].domain:  # No class belongs to one task.
        return score
    cells = task_of_image * count + task_of_class[guesses[:, 1]]
    confusion = np.bincount(cells, minlength=count**2).reshape(count, count)
    return score._replace(confusion=confusion.tolist(), within_task=within.tolist())
