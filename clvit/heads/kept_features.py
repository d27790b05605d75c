"""Keeps every training image's features during a run, for a head that `reads_features`.

They are in the state's "features", with the columns that a saved model has there.
"""

import numpy as np

from clvit.data.examples import Examples
from clvit.heads import folds
from clvit.heads.base import Head, HeadParams, HeadStats
from clvit.heads.carrying import AffineMap
from clvit.heads.statistics import Features, in_float32
from clvit.heads.temperature import temperature
from clvit.inference.evaluator import Evaluator
from clvit.inference.surveys import Survey
from clvit.training.phase import State

Columns = dict[str, np.ndarray]


def columns_of(examples: Examples, inputs: Features, was_trained_on: bool) -> Columns:
    """Returns the columns of these images."""
    return {
        "embeddings": inputs.astype(np.float32),
        "labels": examples.labels,
        "digests": np.frombuffer(b"".join(examples.digests()), np.uint8).reshape(-1, 16),
        "was_trained_on": np.full(len(examples), was_trained_on),
        "is_carried": np.zeros(len(examples), bool),
    }


def adding(
    head: Head, evaluator: Evaluator, examples: Examples, was_trained_on: bool, afresh: bool
) -> Survey:
    """Returns the stage that appends the features of `examples`, or keeps them alone."""

    def add(state: State, embeddings: Features) -> State:
        columns = columns_of(examples, head.inputs(embeddings), was_trained_on)
        if "features" in state and not afresh:
            columns = {k: np.concatenate([state["features"][k], own]) for k, own in columns.items()}
        return state | {"features": columns}

    return Survey("features", evaluator, examples, evaluator.embed, add)


def carried(state: State, move: AffineMap) -> State:
    """Moves any kept features as drift compensation has moved the statistics that hold them."""
    if not (old := state.get("features")):
        return state
    embeddings = (old["embeddings"] @ move.matrix + move.shift).astype(np.float32)
    moved = {"embeddings": embeddings, "is_carried": np.ones(len(embeddings), bool)}
    return state | {"features": old | moved}


def fitted(head: Head, stats: HeadStats, columns: Columns) -> HeadParams:
    """Fits the head and scales its logits, holding out each class's images of lowest digest."""
    order = np.lexsort(columns["digests"].T)
    inputs, labels = columns["embeddings"][order], columns["labels"][order]
    held_out = folds.of_first_images(labels, stats["counts"])
    params, logits = head.fit_features(stats, inputs, labels, held_out)
    if not held_out or logits.shape[1] < 2:
        return params
    truth = labels[np.concatenate(held_out)]
    divisor = temperature(logits, truth, folds.balanced_weights(truth))
    return in_float32(head.served(params, range(logits.shape[1]), divisor))
