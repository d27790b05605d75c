"""What `learn` does about the images that a model has already, before it learns the others."""

from clvit.classifier import backfill
from clvit.classifier.backfill import Present
from clvit.classifier.model import SavedModel
from clvit.config import loading
from clvit.edit import forgetting
from clvit.learn.intake import Decision

Notes = list[str]


def with_features_as_asked(
    model: SavedModel, keeps_features: bool, present: Present
) -> tuple[SavedModel, Notes]:
    """Follows `heads.keep_features`. If there is nothing to do, it returns `model` itself."""
    kept_before = model.config.heads.keep_features
    if not keeps_features:
        note = "It now keeps no paths or features, and no earlier version."
        return (_keeping(model, False), [note]) if kept_before else (model, [])
    after = backfill.completed(model, present, present)
    count = len(after.images.features)
    if not present or (kept_before and count == len(model.images.features)):
        return model, []
    notes = [f"It now keeps the features of {count:,} of its {len(after.images):,} earlier images."]
    if after.has_trained and count < len(after.images) and after.head.can("remove"):
        notes.append("Its backbone has trained, so it needs all of them in one source.")
    return _keeping(after, True), notes


def with_groups(model: SavedModel, present: Present) -> tuple[SavedModel, Notes]:
    """Notes the groups that the source gives to learned images, if the model lacks them."""
    known = model.images.group_of
    new = {key: i.group for key, i in present.items() if i.group and i.group != known.get(key)}
    if not new:
        return model, []
    note = f"It has noted the groups of {len(new):,} learned image(s)."
    return model.replace(images=model.images.with_groups(new)), [note]


def without_moved(model: SavedModel, decision: Decision) -> tuple[SavedModel, Notes]:
    """Takes out the images that have moved, so that they can be learned under their new class."""
    moved = {image.digest for image in decision.moved}
    model = backfill.completed(model, decision.present, moved)
    is_moved, notes = model.images.among(moved), []
    if remains := forgetting.remains(model, is_moved):
        notes += ["Something stays of their earlier labels.", *remains]
    rest = forgetting.without(model, is_moved, spared={*decision.new, *decision.moved.values()})
    if emptied := sorted({*model.classes} - {*rest.classes}):
        notes.append(f"No image is left of {', '.join(emptied)}, so it is no class any more.")
    return rest, notes


def _keeping(model: SavedModel, keeps_features: bool) -> SavedModel:
    config = loading.with_values(model.config, {"heads.keep_features": keeps_features})
    return model.replace(config=config)
