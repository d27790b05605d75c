"""Builds a run's data and learner from a config, and rejects bad configs before reading images."""

import dataclasses
import hashlib
import json
import logging
from typing import Any

from jaxtyping import PyTree
from ml_collections import ConfigDict

from clvit.data import tasks as splits
from clvit.data.examples import Dataset
from clvit.data.tasks import Task
from clvit.learners import task_stages
from clvit.learners.base import Learner, Setup
from clvit.models import classifier
from clvit.models.pretrained import Pretrained
from clvit.runs.measures.drift import Drift
from clvit.training.phase import Stage

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The data, the learner with its model and tasks, and the weights that it starts from.

    `before_shots` is the data set before `data.shots` subsamples it, so it is the same in any
    order.
    """

    dataset: Dataset
    before_shots: Dataset
    learner: Learner
    pretrained: Pretrained | None

    @property
    def setup(self) -> Setup:
        return self.learner.setup

    def initial_params(self) -> PyTree:
        """Returns the parameters before the first task."""
        return classifier.initial_params(self.setup.model, self.setup.config.seed, self.pretrained)

    def stages(self, tasks: list[Task]) -> list[list[Stage]]:
        """Returns each task's stages: those that learn it, and the measures that are asked for."""
        measure = self.setup.config.measure
        drift = Drift(self.setup.evaluator, tasks[0].test, measure.pictures)
        measures = [drift] if measure.drift else []
        at_hand = tasks if self.setup.config.heads.embed_again else []
        return [
            [*task_stages.learn_task(self.learner, task, earlier=at_hand[:place]), *measures]
            for place, task in enumerate(tasks)
        ]

    def with_fused_attention(self) -> "Plan":
        """Returns the same plan, with a learner whose ViT attends by cuDNN's kernel."""
        setup, classes = self.setup, len(self.dataset.class_names)
        learner, _ = task_stages.learner_for(
            setup.config, setup.task_sizes, classes, fused_attention=True
        )
        return dataclasses.replace(self, learner=learner)

    def origin(self) -> dict[str, Any]:
        """Returns digests of the inputs that the config does not fix, such as the data itself."""
        dataset, model = self.dataset, self.setup.model
        labels = dataset.class_names, dataset.train.labels.tolist(), dataset.test.labels.tolist()
        return {
            "labels_sha256": hashlib.sha256(json.dumps(labels).encode()).hexdigest(),
            "data_sha256": self.before_shots.sha256(),
            "weights_sha256": self.pretrained.sha256 if self.pretrained else None,
            "normalisation": {"mean": list(model.mean), "std": list(model.std)},
        }


def make_plan(config: ConfigDict) -> Plan:
    """Fetches the data and the weights if need be. `config` must have been checked."""
    data = config.data
    whole = splits.open_dataset(config)
    num_classes = len(whole.class_names)
    if whole.domains:
        sizes = [num_classes] + [0] * (len(whole.domains) - 1)
    else:
        sizes = splits.task_sizes(
            num_classes, data.num_tasks, data.first_task_size, data.task_sizes
        )
    dataset = splits.with_shots(whole, sizes[0], data.shots)
    plan = Plan(dataset, whole, *task_stages.learner_for(config, sizes, num_classes))
    stages = plan.stages(splits.cut(dataset, plan.setup.task_sizes))  # The learner may raise here.
    counts = f"{len(dataset.train):,} training and {len(dataset.test):,} {data.split} images"
    log.info("%s: %d classes in %d task(s), %s.", data.source, num_classes, len(stages), counts)
    return plan
