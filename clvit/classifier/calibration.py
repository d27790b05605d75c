"""Fits a model's head, temperature and thresholds, and scores it on held-out images.

All of that uses the features of the calibration set. A closed-form head has learned those images
too, and is cross-validated by taking them out of its statistics a fold at a time. Any other head
never trained on them. Every class weighs the same, whatever its size.
"""

import numpy as np
from jaxtyping import Float
from scipy import special

from clvit.classifier import calibration_set, size_bands, thresholds
from clvit.classifier.groups import Grouping
from clvit.classifier.image_table import Features, Rows, as_digests
from clvit.classifier.model import SavedModel
from clvit.classifier.predictor import predictor_of
from clvit.classifier.scores import Scores
from clvit.heads import novelty, statistics
from clvit.heads.base import Folds, HeadParams
from clvit.heads.folds import assign, balanced_weights, of_first_images
from clvit.heads.statistics import Labels
from clvit.heads.temperature import temperature

_Logits = Float[np.ndarray, "examples classes"]
_MOST_LOGITS, _FEWEST_IMAGES = 2**24, 1024
_IMAGES_WORTH_OF_PRIOR = 50


def calibrated(model: SavedModel) -> tuple[SavedModel, Scores | None]:
    """Refits a closed-form head, the temperature and the thresholds. Also returns the scores."""
    groups = Grouping.of(model.images)
    sample, uncovered = _sample(model, groups)
    # A model that keeps no features knows its other classes only by its last calibration.
    earlier = {} if model.config.heads.keep_features else model.held_out
    detector = model.head.detector(model.head_stats, model.live_columns)
    model = model.replace(detector=detector, held_out={})
    folds: Folds = []
    if model.head.can("solve"):
        sample, folds = _in_folds(model, sample, groups)
        model, logits = _cross_validated(model, sample, folds)
    elif sample:
        logits = _plain_logits(model, sample.embeddings)
    if len(model.classes) < 2:
        return model, None
    if not sample:
        can_guess = model.head.can("solve") and not earlier
        return _guessed(model) if can_guess else model.replace(held_out=earlier), None

    places = {name: place for place, name in enumerate(model.classes)}
    truth = np.array([places[model.names[k] or ""] for k in model.images.labels[sample.rows]])
    weights, earlier_share = balanced_weights(truth), uncovered if earlier else 0
    divisor = _with_prior(model, temperature(logits, truth, weights), len(truth), earlier_share)
    logits /= divisor
    detector, novelties = _novelty(model, sample, folds, logits, truth)
    shares = special.softmax(logits, axis=1)
    held_out: dict[str, np.ndarray] = {}
    for name, values in (("novelty", novelties), ("probability", shares[range(len(truth)), truth])):
        held_out |= thresholds.entry(name, values, weights)
        if earlier_share:
            held_out |= thresholds.mixed(name, held_out, earlier, earlier_share)
    # Features that were carried along with the statistics cannot show forgetting.
    fresh, answers, confidence = ~sample.is_carried, shares.argmax(axis=1), shares.max(axis=1)
    scores = Scores(model.classes, truth[fresh], answers[fresh], confidence[fresh], True)
    fitted = model.replace(temperature=divisor, is_calibrated=True)
    return fitted.replace(detector=detector, held_out=held_out), scores or None


def refitted(model: SavedModel) -> SavedModel:
    """Returns the `calibrated` model, with only the features that it is to keep."""
    return calibration_set.trimmed(calibrated(model)[0])


def with_thresholds(model: SavedModel) -> SavedModel:
    """Fits the detector and the thresholds of a model that lacks them. Its answers stay."""
    # A run's head has a temperature of its own folded in, which a refit would not share.
    if not model.images.features or (model.head.reads_features and not model.is_calibrated):
        return model
    fitted, _ = calibrated(model)
    return model.replace(detector=fitted.detector, held_out=fitted.held_out)


def without_features(model: SavedModel) -> SavedModel:
    """Drops features that training will make stale. The temperature stays, as a prior."""
    prior = model.temperature if model.is_calibrated else None
    images = model.images.without_features()
    return model.replace(images=images, held_out={}, prior_temperature=prior)


def _sample(model: SavedModel, groups: Grouping) -> tuple[Features, float]:
    """Returns the images to calibrate on, and the fraction of the classes that have none."""
    if not (sample := calibration_set.of(model.images, groups)):
        return sample, 1.0
    covered = {model.names[label] for label in np.unique(model.images.labels[sample.rows])}
    sample = sample.take(np.arange(len(sample))[: _most_images(model)])
    # An image whose near-duplicate is not in the sample would stay in the head through that copy.
    return sample.take(groups.are_whole(sample.rows)), 1 - len(covered) / len(model.classes)


def _most_images(model: SavedModel) -> int:
    """Each image has a logit for each class, so a bound keeps the memory linear in the classes."""
    return max(_MOST_LOGITS // len(model.live_columns), _FEWEST_IMAGES)


def _in_folds(model: SavedModel, sample: Features, groups: Grouping) -> tuple[Features, Folds]:
    """Returns those images of the sample that can be held out, and their folds."""
    if not sample:
        return sample, []
    labels = model.images.labels[sample.rows]
    fold_of = assign(labels, groups.firsts(sample.rows), model.head_stats["counts"])
    sample, fold_of = sample.take(fold_of >= 0), fold_of[fold_of >= 0]
    return sample, [fold_of == fold for fold in np.unique(fold_of)]


def _cross_validated(
    model: SavedModel, sample: Features, folds: Folds
) -> tuple[SavedModel, _Logits]:
    """Returns the model with its head solved, and each image's logits from outside its fold."""
    head, stats, images = model.head, model.head_stats, model.images
    if head.reads_features and has_all_features(model):
        fitted, logits = _from_all_features(model, sample, folds)
    else:
        inputs = sample.embeddings if sample else stats["means"][:0]
        fitted, logits = head.cross_validate(stats, inputs, images.labels[sample.rows], folds)
    return model.replace(heads={head.name: fitted}), logits[:, model.live_columns]


def _from_all_features(
    model: SavedModel, sample: Features, folds: Folds
) -> tuple[HeadParams, _Logits]:
    """Gives the head every image, in the order of the digests. The logits are the sample's."""
    stats, images = model.head_stats, model.images
    order, inputs, labels = in_digest_order(model)
    places = np.argsort(order)[sample.rows]
    held_out = [places[fold] for fold in folds]
    # A class whose images were all trained on cannot calibrate, but has a say in the head's choice.
    was_trained_on = images.features.was_trained_on[order] != 0
    if len(others := np.flatnonzero(was_trained_on & ~np.isin(labels, labels[places]))):
        held_out += [others[rows] for rows in of_first_images(labels[others], stats["counts"])]
    fitted, logits = model.head.fit_features(stats, inputs, labels, held_out)
    by_place = np.zeros(len(labels), int)
    by_place[np.concatenate([np.zeros(0, int), *held_out])] = np.arange(len(logits))
    return fitted, logits[by_place[places]]


def in_digest_order(model: SavedModel) -> tuple[Rows, statistics.Features, Labels]:
    """Returns all images' rows, features and labels, in an order that learning does not affect."""
    images = model.images
    order = np.lexsort(as_digests(images.pixel_keys).T)
    return order, images.features.embeddings[order], images.labels[order]


def has_all_features(model: SavedModel) -> bool:
    """Whether the model keeps the features of every image."""
    return model.config.heads.keep_features and len(model.images.features) == len(model.images)


def _plain_logits(model: SavedModel, inputs: np.ndarray) -> _Logits:
    return predictor_of(model.replace(temperature=1.0)).logits(inputs)


def _guessed(model: SavedModel) -> SavedModel:
    """With no image and no earlier fit to go by, each class's mean stands in as a right answer."""
    if model.is_calibrated and model.has_trained:
        return model
    means = model.head_stats["means"][model.live_columns[: _most_images(model)]]
    guess = temperature(_plain_logits(model, means), np.arange(len(means)))
    return model.replace(temperature=guess, is_calibrated=False)


def _with_prior(model: SavedModel, fitted: float, images: int, earlier_share: float) -> float:
    """Returns a geometric mean of the `fitted` temperature and what else is known of it."""
    if earlier_share:
        return fitted ** (1 - earlier_share) * model.temperature**earlier_share
    trained_at = None if model.head.can("solve") else model.config.train.temperature
    if prior := model.prior_temperature or trained_at:  # A few images should not overturn it.
        trust = images / (images + _IMAGES_WORTH_OF_PRIOR)
        return fitted**trust * prior ** (1 - trust)
    return fitted


def _novelty(
    model: SavedModel, sample: Features, folds: Folds, logits: _Logits, truth: Labels
) -> tuple[HeadParams, novelty.Novelty]:
    """Returns the detector, and each image's novelty under a detector that has not learned it."""
    head, stats, columns = model.head, model.head_stats, model.live_columns
    inputs, labels = sample.embeddings.astype(float), model.images.labels[sample.rows]
    if not (detector := model.detector):
        return {}, novelty.score({}, inputs, logits)
    by_class = np.zeros_like(logits)
    for fold in folds:
        rest = head.detector(head.remove(stats, inputs[fold], labels[fold]), columns)
        by_class[fold] = novelty.similarities(rest, inputs[fold], logits[fold])
    share = head.logit_share(model.heads.get(head.name, {}), len(columns))
    # Without the features, thresholds are mixed with earlier ones, and the scale must not change.
    if share and model.config.heads.keep_features:
        weight, offset = novelty.logit_term(by_class, logits, share)
        detector = novelty.with_logits(detector, weight, offset)
        by_class += weight * logits + offset
    bands = size_bands.of_classes(stats["counts"][columns], truth)
    cosines = size_bands.greatest(by_class, bands)
    if bands.any():
        scales, offsets = size_bands.alignment(cosines, bands[truth], balanced_weights(truth))
        detector = novelty.rescaled(detector, scales[bands], offsets[bands])
        cosines = cosines * scales + offsets
    return detector, 1 - cosines.max(axis=1)
