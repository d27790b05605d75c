"""Makes one model of several that share a backbone: what learning their folders in turn gives."""

import dataclasses
import logging
import shlex
from collections.abc import Sequence

import numpy as np

from clvit.classifier import calibration_set
from clvit.classifier.calibration import calibrated
from clvit.classifier.model import SavedModel
from clvit.classifier.scores import Scores
from clvit.config import loading
from clvit.data.images import pixel_ranges
from clvit.data.sources import names
from clvit.edit import forgetting
from clvit.errors import UserError
from clvit.heads.base import HeadStats
from clvit.storage import trees
from clvit.storage.network import Network

log = logging.getLogger(__name__)

Named = tuple[str, SavedModel]  # A model, with what to call it in a message.

_SHAPE_FEATURES = ("head", "augment.eval_crop", "augment.eval_stretch")
_READ_PIXELS = ("pixels.colour_profiles", "pixels.background")


def combine(models: Sequence[Named], out: str = "MODEL_DIR") -> tuple[SavedModel, str]:
    """Pools the classes of one name, and counts an image once. The recipe is the first model's.

    Returns:
        The model, and an account of how well its classes are told apart. The commands in that
        account name the folder `out`.
    """
    if len(models) < 2:
        raise UserError("Combining takes two models or more.")
    for other in models[1:]:
        _require_alike(models[0], other)
    whole, twins = models[0][1], list[tuple[str, str]]()
    for named in models[1:]:
        twins += _twins(whole.present_names, named[1])
        whole = _joined(whole, named).with_markers(named[1].withdrawn)
    whole = whole.without_report_data().replace(
        config=loading.with_values(whole.config, {"pixels.range": _pixel_range(models)}),
        history=(),
        was_trained=any(model.has_trained for _, model in models),
    )
    whole, scores = calibrated(whole.with_change("edit", f"combining {len(models)} models"))
    return calibration_set.trimmed(whole), _account(whole, scores, twins, out)


def _account(
    model: SavedModel, scores: Scores | None, twins: list[tuple[str, str]], out: str
) -> str:
    """Gives the held-out accuracy, and a command for each pair of classes that may be one."""
    lines = ["The models keep no features, so there is no held-out accuracy."]
    reasons = dict.fromkeys(twins, "have nearly the same name, or once had the same")
    if scores:
        lines = [f"Accuracy is {scores.accuracy:.1f}% on {len(scores):,} held-out images."]
        for first, second, mistakes, images in scores.confused_pairs():
            reasons.pop((second, first), None)
            reasons[first, second] = f"are taken for each other ({mistakes} of {images} images)"
    for (first, second), reason in reasons.items():
        if first in model.columns and second in model.columns:
            merge = shlex.join(["clvit", "classes", out, "merge", first, second, f"--into={first}"])
            lines += [f"{first} and {second} {reason}. If they are one class, run:", f"  {merge}"]
    return "\n".join(lines)


def _require_alike(first: Named, second: Named) -> None:
    for name, model in (first, second):
        if not (head := model.head).can("merge"):
            raise UserError(
                f"{name} has the {head.name} head, which {head.cannot['merge']}.\nOnly closed-form "
                f"heads combine: clvit rebuild {shlex.quote(name)} SOURCE --config=frozen"
            )
    if reason := _difference(first, second):
        raise UserError(
            f"{first[0]} and {second[0]} cannot be combined: {reason}.\nGive both one frozen "
            "backbone with `clvit rebuild MODEL_DIR SOURCE --config=frozen`, or `learn` the "
            "images of one into the other."
        )


def _difference(first: Named, second: Named) -> str:
    """Says why the two models would make different features of one image, if they would."""
    ours, theirs = (loading.values_of(model.config) for _, model in (first, second))

    if {ours["head"], theirs["head"]} == {"auto", "cosine"}:  # They keep the same statistics.
        theirs["head"] = ours["head"]

    def differing(*keys: str) -> str:
        pairs = (f"{k} is {ours[k]} and {theirs[k]}" for k in keys if ours[k] != theirs[k])
        return ", ".join(pairs)

    if _architecture(first[1].network) != _architecture(second[1].network):
        keys = differing("model.weights", "model.image_size", "model.embedding")
        return f"their backbones differ ({keys})" if keys else "their backbones differ"
    one, other = (_backbone_params(model) for _, model in (first, second))
    if one.keys() != other.keys() or not all(np.array_equal(one[k], other[k]) for k in one):
        if trained := [name for name, model in (first, second) if model.has_trained]:
            return f"training has changed the backbone of {' and of '.join(trained)}"
        return differing("model.weights") or "their backbones have different weights"
    return differing(*_SHAPE_FEATURES, *_READ_PIXELS)


def _architecture(network: Network) -> Network:
    others = tuple(map(_architecture, network.others))
    return dataclasses.replace(network, columns=0, weights="", others=others)


def _backbone_params(model: SavedModel) -> dict[str, np.ndarray]:
    flat = trees.flattened(model.params)
    return {path: leaf for path, leaf in flat.items() if not path.startswith("head/linear/")}


def _pixel_range(models: Sequence[Named]) -> str:
    settings = {name: model.config.pixels.range for name, model in models}
    stated = {name: setting for name, setting in settings.items() if pixel_ranges.parse(setting)}
    if len({*map(pixel_ranges.parse, stated.values())}) > 1:
        listed = ", ".join(f"{setting} in {name}" for name, setting in stated.items())
        raise UserError(
            f"The models read deep images in different ranges: {listed}. Give them one with "
            "`clvit rebuild MODEL_DIR SOURCE --pixel-range=LOW:HIGH`."
        )
    return next(iter((stated or settings).values()))


def _joined(whole: SavedModel, named: Named) -> SavedModel:
    known = whole.present_names
    other = _without_withdrawn(whole, named)
    other = _without_shared(whole, (named[0], other)) if other.classes else other
    if not other.classes:
        return whole
    added = [[name for name in own if name not in known] for own in other.additions]
    whole = whole.replace(
        names=[*whole.names, *(name for own in added for name in own)],
        task_sizes=[*whole.task_sizes, *map(len, added)],
    )
    columns = whole.columns
    labels = np.array([columns.get(name, -1) if name else -1 for name in other.names])
    former = {old: int(labels[k]) for old, k in other.former_names.items() if old not in columns}
    stats = whole.head.merge(whole.head_stats, *_lined_up(other, labels))
    images = whole.images.extended(other.images.relabelled(labels))
    whole = whole.replace(former_names=whole.former_names | former, images=images)
    return whole.with_head_stats(stats)


def _lined_up(other: SavedModel, labels: np.ndarray) -> tuple[HeadStats, np.ndarray]:
    """Returns the statistics of `other` and a different label for each column, for `Head.merge`."""
    stats, first = other.head_stats, dict[int, int]()
    for column in other.live_columns:
        if (target := first.setdefault(labels[column], column)) != column:
            stats = other.head.merge_classes(stats, column, target)
    # The other columns are empty, so any free label will do.
    lined_up = np.full(len(stats["counts"]), -1)
    lined_up[[*first.values()]] = [*first]
    is_empty = lined_up < 0
    lined_up[is_empty] = np.setdiff1d(np.arange(len(lined_up)), [*first])[: is_empty.sum()]
    return stats, lined_up


def _without_withdrawn(whole: SavedModel, named: Named) -> SavedModel:
    """Takes the images that `whole` has forgotten or removed out of the other model."""
    (name, other), theirs = named, named[1].images
    is_marked = np.array([*map(whole.withdrawn.match, theirs.keys, theirs.pixel_keys)])
    if not is_marked.any():
        return other
    if not theirs.has(theirs.features)[is_marked].all():
        raise UserError(
            f"{name} has {is_marked.sum():,} image(s) that a model before it has withdrawn. "
            "Run `clvit forget` on them there too."
        )
    log.info("Left out %s withdrawn image(s) of %s.", f"{is_marked.sum():,}", name)
    return forgetting.without(other, is_marked)


def _without_shared(whole: SavedModel, named: Named) -> SavedModel:
    """Takes the images that `whole` has too out of the other model."""
    (name, other), ours, theirs = named, whole.images, named[1].images
    keys = zip(theirs.keys, theirs.pixel_keys, strict=True)
    places = np.array([ours.row_of.get(file, ours.row_of.get(pixels, -1)) for file, pixels in keys])
    if not (is_shared := places >= 0).any():
        return other
    log.info("%s image(s) of %s were there already, and count once.", f"{is_shared.sum():,}", name)
    _report_conflicts(whole, named, places)
    if (is_lacking := is_shared & ~theirs.has(theirs.features)).any():
        if not ours.has(ours.features)[places[is_lacking]].all():
            raise UserError(
                f"{name} shares {is_shared.sum():,} image(s) with a model before it, and lacks the "
                f"features with which to count them once. First run:\n  clvit learn "
                f"{shlex.quote(name)} SOURCE --config.heads.keep_features=True"
            )
        found = ours.features.take(np.searchsorted(ours.features.rows, places[is_lacking]))
        found = dataclasses.replace(found, rows=np.flatnonzero(is_lacking))
        other = other.replace(images=theirs.with_columns(found))
    return forgetting.without(other, is_shared)


def _report_conflicts(whole: SavedModel, named: Named, places: np.ndarray) -> None:
    (name, other), known, conflicts = named, whole.present_names, []
    for label, path, place in zip(other.images.labels, other.images.paths, places, strict=True):
        given, first = str(other.names[label]), whole.names[whole.images.labels[place]]
        if place >= 0 and known.get(given, given) != first:
            conflicts.append(f"{path or 'an image'} ({first}, not {given})")
    if conflicts:
        log.warning(
            "%s has %d image(s) under another class than a model before it, whose label stays: "
            "%s. `clvit learn --relabel` corrects a label.",
            *(name, len(conflicts), names.listed(conflicts, 3)),
        )


def _twins(known: dict[str, str], other: SavedModel) -> list[tuple[str, str]]:
    """Pairs known classes with the other model's new ones that have or had nearly their name."""
    new = dict.fromkeys(own for own in other.classes if own not in known)
    once = {now: old for old, now in other.present_names.items() if old in known}
    pairs = (names.twins(new, [*known]) | once).items()
    return [(known[twin], own) for own, twin in pairs if own in new and twin in known]
