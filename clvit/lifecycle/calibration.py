"""Fits a model's head, temperature and thresholds, and scores it on images that it has not seen.

All of that comes from the probes, a sample of the kept `features`. A closed-form head has learned
them too, and is cross-validated by taking them out of its statistics a fold at a time. Any other
head never trained on them. Probes that were carried along with the statistics still serve the
temperature and the thresholds, but cannot show forgetting, so they are not scored.
"""

import dataclasses

import numpy as np
from jaxtyping import Float
from scipy import optimize, special

from clvit.data.examples import rank_in_class
from clvit.heads import novelty
from clvit.heads.base import Folds, Kept
from clvit.heads.statistics import Labels
from clvit.lifecycle import features, rows
from clvit.lifecycle.copy_groups import CopyGroups
from clvit.lifecycle.predictor import predictor_of
from clvit.lifecycle.rows import Rows
from clvit.lifecycle.saved import Trained
from clvit.lifecycle.scores import Scores

_Logits = Float[np.ndarray, "examples classes"]
_FOLDS = 5
_PROBES_WORTH_OF_PRIOR = 50


def without_probes(model: Trained) -> Trained:
    """Drops the features. What they said of the temperature stays, as a prior."""
    prior = model.temperature if model.is_calibrated else None
    return dataclasses.replace(model.with_entries(features=None), prior_temperature=prior)


def calibrated(model: Trained) -> tuple[Trained, Scores | None]:
    """Refits a closed-form head, the temperature and the thresholds. Scores the probes, if any."""
    head, groups = model.head(), CopyGroups.of(model.state.get("learned", {}))
    kept = model.state.get("statistics", {}).get(head.name, {})
    probes = features.probes(model.state.get("features", {}), groups)
    model = features.trimmed(model, probes)
    if probes:  # One that has a near-copy which is no probe would stay in the model by that copy.
        probes = rows.chosen(probes, groups.are_whole(probes["digests"]))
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
        return _guessed(model, kept) if head.is_closed_form else model, None

    places = {name: place for place, name in enumerate(model.classes)}
    truth = np.array([places[model.names[label] or ""] for label in probes["labels"]])
    divisor = temperature(logits, truth)
    if prior := _prior(model):  # A few probes should not overturn it.
        trust = len(truth) / (len(truth) + _PROBES_WORTH_OF_PRIOR)
        divisor = divisor**trust * prior ** (1 - trust)
    shares = special.softmax(logits / divisor, axis=1)
    held_out = {
        "novelty": np.sort(_novelty(model, kept, probes, folds, logits / divisor)),
        "probability": np.sort(shares[np.arange(len(truth)), truth]),
    }
    fresh = shares[(is_fresh := ~probes["is_carried"])]
    scores = Scores(model.classes, truth[is_fresh], fresh.argmax(axis=1), fresh.max(axis=1))
    model = dataclasses.replace(model, temperature=divisor, is_calibrated=True)
    return model.with_entries(held_out=held_out), scores or None


def with_thresholds(model: Trained) -> Trained:
    """Gives a model that was saved without them its detector and thresholds. Its answers stay."""
    if "features" not in model.state:
        return model
    state = calibrated(model)[0].state
    return model.with_entries(detector=state.get("detector"), held_out=state.get("held_out"))


def temperature(logits: _Logits, truth: Labels) -> float:
    """Returns the divisor of the logits that makes the right answers likeliest.

    As in Platt scaling, n examples support a confidence of (n + 1) / (n + 2) at most. Without that,
    a few right answers would send the temperature to 0.
    """
    logits = logits - logits.max(axis=1, keepdims=True)
    count, classes = logits.shape
    doubt = 1 / (count + 2)
    right = logits[np.arange(count), truth]
    expected = (1 - doubt) * right + doubt * (logits.sum(axis=1) - right) / (classes - 1)
    scale = -logits.mean() or 1.0

    def loss(exponent: float) -> float:
        divisor = scale * np.exp(exponent)
        return np.mean(special.logsumexp(logits / divisor, axis=1) - expected / divisor)

    return float(scale * np.exp(optimize.minimize_scalar(loss, bounds=(-9, 4)).x))


def _plain_logits(model: Trained, inputs: np.ndarray) -> _Logits:
    return predictor_of(dataclasses.replace(model, temperature=1.0)).logits(inputs)


def _guessed(model: Trained, kept: Kept) -> Trained:
    """With no probe and no earlier fit to go by, each class's mean stands in as a right answer."""
    if model.is_calibrated and model.has_trained:
        return model
    logits = _plain_logits(model, kept["means"][model.live_columns])
    guess = temperature(logits, np.arange(len(logits)))
    return dataclasses.replace(model, temperature=guess, is_calibrated=False)


def _novelty(
    model: Trained, kept: Kept, probes: Rows, folds: Folds, logits: _Logits
) -> novelty.Novelty:
    """Scores each probe under a detector that has not learned it."""
    head, inputs = model.head(), probes["embeddings"].astype(float)
    found = novelty.score(model.state.get("detector", {}), inputs, logits)
    for fold in folds if "detector" in model.state else ():
        rest = head.remove(kept, inputs[fold], probes["labels"][fold])
        detector = head.detector(rest, model.live_columns)
        found[fold] = novelty.score(detector, inputs[fold], logits[fold])
    return found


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
