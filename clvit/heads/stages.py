"""The stages of a task that update and fit the classifier heads.

While the task trains, the state's "features_before" holds its images' features before training.
"""

import functools
from collections.abc import Callable, Sequence

from clvit.data.examples import Examples
from clvit.data.tasks import Task
from clvit.heads import carrying, statistics
from clvit.heads.base import Head
from clvit.heads.carrying import AffineMap
from clvit.heads.cosine import Cosine
from clvit.heads.statistics import Features
from clvit.inference.evaluator import Evaluator
from clvit.inference.surveys import Survey
from clvit.training.phase import Stage, State, Update

# Applies the drift map of the first head's statistics to other entries of the state.
CarryAlong = Callable[[State, AffineMap], State]


def head_start(head: Head, evaluator: Evaluator, task: Task) -> Stage:
    """Initialises the task's columns from `head`, so the backbone need not adapt to random ones.

    Like the statistics, it uses the features of the model that predicts, which may be an average.
    """

    def start(state: State, embeddings: Features) -> State:
        by_head = state.get("statistics", {})
        known = by_head.get(head.name, by_head.get(Cosine.name))  # It has the same statistics.
        stats = head.add(known, head.inputs(embeddings), task.train.labels)
        params, columns = state["params"], slice(task.classes.start, task.classes.stop)
        linear = {name: leaf.copy() for name, leaf in params["head"]["linear"].items()}
        stats = statistics.narrowed(
            stats, len(linear["kernel"])
        )  # The columns read no patch token.
        for name, leaf in head.fit(stats, linear, task.index).items():
            linear[name][..., columns] = leaf[..., columns]
        return state | {"params": params | {"head": params["head"] | {"linear": linear}}}

    return Survey("head start", evaluator, task.train, evaluator.embed, start)


def with_drift_compensation(
    training: Sequence[Stage],
    heads: Sequence[Head],
    evaluator: Evaluator,
    task: Task,
    ridge: float,
    carry_along: CarryAlong | None,
) -> list[Stage]:
    """Embeds the task's images before and after `training`, and compensates the heads for drift."""
    heads = [head for head in heads if head.can("carry")]
    if not heads:
        return [*training]

    def note(state: State, embeddings: Features) -> State:
        return state | {"features_before": {"rows": heads[0].inputs(embeddings)}}

    def carry(state: State, embeddings: Features) -> State:
        state = dict(state)
        before = state.pop("features_before")["rows"]
        move = carrying.fit_map(before, heads[0].inputs(embeddings), ridge)
        stats = state["statistics"]
        state["statistics"] = stats | {
            head.name: head.carry(stats[head.name], move) for head in heads
        }
        return carry_along(state, move) if carry_along else state

    return [
        Survey("features before", evaluator, task.train, evaluator.embed, note),
        *training,
        Survey("carry", evaluator, task.train, evaluator.embed, carry),
    ]


def adding(heads: Sequence[Head], evaluator: Evaluator, examples: Examples) -> list[Stage]:
    """Adds `examples` to the statistics of those heads that keep any."""
    heads = [head for head in heads if head.can("add")]

    def add(state: State, embeddings: Features) -> State:
        stats = state.get("statistics", {})
        after = {
            head.name: head.add(stats.get(head.name), head.inputs(embeddings), examples.labels)
            for head in heads
        }
        return state | {"statistics": after}

    return [Survey("statistics", evaluator, examples, evaluator.embed, add)] if heads else []


def fitting(heads: Sequence[Head], task: Task) -> list[Stage]:
    """Returns the stage that refits every head that keeps statistics."""
    heads = [head for head in heads if head.can("add")]
    return [Update("fit heads", functools.partial(_fit, heads, task.index))] if heads else []


def _fit(heads: Sequence[Head], task: int, state: State) -> State:
    stats, trained = state["statistics"], state["params"]["head"]["linear"]
    return state | {
        "heads": {head.name: head.fit(stats[head.name], trained, task) for head in heads}
    }
