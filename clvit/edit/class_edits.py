"""Merges and removes a model's classes. Neither needs an image."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from clvit.classifier import markers, rows
from clvit.classifier.calibration import refitted
from clvit.classifier.saved import Trained
from clvit.edit import forgetting, naming
from clvit.errors import UserError
from clvit.learners import memory
from clvit.storage.store import Arrays


def merge(model: Trained, names: Sequence[str], into: str) -> Trained:
    """Makes one class of several. `into` is a new name, or a class that then takes the others."""
    into = naming.valid(into)
    names = naming.known(model, [*names, *([into] if into in model.classes else [])])
    if len(names) < 2:
        raise UserError("Merging takes two classes or more. To change one's name, rename it.")
    merged, head = naming.named(model, names, into), model.head()
    if head.can("merge_classes"):  # Any other head keeps every column, and answers with the best.
        target, *sources = (column for column, name in enumerate(merged.names) if name == into)
        kept, state = model.state["statistics"][head.name], dict(model.state)
        for source in sources:
            kept = head.merge_classes(kept, source, target)
        for entry in {"learned", "features"} & state.keys():
            state[entry] = _relabelled(state[entry], sources, target)
        former = {old: target if k in sources else k for old, k in merged.former_names.items()}
        merged = dataclasses.replace(
            merged,
            names=[None if column in sources else name for column, name in enumerate(merged.names)],
            former_names=former,
            state=state | {"statistics": {head.name: kept}},
        )
    if "memory" in merged.state:
        columns = [column for column, name in enumerate(model.names) if name in names]
        stored = _relabelled(memory.by_merit(merged.state["memory"]), columns, columns[0])
        merged = dataclasses.replace(merged, state=merged.state | {"memory": stored})
    change = f"merging {', '.join(names)} into {into}"
    return dataclasses.replace(refitted(merged), change=change)


def remove(model: Trained, names: Sequence[str]) -> Trained:
    """Withdraws all images of these classes. The backbone stays as it is."""
    names = naming.known(model, names)
    if len(names) == len(model.classes):
        raise UserError("A model needs at least one class. To be rid of it, delete its folder.")
    rest = forgetting.without(model, choice := forgetting.of_classes(model, names))
    images = rows.chosen(model.state["learned"], choice(model.state["learned"]))
    forgetting.uncache(markers.digests_of(images))
    rest = markers.added(rest, images)
    return dataclasses.replace(refitted(rest), change=f"removing {', '.join(names)}")


def _relabelled(entry: Arrays, sources: Sequence[int], target: int) -> Arrays:
    labels = entry["labels"]
    return entry | {
        "labels": np.where(np.isin(labels, sources), target, labels).astype(labels.dtype)
    }
