"""Chooses a new model's backbone among `model.candidates`, by cross-validation on a sample.

Each checkpoint embeds the sample once, however many candidates it is part of. All candidates are
scored under the cosine head on the same folds, so they can be compared image by image.
"""

import functools
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from clvit.classifier.groups import Grouping
from clvit.classifier.image_table import Features, ImageTable, Mask, Summaries, as_digests
from clvit.classifier.scores import Scores
from clvit.config import loading
from clvit.data.augment.transforms import Transform
from clvit.data.image_summary import Summary
from clvit.data.images.decoder import Decoding
from clvit.data.labelled import Classes, ImageRef
from clvit.heads import folds, statistics
from clvit.heads.base import Head
from clvit.heads.cosine import Cosine
from clvit.heads.folds import balanced_weights, is_clear_gain
from clvit.inference.backbone import Backbone
from clvit.learn.lesson import Trial
from clvit.models import networks, pretrained
from clvit.storage.network import Network, checkpoints_in
from clvit.training import progress

log = logging.getLogger(__name__)

MOST_IMAGES, _FEWEST_OF_A_CLASS = 1000, 5
_LOW_ACCURACY, _FEWEST_MISTAKES = 90, 5


class _Embedded(NamedTuple):
    network: Network
    embeddings: statistics.Features
    seconds: float  # For one image.
    megabytes: float


def choose(
    recipe: ConfigDict, classes: Classes, summaries: Mapping[bytes, Summary]
) -> tuple[ConfigDict, list[Trial]]:
    """Returns the recipe with the first candidate that the best does not clearly beat."""
    candidates, (images, table) = recipe.model.candidates, _sample(classes, summaries)
    if len({*table.labels}) < 2 or len(images) < 2 * len({*table.labels}):
        log.warning("There are too few images to compare networks, so it takes the cheapest.")
        return _with_weights(recipe, candidates[0]), []
    embedded = functools.cache(functools.partial(_embedded, recipe, images))

    def parts(candidate: str) -> list[_Embedded]:
        return [*map(embedded, checkpoints_in(candidate))]

    first = parts(candidates[0])[0]
    rows = np.arange(len(images))
    features = Features.fresh(rows, first.embeddings, was_trained_on=np.zeros(len(rows), bool))
    groups = Grouping.of(table.with_columns(features)).firsts(rows)
    fold_of = folds.assign(table.labels, groups, np.bincount(table.labels))
    if (fold_of < 0).all():
        log.warning("The images are too alike to compare networks, so it takes the cheapest.")
        return _with_weights(recipe, candidates[0]), []

    inputs = (concatenated([one.embeddings for one in parts(name)]) for name in candidates)
    accuracies, place = compare(Cosine(recipe, first.network), inputs, table.labels, fold_of)
    trials = []
    for candidate, accuracy in zip(candidates, accuracies, strict=False):
        own = parts(candidate)
        speed, size = 1 / sum(one.seconds for one in own), sum(one.megabytes for one in own)
        trials.append(Trial(candidate, accuracy, speed, size, candidate == candidates[place]))
    return _with_weights(recipe, candidates[place]), trials


def compare(
    head: Head,
    candidates: Iterable[statistics.Features],
    labels: statistics.Labels,
    fold_of: np.ndarray,
) -> tuple[list[float], int]:
    """Returns the held-out accuracies, and which candidate is the first within chance of the best.

    It stops after the first candidate if that leaves no room for a clear gain.
    """
    weights, answers = balanced_weights(labels[fold_of >= 0]), []
    for inputs in candidates:
        answers.append(_are_right(head, inputs, labels, fold_of))
        if not folds.has_room_to_gain(answers[0], weights):
            break
    accuracies = [100 * float(np.average(own, weights=weights)) for own in answers]
    best = answers[np.argmax(accuracies)]
    place = next(k for k, own in enumerate(answers) if not is_clear_gain(best, own, weights))
    return accuracies, place


def concatenated(parts: Sequence[statistics.Features]) -> statistics.Features:
    """Combines several backbones' embeddings of the same images, as `Classifier.embed` does."""
    if len(parts) == 1:
        return parts[0]
    return np.hstack([one / np.sqrt(np.square(one).mean(axis=1, keepdims=True)) for one in parts])


def advice(config: ConfigDict, scores: Scores) -> list[str]:
    """Suggests `best` if the default backbone makes many mistakes."""
    default = loading.recipe_values("frozen")["model.weights"]
    is_low = scores.accuracy < _LOW_ACCURACY
    is_low &= (scores.answers != scores.truth).sum() >= _FEWEST_MISTAKES
    if not is_low or config.model.weights != default or config.recipe == "best":
        return []
    return [
        "A larger pretrained network may make fewer mistakes. To compare some, and to switch if "
        "one is better, run `clvit rebuild MODEL_DIR SOURCE... --config=best`."
    ]


def short_name(weights: str) -> str:
    """Returns "dinov2-small" for "facebook/dinov2-small"."""
    return " and ".join(PurePath(one.partition("@")[0]).name for one in checkpoints_in(weights))


def _with_weights(recipe: ConfigDict, weights: str) -> ConfigDict:
    return loading.with_values(recipe, {"model.weights": weights, "model.candidates": ()})


def _sample(
    classes: Classes, summaries: Mapping[bytes, Summary]
) -> tuple[list[ImageRef], ImageTable]:
    """Draws equally many images of each class by their digests, and of very many classes some."""
    by_digest = (sorted(own, key=lambda image: image.digest) for own in classes.values())
    drawn = sorted(by_digest, key=lambda own: (len(own) < 2, own[-1].digest))
    drawn = drawn[: MOST_IMAGES // _FEWEST_OF_A_CLASS]
    drawn = [own[: MOST_IMAGES // len(drawn)] for own in drawn]
    images = [image for own in drawn for image in own]
    labels = np.repeat(np.arange(len(drawn)), [*map(len, drawn)])
    table = ImageTable(as_digests(image.digest for image in images), labels)
    found = Summaries.of(np.arange(len(images)), [summaries[image.digest] for image in images])
    return images, table.with_columns(found).with_groups(
        {i.digest: i.group for i in images if i.group}
    )


def _embedded(recipe: ConfigDict, images: list[ImageRef], checkpoint: str) -> _Embedded:
    log.info("Trying %s on %s images.", short_name(checkpoint), f"{len(images):,}")
    loaded = pretrained.load(checkpoint, recipe.model.image_size)
    network = networks.initial(recipe.model, 1, loaded)
    transform, decoding = Transform(network.image_size, **recipe.augment), Decoding.of(recipe)
    backbone = Backbone(network, loaded.params, transform, decoding, recipe.precision)
    stream = backbone.stream(images, lambda image: transform.plain(image.read(decoding)))
    rows, times = [], []
    for _, row in progress.counted(stream, len(images)):
        rows.append(row)
        times.append(time.perf_counter())
    # The clock starts at the first answer, so that compiling does not count.
    seconds = (times[-1] - times[0]) / (len(times) - 1)
    megabytes = sum(leaf.nbytes for leaf in jax.tree.leaves(loaded.params)) / 1e6
    return _Embedded(network, np.stack(rows).astype(float), seconds, megabytes)


def _are_right(
    head: Head, inputs: statistics.Features, labels: statistics.Labels, fold_of: np.ndarray
) -> Mask:
    """Returns which of the images that are in a fold get their own class, from outside it."""
    is_held_out = fold_of >= 0
    masks = [fold_of[is_held_out] == fold for fold in np.unique(fold_of[is_held_out])]
    stats = head.add(None, inputs, labels)
    _, logits = head.cross_validate(stats, inputs[is_held_out], labels[is_held_out], masks)
    return logits.argmax(axis=1) == labels[is_held_out]
