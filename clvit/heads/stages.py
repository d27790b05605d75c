"""The stages of a task that update and fit the classifier heads.

While the task trains, the state's "features_before" holds its images' features before training.
"""

import functools
from collections.abc import Sequence

from clvit.data.examples import Examples
from clvit.data.tasks import Task
from clvit.heads import carrying, kept_features, statistics
from clvit.heads.auto import Auto
from clvit.heads.base import Head, HeadParams
from clvit.heads.cosine import Cosine
from clvit.heads.statistics import Features
from clvit.inference.evaluator import Evaluator
from clvit.inference.surveys import Survey
from clvit.training.phase import Stage, State, Update


def head_start(head: Head, evaluator: Evaluator, task: Task) -> Stage:
    """Initialises the task's columns from `head`, so the backbone need not adapt to random ones.

    Like the statistics, it uses the features of the model that predicts, which may be an average.
    """

    def start(state: State, embeddings: Features) -> State:
        by_head = state.get("statistics", {})
        alike = (by_head[one] for one in (head.name, Auto.name, Cosine.name) if one in by_head)
        known = next(alike, None)  # These heads have the same statistics.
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
        return kept_features.carried(state, move)

    return [
        Survey("features before", evaluator, task.train, evaluator.embed, note),
        *training,
        Survey("carry", evaluator, task.train, evaluator.embed, carry),
    ]


def adding(
    heads: Sequence[Head], evaluator: Evaluator, examples: Examples, afresh: bool = False
) -> list[Stage]:
    """Adds `examples` to the statistics of those heads that keep any, or starts them `afresh`."""
    heads = [head for head in heads if head.can("add")]

    def add(state: State, embeddings: Features) -> State:
        stats = {} if afresh else state.get("statistics", {})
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
    def fitted(head: Head) -> HeadParams:
        stats = state["statistics"][head.name]
        if head.reads_features and "features" in state:
            return kept_features.fitted(head, stats, state["features"])
        return head.fit(stats, state["params"]["head"]["linear"], task)

    return state | {"heads": {head.name: fitted(head) for head in heads}}
