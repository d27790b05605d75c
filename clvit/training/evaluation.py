"""Passes over images without training: features for the learners, and scores for the results."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from clvit.data import streams
from clvit.data.examples import Examples
from clvit.data.streams import Batch, Seeds
from clvit.data.tasks import Task
from clvit.data.transforms import Transform
from clvit.models.classifier import Classifier, Count
from clvit.training import devices


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Runs a model in evaluation mode over every example, on all devices."""

    model: Classifier
    transform: Transform
    batch_size: int

    def features(
        self, params: PyTree, examples: Examples, seeds: Seeds | None = None
    ) -> Float[np.ndarray, "examples features"]:
        """Returns each example's features: of an augmented view, if `seeds` are given."""
        batches = streams.in_order(examples, self.transform, self.batch_size, seeds)
        return devices.concatenate(
            devices.map_batches(self._features, (params,), batches, self.batch_size)
        )

    def score(self, params: PyTree, tasks: Sequence[Task]) -> dict[str, Any]:
        """Counts each task's right answers. The model chooses among all of these tasks' classes."""
        arguments = params, np.int32(tasks[-1].classes.stop)
        correct = []
        for task in tasks:
            batches = streams.in_order(task.test, self.transform, self.batch_size)
            answers = devices.map_batches(self._predict, arguments, batches, self.batch_size)
            correct.append(int(np.sum(devices.concatenate(answers) == task.test.labels)))
        return {"correct": correct}

    def _features(self, params: PyTree, batch: Batch) -> Float[Array, "batch features"]:
        return self.model.using(params).features(batch["image"])

    def _predict(self, params: PyTree, seen: Count, batch: Batch) -> Int[Array, " batch"]:
        return self.model.using(params)(batch["image"], seen)[0].argmax(-1)
