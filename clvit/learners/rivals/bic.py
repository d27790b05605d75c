"""BiC: bias correction (Wu et al., 2019).

A task's scale and shift are folded into its columns of the last layer. They therefore apply in
later training, in the teacher and in predictions, and the network needs no extra layer.
"""

import functools

import numpy as np
from jaxtyping import Float, PyTree
from scipy import optimize, special

from clvit.data.examples import Examples, split_each_class
from clvit.data.streams import Pool
from clvit.data.tasks import Task
from clvit.errors import UserError
from clvit.heads.statistics import Labels
from clvit.learners.base import Setup
from clvit.learners.distilling import Distilling
from clvit.learners.replay import Replay
from clvit.learners.rivals.wa import by_share_of_classes
from clvit.learners.slots import with_linear
from clvit.training.phase import Scalar, Stage, State, Update

_SCALES = (0.05, 20)  # Without bounds, a few images could give a negative scale.


def fit_correction(
    logits: Float[np.ndarray, "examples classes"], labels: Labels, first: int
) -> tuple[float, float]:
    """Returns the scale and shift of the logits from `first` on that minimise the cross-entropy."""
    is_new = np.arange(logits.shape[1]) >= first

    def loss(pair: Float[np.ndarray, " 2"]) -> float:
        corrected = np.where(is_new, pair[0] * logits.astype(float) + pair[1], logits)
        return -special.log_softmax(corrected, axis=1)[np.arange(len(labels)), labels].mean()

    scale, shift = optimize.minimize(loss, (1, 0), bounds=(_SCALES, (None, None))).x
    return float(scale), float(shift)


class BiC(Distilling, Replay):
    """Replay with distillation, and a correction of the new logits on a balanced held-out set."""

    balances = False

    def __init__(self, setup: Setup):
        super().__init__(setup)
        self.temperature = setup.config.bic.temperature
        if not self.memory or self.memory.shards > 1:
            raise UserError(
                "BiC holds images out of a single memory. Set memory.shards=1, and memory.size "
                "above 0."
            )

    def weights(self, context: PyTree) -> tuple[Scalar, Scalar]:
        return by_share_of_classes(context, self.setup.config.bic.weight)

    def learn(self, task: Task) -> list[Stage]:
        correct = Update("correct", functools.partial(self._correct, task))
        return [*super().learn(task), *([correct] if self._most_held_out(task) else [])]

    def pool(self, task: Task, state: State) -> Pool:
        return Pool.of(self.split(task, state)[1])

    def epoch_size(self, task: Task) -> int:
        sizes = np.bincount(task.train.labels, minlength=task.classes.stop)
        if first := task.classes.start:
            sizes[:first] += np.minimum(task.class_sizes[:first], self.memory.quota(first))
        return sum(size - self._held_out(task, size) for size in sizes.tolist())

    def split(self, task: Task, state: State) -> tuple[Examples, Examples]:
        """Returns a class-balanced held-out set, and the remaining images for training."""
        names = [str(label) for label in range(task.classes.stop)]
        count = functools.partial(self._held_out, task)
        return split_each_class(super().pool(task, state).examples, names, count, f"{task.index}")

    def _most_held_out(self, task: Task) -> int:
        if not task.classes or not (first := task.classes.start):
            return 0
        stored = min(self.memory.quota(first), max(task.class_sizes[:first]))
        return max(1, int(self.setup.config.bic.held_out * stored))

    def _held_out(self, task: Task, size: int) -> int:
        return min(self._most_held_out(task), max(size - 1, 0))

    def _correct(self, task: Task, state: State) -> State:
        evaluator, new, (held, _) = self.setup.evaluator, task.classes, self.split(task, state)
        if len(np.unique(held.labels >= new.start)) < 2:  # A class of one image has none held out.
            return state
        rows = evaluator.collect(evaluator.embed, (state["params"],), held)
        linear = state["params"]["head"]["linear"]
        kernel, bias = linear["kernel"].copy(), linear["bias"].copy()
        logits = rows[:, : len(kernel)] @ kernel + bias  # The layer reads no mean patch token.
        scale, shift = fit_correction(logits[:, : new.stop], held.labels, new.start)
        kernel[:, new], bias[new] = scale * kernel[:, new], scale * bias[new] + shift
        return with_linear(state, kernel=kernel, bias=bias)
