"""Keeps the statistics that a run's heads need, and fits those heads after each task.

The state gains "statistics" (means and counts, with the shared scatter for the discriminant), one
"covariances_TASK" entry for each task if a head is refined, and the fitted "heads".
"""

import numpy as np
from ml_collections import ConfigDict

from clvit.data.streams import seed_for
from clvit.data.tasks import Task
from clvit.heads import refinement, statistics
from clvit.heads.statistics import Linear
from clvit.training.evaluation import TRAINED_HEAD, Evaluator
from clvit.training.phase import Stage, State

HEADS = (TRAINED_HEAD, "refined", "class_mean", "discriminant")


def wanted(config: ConfigDict) -> list[str]:
    """Returns the names of the heads that a run is scored under, its own first."""
    return [*dict.fromkeys([config.head, *config.other_heads])]


def stages(config: ConfigDict, evaluator: Evaluator, task: Task) -> list[Stage]:
    """Returns what has to follow the learner's stages of `task`."""
    names = [name for name in wanted(config) if name != TRAINED_HEAD]

    def fit(state: State) -> State:
        features = evaluator.head_inputs(state["params"], task.train)
        by_class = [features[task.train.labels == label] for label in task.classes]
        state = state | _with_new_classes(state, by_class, task, names)
        return state | {"heads": {name: _fit(name, state, task, config) for name in names}}

    return [fit] if names else []


def _with_new_classes(
    state: State, by_class: list[statistics.Features], task: Task, names: list[str]
) -> State:
    before = state.get("statistics", {})
    kept = {
        "means": np.stack([*before.get("means", []), *map(statistics.class_mean, by_class)]),
        "counts": np.array([*before.get("counts", []), *map(len, by_class)]),
    }
    if "discriminant" in names:
        kept["scatter"] = before.get("scatter", 0) + sum(map(statistics.scatter, by_class))
    if "refined" not in names:
        return {"statistics": kept}
    factors = np.array([*map(statistics.covariance_factor, by_class)], np.float32)
    return {"statistics": kept, f"covariances_{task.index}": {"factors": factors}}


def _fit(name: str, state: State, task: Task, config: ConfigDict) -> Linear:
    kept, trained = state["statistics"], state["params"]["head"]["linear"]
    if name == "refined":
        factors = [
            factor for k in range(task.index + 1) for factor in state[f"covariances_{k}"]["factors"]
        ]
        seed = seed_for(config.seed, task.index, "refinement")
        return refinement.refine(
            trained,
            kept["means"],
            factors,
            config.heads.refine_epochs,
            config.train.temperature,
            seed,
        )
    if name == "class_mean":
        head = statistics.nearest_mean(kept["means"])
    else:
        head = statistics.discriminant(
            kept["means"], kept["scatter"], kept["counts"], config.heads.shrinkage
        )
    unseen = (0, len(trained["bias"]) - task.classes.stop)  # Padded, so that shapes never change.
    return {
        "kernel": np.pad(head["kernel"], ((0, 0), unseen)).astype(np.float32),
        "bias": np.pad(head["bias"], unseen).astype(np.float32),
    }
