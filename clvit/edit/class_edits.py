"""Merges and removes a model's classes. Neither needs an image."""

from collections.abc import Sequence

import numpy as np

from clvit.classifier.calibration import refitted
from clvit.classifier.markers import Markers
from clvit.classifier.model import SavedModel
from clvit.edit import forgetting, naming
from clvit.errors import UserError
from clvit.learners import memory


def merge(model: SavedModel, names: Sequence[str], into: str) -> SavedModel:
    """Makes one class of several. `into` is a new name, or a class that then takes the others."""
    into = naming.valid(into)
    names = naming.known(model, [*names, *([into] if into in model.classes else [])])
    if len(names) < 2:
        raise UserError("Merging takes two classes or more. To change one's name, rename it.")
    merged, head = naming.named(model, names, into), model.head
    target, *sources = (column for column, name in enumerate(merged.names) if name == into)
    labels = np.arange(len(model.names))
    labels[sources] = target
    if head.can("merge_classes"):  # Any other head keeps every column, and answers with the best.
        stats = model.head_stats
        for source in sources:
            stats = head.merge_classes(stats, source, target)
        merged = merged.with_head_stats(stats).replace(
            names=[None if column in sources else name for column, name in enumerate(merged.names)],
            former_names={old: int(labels[k]) for old, k in merged.former_names.items()},
            images=model.images.relabelled(labels),
        )
    if "memory" in model.learner_state:
        exemplars = memory.by_merit(model.learner_state["memory"])
        exemplars |= {"labels": labels.astype(exemplars["labels"].dtype)[exemplars["labels"]]}
        merged = merged.replace(learner_state=model.learner_state | {"memory": exemplars})
    return refitted(merged).with_change("edit", f"merging {', '.join(names)} into {into}")


def remove(model: SavedModel, names: Sequence[str]) -> SavedModel:
    """Withdraws all images of these classes. The backbone stays as it is."""
    names = naming.known(model, names)
    if len(names) == len(model.classes):
        raise UserError("A model needs at least one class. To be rid of it, delete its folder.")
    leaving = model.images.take(is_leaving := forgetting.of_classes(model, names))
    forgetting.uncache(leaving.row_of)
    rest = forgetting.without(model, is_leaving).with_markers(Markers.of(leaving))
    return refitted(rest).with_change("edit", f"removing {', '.join(names)}")
