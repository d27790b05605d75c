"""Passes over images without training: features for the learners, and scores for the results."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from clvit.data import streams
from clvit.data.examples import Examples
from clvit.data.streams import Batch, Seeds
from clvit.data.tasks import Task
from clvit.data.transforms import Transform
from clvit.models.classifier import Classifier, Count
from clvit.models.layers import Features, keep_first
from clvit.training import devices
from clvit.training.phase import State

TRAINED_HEAD = "concatenated"  # The name under which the model's own head is scored.
_Rows = Float[np.ndarray, "examples features"]


class Score(NamedTuple):
    """One head's counts of test images."""

    correct: list[int]  # For each task.
    top5: int
    confusion: list[list[int]]  # [j][k]: task j's images that were given a class of task k.


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Runs a model in evaluation mode over every example, on all devices.

    If the backbone `is_frozen`, each test image goes through it once a run, not once a task.
    """

    model: Classifier
    transform: Transform
    batch_size: int
    is_frozen: bool = False
    _kept: list[_Rows] = dataclasses.field(default_factory=list, init=False)

    def collect(
        self,
        function: Callable[..., PyTree],
        arguments: tuple[PyTree, ...],
        examples: Examples,
        seeds: Seeds | None = None,
        augment: bool = False,
    ) -> PyTree:
        """Returns `function(*arguments, batch)` for all examples. It is compiled once a run."""
        share = devices.share_of(self.batch_size)
        batches = streams.in_order(examples, self.transform, share, seeds, augment)
        return devices.concatenate(devices.map_batches(function, arguments, batches))

    def augmented_features(self, params: PyTree, examples: Examples, seeds: Seeds) -> _Rows:
        """Returns the backbone's output for one augmented view of each example."""
        return self.collect(self._features, (params,), examples, seeds, augment=True)

    def head_inputs(self, params: PyTree, batch: Batch) -> Features:
        """Returns what a test-time head sees of a batch."""
        return self.model.using(params).head_inputs(batch["image"])

    def score(self, state: State, tasks: Sequence[Task]) -> dict[str, Score]:
        """Scores each head on the tasks' test images, choosing among all the tasks' classes."""
        test = Examples.joined([task.test for task in tasks])
        arguments = state["params"], state.get("heads", {}), np.int32(tasks[-1].classes.stop)
        if self.is_frozen:
            batches = self._feature_batches(state["params"], test)
            answers = devices.concatenate(devices.map_batches(self._predict, arguments, batches))
        else:
            answers = self.collect(self._predict, arguments, test)
        task_of = np.repeat(np.arange(len(tasks)), [len(task.classes) for task in tasks])
        truth, count = task_of[test.labels], len(tasks)
        return {
            name: Score(
                correct=np.bincount(truth[answer == test.labels], minlength=count).tolist(),
                top5=int((rank < 5).sum()),
                confusion=np.bincount(truth * count + task_of[answer], minlength=count**2)
                .reshape(count, count)
                .tolist(),
            )
            for name, (answer, rank) in answers.items()
        }

    def _features(self, params: PyTree, batch: Batch) -> Features:
        return self.model.using(params).features(batch["image"])

    def _feature_batches(self, params: PyTree, test: Examples) -> Iterator[Batch]:
        """Yields batches that hold features, which are computed only for images that are new."""
        size, share = self.batch_size, devices.share_of(self.batch_size)
        # A short batch is done again, so that a resumed run, which starts empty, has the same ones.
        del self._kept[self._kept_images() // size :]
        if len(rest := np.arange(self._kept_images(), len(test))):
            features = self.collect(self._features, (params,), test.take(rest))
            self._kept.extend(np.split(features, range(size, len(features), size)))
        for start, features in zip(range(0, len(test), size), self._kept, strict=True):
            rows, weight = share.rows(len(features))
            yield {"features": features[rows], "label": test.labels[start + rows], "weight": weight}

    def _kept_images(self) -> int:
        return sum(map(len, self._kept))

    def _predict(
        self, params: PyTree, heads: PyTree, seen: Count, batch: Batch
    ) -> dict[str, tuple[Int[Array, " batch"], Int[Array, " batch"]]]:
        """Returns each head's answer, and how many classes it puts before the right one."""
        model = self.model.using(params)
        features = batch["features"] if self.is_frozen else model.features(batch["image"])
        # A discriminant's logits are small differences of large sums.
        product = functools.partial(jnp.dot, model.head.inputs(features), precision="highest")
        by_head = {name: product(own["kernel"]) + own["bias"][None] for name, own in heads.items()}
        answers = {}
        for name, logits in (by_head | {TRAINED_HEAD: model.head(features)}).items():
            ranking = jnp.argsort(-keep_first(logits, seen), stable=True)
            answers[name] = ranking[:, 0], (ranking == batch["label"][:, None]).argmax(-1)
        return answers
