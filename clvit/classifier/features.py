"""The state's "features": what the head read of each image, by the image's digest.

With `heads.keep_features` a closed-form head's model has those of all its images, and so can take
any of them out again. A trained head's has only its probes, a sample that it did not train on.
Without `heads.keep_features`, features last only until the change that needed them is calibrated.
"""

import numpy as np

from clvit.classifier import ledger, locations, rows
from clvit.classifier.duplicate_groups import CopyGroups
from clvit.classifier.rows import Digests, Mask, Rows
from clvit.classifier.saved import Trained
from clvit.data.examples import Examples, rank_in_class
from clvit.heads.base import Head
from clvit.heads.carrying import AffineMap
from clvit.heads.statistics import Features, Labels
from clvit.inference.evaluator import Evaluator
from clvit.inference.surveys import Survey
from clvit.storage.store import Arrays

_PROBES_IN_ALL, _PROBES_PER_CLASS = 4096, (4, 200)


def of_learned(model: Trained) -> tuple[Mask, Features]:
    """Returns which rows of the "learned" entry have features, and those features in that order."""
    learned, kept = model.state["learned"], model.state.get("features")
    if not kept:
        return np.zeros(len(learned["labels"]), bool), np.zeros((0, 0), np.float32)
    found = rows.places(learned["digests"], kept["digests"])
    return found >= 0, kept["embeddings"][found[found >= 0]]


def are_kept(model: Trained) -> Mask:
    """Whether each row of the "learned" entry has features."""
    digests, kept = model.state["learned"]["digests"], model.state.get("features")
    return rows.are_among(digests, kept["digests"] if kept else digests[:0])


def trimmed(model: Trained) -> Trained:
    """Drops the features and the paths that the model is not to keep."""
    if keeps_all(head := model.head()):
        return model
    learned = model.state.get("learned", {})
    if head.config.heads.keep_features:
        kept = probes(model.state.get("features", {}), CopyGroups.of(learned))
        return model.with_entries(features=kept)
    learned = {name: own for name, own in learned.items() if name not in locations.COLUMNS}
    return model.with_entries(learned=learned, features=None)


def keeps_all(head: Head) -> bool:
    """Whether a model with this head is to keep each image's features."""
    return head.is_closed_form and head.config.heads.keep_features


def added(
    state: Arrays, inputs: Features, labels: Labels, digests: Digests, was_trained_on: Mask
) -> Arrays:
    """Returns the state with more images' features."""
    new = {"embeddings": inputs.astype(np.float32, copy=False), "labels": labels}
    new |= {"digests": digests, "was_trained_on": was_trained_on}
    new["is_carried"] = np.zeros(len(labels), bool)
    return state | {"features": rows.joined(state.get("features", {}), new)}


def keeping(
    head: Head, evaluator: Evaluator, examples: Examples, trained_on: Examples | None
) -> Survey:
    """Returns the stage that keeps the features of `examples`."""

    def keep(state: Arrays, embeddings: Features) -> Arrays:
        digests = ledger.digests_of(examples)
        seen = rows.are_among(digests, ledger.digests_of(trained_on) if trained_on else digests[:0])
        return added(state, head.inputs(embeddings), examples.labels, digests, seen)

    return Survey("features", evaluator, examples, evaluator.embed, keep)


def carried(state: Arrays, move: AffineMap) -> Arrays:
    """Moves the features as the statistics that hold them have been moved."""
    if not (kept := state.get("features")):
        return state
    moved = (kept["embeddings"] @ move.matrix + move.shift).astype(np.float32)
    return state | {
        "features": kept | {"embeddings": moved, "is_carried": np.ones(len(moved), bool)}
    }


def probes(kept: Rows, groups: CopyGroups) -> Rows:
    """Returns a fair sample of each class: the groups of lowest digest that nothing trained on.

    Neither the sample nor its order depends on the order of the images or of the classes.
    """
    if not kept or kept["was_trained_on"].all():
        return {}
    order = np.lexsort([*kept["digests"].T, *groups.keys_of(kept["digests"]).T])
    order = order[~kept["was_trained_on"][order]]
    labels = kept["labels"][order]
    return rows.chosen(kept, order[rank_in_class(labels) < quota(len(np.unique(labels)))])


def quota(classes: int) -> int:
    """Returns how many probes each of so many classes has at most."""
    return int(np.clip(_PROBES_IN_ALL // classes, *_PROBES_PER_CLASS))
