"""Fits a model's head, temperature and thresholds, and scores it on images that it has not seen.

All of that comes from the probes, a sample of the kept `features`. A closed-form head has learned
them too, and is cross-validated by taking them out of its statistics a fold at a time. Any other
head never trained on them. Probes that were carried along with the statistics still serve the
temperature and the thresholds, but cannot show forgetting, so they are not scored. Every class
weighs the same in all of it, whatever its size.
"""

import dataclasses

import numpy as np
from jaxtyping import Float
from scipy import optimize, special

from clvit.classifier import features, rows, size_bands, thresholds
from clvit.classifier.duplicate_groups import CopyGroups
from clvit.classifier.predictor import predictor_of
from clvit.classifier.rows import Rows
from clvit.classifier.saved import Trained
from clvit.classifier.scores import Scores, balanced_weights
from clvit.data.examples import rank_in_class
from clvit.heads import novelty
from clvit.heads.base import Fitted, Folds, Kept
from clvit.heads.statistics import Labels

_Logits = Float[np.ndarray, "examples classes"]
_Weights = Float[np.ndarray, " examples"]
_FOLDS = 5
_MOST_LOGITS, _FEWEST_PROBES = 2**24, 1024
_PROBES_WORTH_OF_PRIOR = 50


def without_probes(model: Trained) -> Trained:
    """Drops the features. What they said of the temperature stays, as a prior."""
    prior = model.temperature if model.is_calibrated else None
    model = model.with_entries(features=None, held_out=None)
    return dataclasses.replace(model, prior_temperature=prior)


def refitted(model: Trained) -> Trained:
    """Returns the `calibrated` model, with only the features that it is to keep."""
    return features.trimmed(calibrated(model)[0])


def calibrated(model: Trained) -> tuple[Trained, Scores | None]:
    """Refits a closed-form head, the temperature and the thresholds. Scores the probes, if any."""
    head, groups = model.head(), CopyGroups.of(model.state.get("learned", {}))
    kept = model.state.get("statistics", {}).get(head.name, {})
    probes, unprobed = _probes(model, groups)
    # A model that keeps no features knows its other classes only by its last calibration.
    earlier = {} if head.config.heads.keep_features else model.state.get("held_out", {})
    model = model.with_entries(detector=head.detector(kept, model.live_columns), held_out=None)
    folds: Folds = []
    if head.is_closed_form:
        probes, folds = _in_folds(probes, kept, groups)
        inputs = probes.get("embeddings", kept["means"][:0])
        fitted, logits = head.cross_validate(
            kept, inputs, probes.get("labels", kept["counts"][:0]), folds
        )
        model = model.with_entries(heads={head.name: fitted})
        logits = logits[:, model.live_columns]
    elif probes:
        logits = _plain_logits(model, probes["embeddings"])
    if len(model.classes) < 2:
        return model, None
    if not probes:
        is_guessed = head.is_closed_form and not earlier
        return _guessed(model, kept) if is_guessed else model.with_entries(held_out=earlier), None

    places = {name: place for place, name in enumerate(model.classes)}
    truth = np.array([places[model.names[label] or ""] for label in probes["labels"]])
    weights = balanced_weights(truth)
    divisor = temperature(logits, truth, weights)
    if earlier and unprobed:
        divisor = divisor ** (1 - unprobed) * model.temperature**unprobed
    elif prior := _prior(model):  # A few probes should not overturn it.
        trust = len(truth) / (len(truth) + _PROBES_WORTH_OF_PRIOR)
        divisor = divisor**trust * prior ** (1 - trust)
    logits /= divisor
    detector, novelties = _novelty(model, probes, folds, logits, truth)
    shares = special.softmax(logits, axis=1)
    held_out: dict[str, np.ndarray] = {}
    for name, values in (("novelty", novelties), ("probability", shares[range(len(truth)), truth])):
        held_out |= thresholds.entry(name, values, weights)
        if earlier and unprobed:
            held_out |= thresholds.mixed(name, held_out, earlier, unprobed)
    fresh, answers, confidence = ~probes["is_carried"], shares.argmax(axis=1), shares.max(axis=1)
    scores = Scores(model.classes, truth[fresh], answers[fresh], confidence[fresh], True)
    model = dataclasses.replace(model, temperature=divisor, is_calibrated=True)
    return model.with_entries(detector=detector, held_out=held_out), scores or None


def with_thresholds(model: Trained) -> Trained:
    """Gives a model that was saved without them its detector and thresholds. Its answers stay."""
    if "features" not in model.state:
        return model
    state = calibrated(model)[0].state
    return model.with_entries(detector=state.get("detector"), held_out=state.get("held_out"))


def temperature(logits: _Logits, truth: Labels, weights: _Weights | None = None) -> float:
    """Returns the divisor of the logits that makes the right answers likeliest.

    As in Platt scaling, n examples support a confidence of (n + 1) / (n + 2) at most. Without that,
    a few right answers would send the temperature to 0.
    """
    logits = logits - logits.max(axis=1, keepdims=True)
    count, classes = logits.shape
    weights = np.ones(count) if weights is None else weights
    doubt = 1 / (weights.sum() ** 2 / np.square(weights).sum() + 2)  # Kish's effective number.
    right = logits[np.arange(count), truth]
    expected = (1 - doubt) * right + doubt * (logits.sum(axis=1) - right) / (classes - 1)
    scale = -logits.mean() or 1.0

    def loss(exponent: float) -> float:
        divisor = scale * np.exp(exponent)
        powers = logits / divisor  # Each row's greatest is 0, so their sum cannot overflow.
        losses = np.log(np.exp(powers, out=powers).sum(axis=1)) - expected / divisor
        return float(np.average(losses, weights=weights))

    return float(scale * np.exp(optimize.minimize_scalar(loss, bounds=(-9, 4)).x))


def _plain_logits(model: Trained, inputs: np.ndarray) -> _Logits:
    return predictor_of(dataclasses.replace(model, temperature=1.0)).logits(inputs)


def _guessed(model: Trained, kept: Kept) -> Trained:
    """With no probe and no earlier fit to go by, each class's mean stands in as a right answer."""
    if model.is_calibrated and model.has_trained:
        return model
    logits = _plain_logits(model, kept["means"][model.live_columns[: _most_probes(model)]])
    guess = temperature(logits, np.arange(len(logits)))
    return dataclasses.replace(model, temperature=guess, is_calibrated=False)


def _most_probes(model: Trained) -> int:
    """Each probe has a logit for each class, so a bound keeps the memory linear in the classes."""
    return max(_MOST_LOGITS // len(model.live_columns), _FEWEST_PROBES)


def _probes(model: Trained, groups: CopyGroups) -> tuple[Rows, float]:
    """Returns the probes to calibrate on, and the fraction of the classes that have none."""
    if not (probes := features.probes(model.state.get("features", {}), groups)):
        return {}, 1.0
    probed = {model.names[label] for label in np.unique(probes["labels"])}
    # They are in the order of their digests, so the first ones are a random sample.
    probes = rows.chosen(probes, np.arange(len(probes["labels"]))[: _most_probes(model)])
    # One that has a near-copy which is no probe would stay in the model by that copy.
    probes = rows.chosen(probes, groups.are_whole(probes["digests"]))
    return probes, 1 - len(probed) / len(model.classes)


def _novelty(
    model: Trained, probes: Rows, folds: Folds, logits: _Logits, truth: Labels
) -> tuple[Fitted, novelty.Novelty]:
    """Returns the detector, and each probe's novelty under one that has not learned it."""
    head, inputs, columns = model.head(), probes["embeddings"].astype(float), model.live_columns
    if not (detector := model.state.get("detector", {})):
        return {}, novelty.score({}, inputs, logits)
    kept = model.state["statistics"][head.name]
    bands = size_bands.of_classes(kept["counts"][columns], truth)
    cosines = np.zeros((len(truth), bands.max() + 1))
    for fold in folds:
        rest = head.detector(head.remove(kept, inputs[fold], probes["labels"][fold]), columns)
        cosines[fold] = size_bands.greatest(novelty.similarities(rest, inputs[fold]), bands)
    if bands.any():
        scales, offsets = size_bands.alignment(cosines, bands[truth], balanced_weights(truth))
        detector = novelty.rescaled(detector, scales[bands], offsets[bands])
        cosines = cosines * scales + offsets
    return detector, 1 - cosines.max(axis=1)


def _in_folds(probes: Rows, kept: Kept, groups: CopyGroups) -> tuple[Rows, Folds]:
    """Deals each class's groups to the folds in turn, but for those that would empty a class."""
    if not probes:
        return {}, []
    labels, firsts = probes["labels"], groups.firsts(probes["digests"])
    leaders, group = np.unique(firsts, return_inverse=True)
    # A class starts at its first probe's place. Its column would depend on the order of learning.
    _, start, own = np.unique(labels[leaders], return_index=True, return_inverse=True)
    fold_of = ((rank_in_class(labels[leaders]) + start[own]) % _FOLDS)[group]
    cells = labels * _FOLDS + fold_of
    can_leave = np.bincount(cells)[cells] < kept["counts"][labels]
    fold_of = fold_of[can_leave]
    return rows.chosen(probes, can_leave), [fold_of == fold for fold in np.unique(fold_of)]


def _prior(model: Trained) -> float | None:
    """Returns what is known of the temperature apart from the probes."""
    was_trained_at = model.config["train"]["temperature"]
    return model.prior_temperature or (None if model.head().is_closed_form else was_trained_at)
