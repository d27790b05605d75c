"""What a learner is."""

import abc
import dataclasses

from ml_collections import ConfigDict

from clvit.data.streams import Sampling
from clvit.data.tasks import Task
from clvit.models.classifier import Classifier
from clvit.training.evaluation import Evaluator
from clvit.training.phase import Stage


@dataclasses.dataclass(frozen=True)
class Setup:
    """What every learner is made from."""

    config: ConfigDict
    model: Classifier
    evaluator: Evaluator

    def sampling(self, epochs: int, epoch_size: int, repeats: int = 1) -> Sampling:
        """Returns a phase's sampling at the run's batch size."""
        return Sampling(epochs, epoch_size, self.config.batch_size, repeats)


class Learner(abc.ABC):
    """Lists the stages of each task. It holds no state: stages take the run's and return it.

    The stages of all tasks are listed before any runs, and again on resuming.
    """

    def task_sizes(self, sizes: list[int]) -> list[int]:
        """Returns the number of classes in each task, given the config's."""
        return sizes

    @abc.abstractmethod
    def learn(self, task: Task) -> list[Stage]:
        """Returns the stages that take in the task's classes."""

    def retain(self, task: Task) -> list[Stage]:
        """Returns the stages that follow, which keep what later tasks need."""
        return []

    def stages(self, task: Task) -> list[Stage]:
        """Returns all stages of the task, in order."""
        return [*self.learn(task), *self.retain(task)]
