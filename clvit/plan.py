"""Turns a config into a run's parts, and refuses what cannot be run, before any image is read."""

import dataclasses
import hashlib
import json
import logging
from typing import Any

import jax.numpy as jnp
from ml_collections import ConfigDict

from clvit.data import tasks as splits
from clvit.data.examples import Dataset
from clvit.data.tasks import Task
from clvit.heads import stages as head_stages
from clvit.learners.base import Learner, Setup
from clvit.learners.methods import make_learner
from clvit.models import classifier, networks, pretrained
from clvit.models.pretrained import Pretrained
from clvit.training.drift import Drift
from clvit.training.phase import Stage
from clvit.training.surveys import sharing_passes

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The data, the learner with its model and tasks, and the weights that it starts from."""

    dataset: Dataset
    learner: Learner
    pretrained: Pretrained | None

    @property
    def setup(self) -> Setup:
        return self.learner.setup

    def stages(self, tasks: list[Task]) -> list[list[Stage]]:
        """Returns each task's stages: the learner's, the test-time heads', and the drift's."""
        config, evaluator = self.setup.config, self.setup.evaluator
        drift = Drift(evaluator, tasks[0].test)

        def of(task: Task) -> list[Stage]:
            learning = head_stages.around(self.learner.stages(task), config, evaluator, task)
            return sharing_passes([*learning, *head_stages.stages(config, evaluator, task), drift])

        return [*map(of, tasks)]

    def origin(self) -> dict[str, Any]:
        """Returns what the run starts from and the config does not settle."""
        dataset, model = self.dataset, self.setup.model
        labels = dataset.class_names, dataset.train.labels.tolist(), dataset.test.labels.tolist()
        return {
            "labels_sha256": hashlib.sha256(json.dumps(labels).encode()).hexdigest(),
            "data_sha256": dataset.sha256(),
            "weights_sha256": self.pretrained.sha256 if self.pretrained else None,
            "normalisation": {"mean": list(model.mean), "std": list(model.std)},
        }


def make_plan(config: ConfigDict) -> Plan:
    """Fetches the data and the weights if need be. `config` must have been checked."""
    data, size = config.data, config.model.image_size
    dataset = splits.open_dataset(config)
    num_classes = len(dataset.class_names)
    sizes = splits.task_sizes(num_classes, data.num_tasks, data.first_task_size, data.task_sizes)
    backbone = pretrained.load(config.model.weights, size) if config.model.weights else None
    dtype = jnp.dtype(networks.resolve_precision(config.precision))
    model = networks.for_training(
        classifier.build(config.model, num_classes, dtype, backbone), config
    )
    learner = make_learner(Setup(config, model, tuple(sizes)))
    plan = Plan(dataset, learner, backbone)
    stages = plan.stages(splits.cut(dataset, plan.setup.task_sizes))  # Either may refuse.
    counts = f"{len(dataset.train):,} training and {len(dataset.test):,} {data.split} images"
    log.info("%s: %d classes in %d task(s), %s.", data.source, num_classes, len(stages), counts)
    return plan
