"""Keeps the statistics that a run's heads need, and fits those heads after each task.

The state gains "statistics", each class's "covariances" if a head is refined, and the fitted
"heads". While a task trains, "features_before" holds what the statistics are carried from.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from clvit import heads
from clvit.data.streams import seed_for
from clvit.data.tasks import Task
from clvit.heads import carrying, refinement, statistics
from clvit.heads.carrying import AffineMap
from clvit.heads.statistics import Features, Labels, Linear, Square, Statistics
from clvit.training.evaluation import Evaluator
from clvit.training.phase import Phase, Stage, State
from clvit.training.surveys import Survey


def around(
    learning: list[Stage],
    config: ConfigDict,
    evaluator: Evaluator,
    task: Task,
    carry_more: Callable[[State, AffineMap], State] = lambda state, move: state,
) -> list[Stage]:
    """Returns the learner's stages of `task`, between those that compare features across them.

    `carry_more` sends the caller's own entries through the map that carries the statistics.
    """
    if not any(isinstance(stage, Phase) for stage in learning):
        return learning
    survey = functools.partial(Survey, evaluator, task.train, evaluator.head_inputs)
    stages = learning
    if config.heads.carry and _fitted(config) and task.index and not evaluator.is_frozen:
        stages = [survey(_note_features), *stages, survey(functools.partial(_carry, carry_more))]
    if config.train.head_start == "discriminant":
        stages = [survey(functools.partial(_start_columns, config, task)), *stages]
    return stages


def stages(config: ConfigDict, evaluator: Evaluator, task: Task) -> list[Stage]:
    """Returns what has to follow the learner's stages of `task`."""
    names = _fitted(config)

    def fit_all(state: State, features: Features) -> State:
        state = with_images(state, features, task.train.labels, names)
        return state | {"heads": {name: fit(name, state, config, task.index) for name in names}}

    return [Survey(evaluator, task.train, evaluator.head_inputs, fit_all)] if names else []


def with_images(state: State, features: Features, labels: Labels, names: Sequence[str]) -> State:
    """Adds images to the statistics that the heads called `names` need."""
    before = state.get("statistics") or statistics.empty(features.shape[1], "discriminant" in names)
    state = state | {"statistics": statistics.added(before, features, labels)}
    if "refined" not in names:
        return state
    factors = dict(state.get("covariances", {}))
    for label in np.unique(labels):
        known = None
        if (key := str(label)) in factors:
            known = int(before["counts"][label]), before["means"][label], factors[key]
        factors[key] = statistics.covariance_factor(features[labels == label], known).astype("f4")
    return state | {"covariances": factors}


def fit(name: str, state: State, config: ConfigDict, task: int) -> Linear:
    """Returns the head called `name`, as wide as the trained one, so that shapes never change."""
    kept, trained = state["statistics"], state["params"]["head"]["linear"]
    if name == "refined":
        factors = {
            int(key): state["covariances"][key] for key in sorted(state["covariances"], key=int)
        }
        epochs, temperature = config.heads.refine_epochs, config.train.temperature
        seed = seed_for(config.seed, task, "refinement")
        return refinement.refine(trained, kept["means"], factors, epochs, temperature, seed)
    if name == "class_mean":
        head = statistics.nearest_mean(kept)
    else:
        head = statistics.discriminant(kept, precision(kept, config))
    unseen = (0, len(trained["bias"]) - len(head["bias"]))
    return {
        "kernel": np.pad(head["kernel"], ((0, 0), unseen)).astype(np.float32),
        "bias": np.pad(head["bias"], unseen).astype(np.float32),
    }


def precision(kept: Statistics, config: ConfigDict) -> Square:
    """Returns the discriminant's inverse covariance, shrunk as `config` says."""
    return statistics.precision(kept, config.heads.shrinkage, config.heads.fit_shrinkage)


def with_columns(state: State, classes: range, columns: Linear) -> State:
    """Writes the first `columns` into the trained head, as those of `classes`."""
    params = state["params"]
    linear = {name: leaf.copy() for name, leaf in params["head"]["linear"].items()}
    for name, leaf in linear.items():
        leaf[..., classes.start : classes.stop] = columns[name][..., : len(classes)]
    return state | {"params": params | {"head": params["head"] | {"linear": linear}}}


def _fitted(config: ConfigDict) -> list[str]:
    return [name for name in heads.wanted(config) if name != heads.TRAINED_HEAD]


def _start_columns(config: ConfigDict, task: Task, state: State, features: Features) -> State:
    """A head that starts near its goal does not make the backbone adapt to its noise.

    The features are the served model's, as the statistics are, even if that is an average.
    """
    known = state if "scatter" in state.get("statistics", {}) else {}
    kept = with_images(known, features, task.train.labels, ["discriminant"])["statistics"]
    head = statistics.discriminant(kept, precision(kept, config))
    own = {name: leaf[..., task.classes.start :] for name, leaf in head.items()}
    return with_columns(state, task.classes, own)


def _note_features(state: State, features: Features) -> State:
    return state | {"features_before": {"rows": features}}


def _carry(more: Callable[[State, AffineMap], State], state: State, features: Features) -> State:
    state = dict(state)
    move = carrying.fit_map(state.pop("features_before")["rows"], features)
    if "statistics" in state:
        state["statistics"] = carrying.carried(state["statistics"], move)
    if factors := state.get("covariances"):
        state["covariances"] = {
            key: carrying.carried_factor(factor, move).astype("f4")
            for key, factor in factors.items()
        }
    return more(state, move)
