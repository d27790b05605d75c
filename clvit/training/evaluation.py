"""Passes over images without training: features for the learners, and scores for the results."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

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

TRAINED_HEAD = "concatenated"
_Rows = Float[np.ndarray, "examples features"]


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Runs a model in evaluation mode over every example, on all devices."""

    model: Classifier
    transform: Transform
    batch_size: int

    def collect(
        self,
        function: Callable[..., PyTree],
        arguments: tuple[PyTree, ...],
        examples: Examples,
        seeds: Seeds | None = None,
        augment: bool = False,
    ) -> PyTree:
        """Returns `function(*arguments, batch)` for all examples. It is compiled once a run."""
        batches = streams.in_order(examples, self.transform, self.batch_size, seeds, augment)
        return devices.concatenate(
            devices.map_batches(function, arguments, batches, self.batch_size)
        )

    def augmented_features(self, params: PyTree, examples: Examples, seeds: Seeds) -> _Rows:
        """Returns the backbone's output for one augmented view of each example."""
        return self.collect(self._features, (params,), examples, seeds, augment=True)

    def head_inputs(self, params: PyTree, examples: Examples) -> _Rows:
        """Returns what a test-time head sees of each example."""
        return self.collect(self._head_inputs, (params,), examples)

    def score(self, state: State, tasks: Sequence[Task]) -> dict[str, list[int]]:
        """Counts each head's right answers on each task, choosing among all the tasks' classes."""
        params = state["params"]
        heads = {TRAINED_HEAD: params["head"]["linear"], **state.get("heads", {})}
        test = Examples.joined([task.test for task in tasks])
        answers = self.collect(
            self._predict, (params, heads, np.int32(tasks[-1].classes.stop)), test
        )
        starts = np.cumsum([0, *(len(task.test) for task in tasks[:-1])])
        return {
            name: np.add.reduceat(answer == test.labels, starts, dtype=int).tolist()
            for name, answer in answers.items()
        }

    def _features(self, params: PyTree, batch: Batch) -> Features:
        return self.model.using(params).features(batch["image"])

    def _head_inputs(self, params: PyTree, batch: Batch) -> Features:
        return self.model.using(params).head_inputs(batch["image"])

    def _predict(
        self, params: PyTree, heads: PyTree, seen: Count, batch: Batch
    ) -> dict[str, Int[Array, " batch"]]:
        inputs = self._head_inputs(params, batch)
        # A discriminant's logits are small differences of large sums.
        product = functools.partial(jnp.dot, inputs, precision="highest")
        return {
            name: keep_first(product(head["kernel"]) + head["bias"][None], seen).argmax(-1)
            for name, head in heads.items()
        }
