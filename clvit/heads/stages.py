"""Keeps the statistics that a run's heads need, and fits those heads after each task.

The state gains "statistics", each class's "covariances" if a head is refined, and the fitted
"heads".
"""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from clvit import heads
from clvit.data.streams import seed_for
from clvit.data.tasks import Task
from clvit.heads import refinement, statistics
from clvit.heads.statistics import Features, Labels, Linear
from clvit.training.evaluation import Evaluator
from clvit.training.phase import Stage, State
from clvit.training.surveys import Survey


def stages(config: ConfigDict, evaluator: Evaluator, task: Task) -> list[Stage]:
    """Returns what has to follow the learner's stages of `task`."""
    names = [name for name in heads.wanted(config) if name != heads.TRAINED_HEAD]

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
        head = statistics.discriminant(kept, statistics.precision(kept, config.heads.shrinkage))
    unseen = (0, len(trained["bias"]) - len(head["bias"]))
    return {
        "kernel": np.pad(head["kernel"], ((0, 0), unseen)).astype(np.float32),
        "bias": np.pad(head["bias"], unseen).astype(np.float32),
    }
