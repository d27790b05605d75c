"""iCaRL (Rebuffi et al., 2017), with the softmax losses of its usual reimplementations.

Between tasks, the last layer holds the exemplar means, so the model predicts and exports like any
other. The trained layer is kept in the state's "trained_layer" meanwhile.
"""

import numpy as np
from jaxtyping import Float, PyTree

from clvit.data.tasks import Task
from clvit.errors import UserError
from clvit.heads.statistics import Features, Labels
from clvit.learners import memory
from clvit.learners.base import Setup
from clvit.learners.distilling import Distilling
from clvit.learners.replay import Replay
from clvit.learners.slots import with_linear
from clvit.training.phase import Stage, State, Update


def unit_means(rows: Features, labels: Labels, classes: int) -> Float[np.ndarray, "classes width"]:
    """Returns the direction of each class's mean of unit-length rows, or 0 if it has no row."""
    sums = np.zeros((classes, rows.shape[1]))
    np.add.at(sums, labels, rows / np.linalg.norm(rows, axis=1, keepdims=True))
    lengths = np.linalg.norm(sums, axis=1, keepdims=True)
    return sums / np.where(lengths, lengths, 1)


class ICaRL(Distilling, Replay):
    """Replay with distillation, which predicts the class with the nearest mean of exemplars."""

    balances = False

    def __init__(self, setup: Setup):
        super().__init__(setup)
        self.temperature = setup.config.icarl.temperature
        if not self.memory:
            raise UserError("iCaRL predicts from its stored images. Set memory.size above 0.")

    def weights(self, context: PyTree) -> tuple[float, float]:
        return 1.0, self.setup.config.icarl.weight

    def prepare(self, task: Task) -> list[Stage]:
        restore = [Update("trained layer", _restore)] if task.index else []
        return [*restore, *super().prepare(task)]

    def retain(self, task: Task) -> list[Stage]:
        return [*super().retain(task), Update("exemplar means", self._serve_means)]

    def _serve_means(self, state: State) -> State:
        evaluator, exemplars = self.setup.evaluator, memory.examples_of(state["memory"])
        rows = evaluator.collect(evaluator.embed, (state["params"],), exemplars)
        trained = state["params"]["head"]["linear"]
        # All means have norm 1, so the nearest has the largest dot product with the embedding.
        means = unit_means(
            rows[:, : len(trained["kernel"])], exemplars.labels, len(trained["bias"])
        )
        served = with_linear(state, kernel=means.T, bias=np.zeros(len(means)))
        return served | {"trained_layer": trained}


def _restore(state: State) -> State:
    """Puts the trained columns back. The head may have gained others since."""
    state = dict(state)
    trained, served = state.pop("trained_layer"), state["params"]["head"]["linear"]
    count = len(trained["bias"])
    leaves = {
        name: np.concatenate([trained[name], served[name][..., count:]], -1) for name in served
    }
    return with_linear(state, **leaves)
