"""Lists all the stages that learn one task, for a benchmark run and for `learn` alike."""

import dataclasses
import functools
from collections.abc import Sequence

from ml_collections import ConfigDict

from clvit.data.examples import Examples
from clvit.data.tasks import Task
from clvit.heads import HEADS, kept_features
from clvit.heads import stages as head_stages
from clvit.inference.surveys import merge_surveys
from clvit.learners import slots
from clvit.learners.base import Learner, Setup
from clvit.learners.methods import make_learner
from clvit.models import classifier, networks, pretrained
from clvit.models.pretrained import Pretrained
from clvit.storage.network import Network
from clvit.training.phase import Phase, Stage, Update


def learner_for(
    config: ConfigDict,
    task_sizes: Sequence[int],
    columns: int,
    earlier: Network | None = None,
    fused_attention: bool = False,
) -> tuple[Learner, Pretrained | None]:
    """Returns the config's learner, on a network with at least `columns` in its head.

    The network is `earlier` if that is given. Otherwise it is new, and any pretrained weights for
    it are returned too.
    """
    weights = None
    if earlier:
        # The learner adds the task tokens again, with one for the new task.
        columns = max(columns, earlier.columns)
        network = dataclasses.replace(earlier, columns=columns, task_tokens=())
    else:
        if config.model.weights:
            weights = pretrained.load(config.model.weights, config.model.image_size)
        network = networks.initial(config.model, columns, weights)
    model = classifier.with_spec(networks.build(network, config.precision), remat=config.remat)
    if fused_attention:
        model = classifier.with_spec(model, fused_attention=True)
    return make_learner(Setup(config, model, tuple(task_sizes))), weights


def trains(learner: Learner, task: Task) -> bool:
    """Whether the learner takes any gradient step on the task."""
    return any(isinstance(stage, Phase) for stage in learner.stages(task))


def learn_task(
    learner: Learner,
    task: Task,
    counted: Examples | None = None,
    before_fitting: Sequence[Stage] = (),
    fits: bool = True,
    earlier: Sequence[Task] = (),
) -> list[Stage]:
    """Returns the stages that learn `task`: the learner's own, and those of the test-time heads.

    Args:
        learner: The method.
        task: Its classes and training images.
        counted: The images that the heads are fitted on, if those are not the training images.
        before_fitting: Extra stages to run after the statistics are updated.
        fits: Whether to fit the heads at the end. False if the caller fits them itself.
        earlier: Tasks whose training images are embedded again if this one trains the backbone.
    """
    setup = learner.setup
    config, evaluator, heads = setup.config, setup.evaluator, setup.heads
    stages, examples = learner.stages(task), task.train if counted is None else counted
    is_trained = trains(learner, task)
    moves_backbone = is_trained and not setup.is_frozen
    starts_afresh = bool(earlier) and moves_backbone
    if starts_afresh:
        examples = Examples.joined([*(one.train for one in earlier), examples])
    keeps_features = fits and config.heads.keep_features and any(h.reads_features for h in heads)
    if is_trained:
        if config.heads.carry and task.index and moves_backbone and not starts_afresh:
            ridge = config.heads.carry_ridge
            stages = head_stages.with_drift_compensation(stages, heads, evaluator, task, ridge)
        if config.train.head_start == "zero":
            columns = learner.as_trained(task).classes
            stages.insert(0, Update("head start", functools.partial(slots.zeroed, columns)))
        elif config.train.head_start != "random":
            start = HEADS[config.train.head_start](config, networks.describe(setup.model))
            stages.insert(0, head_stages.head_start(start, evaluator, learner.as_trained(task)))
    stages += head_stages.adding(heads, evaluator, examples, starts_afresh)
    if keeps_features:
        stages.append(
            kept_features.adding(heads[0], evaluator, examples, moves_backbone, starts_afresh)
        )
    fitting = head_stages.fitting(heads, task) if fits else []
    return merge_surveys([*stages, *before_fitting, *fitting])
