"""Fits a model's head and its temperature, and says how well it does on images it has not seen.

The state's "probes" holds the embeddings of some images of each class. A closed-form head has
learned them too, and is cross-validated by taking them out of its statistics a fold at a time. Any
other head never trained on them. Probes that were carried along with the statistics still serve
the temperature, but cannot show forgetting, so they are not scored.
"""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float
from scipy import optimize, special

from clvit import heads
from clvit.data.examples import rank_in_class
from clvit.heads import stages, statistics
from clvit.heads.carrying import AffineMap
from clvit.heads.statistics import Features, Labels, Linear, Statistics
from clvit.lifecycle.predictor import predictor_of
from clvit.lifecycle.saved import Trained
from clvit.lifecycle.scores import Scores
from clvit.store import Arrays

_Logits = Float[np.ndarray, "examples classes"]
_FOLDS = 5
_PROBES_WORTH_OF_PRIOR = 50
_PROBES_IN_ALL, _PROBES_PER_CLASS = 4096, (4, 200)
# The whole correction is unbiased, but lets the noisy mean of a one-image class win too often.
_SMALL_CLASS_CORRECTION = 0.75


def with_probes(state: Arrays, embeddings: Features, labels: Labels, digests: np.ndarray) -> Arrays:
    """Adds probes. A class that has too many keeps its lowest digests, which is a fair sample."""
    new = {"embeddings": embeddings, "labels": labels, "digests": digests}
    new["is_carried"] = np.zeros(len(labels), bool)
    before = state.get("probes", {name: rows[:0] for name, rows in new.items()})
    joined = {name: np.concatenate([before[name], new[name]]) for name in new}
    order = np.lexsort([*joined["digests"].T, joined["labels"]])
    quota = np.clip(_PROBES_IN_ALL // len(np.unique(joined["labels"])), *_PROBES_PER_CLASS)
    kept = order[rank_in_class(joined["labels"][order]) < quota]
    return state | {"probes": {name: rows[kept] for name, rows in joined.items()}}


def with_carried_probes(state: Arrays, move: AffineMap) -> Arrays:
    """Moves the probes as the statistics that hold them have been moved."""
    if not (probes := state.get("probes")):
        return state
    moved = (probes["embeddings"] @ move.matrix + move.shift).astype(np.float32)
    is_carried = np.ones(len(moved), bool)
    return state | {"probes": probes | {"embeddings": moved, "is_carried": is_carried}}


def without_probes(model: Trained) -> Trained:
    """Drops the probes. What they said of the temperature stays, as a prior."""
    return dataclasses.replace(
        model,
        prior_temperature=model.temperature if model.is_calibrated else None,
        state={name: entry for name, entry in model.state.items() if name != "probes"},
    )


def calibrated(model: Trained) -> tuple[Trained, Scores | None]:
    """Refits a closed-form head and the temperature. Returns the probes' scores too, if any."""
    plain = dataclasses.replace(model, temperature=1.0)
    if model.config["head"] in heads.CLOSED_FORM:
        probes = _that_can_leave(model.state)
        plain, logits = _cross_validated(plain, probes["embeddings"], probes["labels"])
    elif probes := model.state.get("probes", {}):
        logits = predictor_of(plain).logits(probes["embeddings"])
    else:
        return model, None
    labels = probes["labels"]
    places = {name: place for place, name in enumerate(model.classes)}
    truth = np.array([places[model.names[label] or ""] for label in labels], int)
    unchanged = dataclasses.replace(plain, temperature=model.temperature)
    if len(model.classes) < 2 or (model.is_calibrated and not len(labels)):
        return unchanged, None
    if not len(labels):  # With nothing to go by, each class's mean stands in as one right answer.
        head, kept = plain.state["heads"][model.config["head"]], plain.state["statistics"]
        logits = _logits(head, kept["means"][_live(kept)], _live(kept))
        guess = temperature(logits, np.arange(len(logits)))
        return dataclasses.replace(plain, temperature=guess), None
    fitted = temperature(logits, truth)
    if prior := _prior(model):  # A few probes should not overturn it.
        trust = len(truth) / (len(truth) + _PROBES_WORTH_OF_PRIOR)
        fitted = fitted**trust * prior ** (1 - trust)
    is_fresh = ~probes["is_carried"]
    shares = special.softmax(logits[is_fresh] / fitted, axis=1)
    scores = Scores(model.classes, truth[is_fresh], shares.argmax(axis=1), shares.max(axis=1))
    return dataclasses.replace(plain, temperature=fitted, is_calibrated=True), scores or None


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


def _that_can_leave(state: Arrays) -> Arrays:
    """Returns the probes whose class has another image."""
    kept = state["statistics"]
    none = {"embeddings": kept["means"][:0], "labels": kept["counts"][:0]}
    probes = state.get("probes", none | {"is_carried": np.zeros(0, bool)})
    return {name: rows[kept["counts"][probes["labels"]] > 1] for name, rows in probes.items()}


def _cross_validated(model: Trained, features: Features, labels: Labels) -> tuple[Trained, _Logits]:
    """Returns the model with its head refitted, and the probes' logits as if they were unseen."""
    config, kept = model.recipe(), model.state["statistics"]
    live = _live(kept)
    logits, inverse_counts = np.zeros((2, len(labels), len(live)))
    spreads = np.zeros(len(labels))
    for fold in _folds(labels):
        rest = statistics.added(kept, features[fold], labels[fold], sign=-1)
        if config.head == "class_mean":
            logits[fold] = _logits(statistics.nearest_mean(rest), features[fold], live)
            continue
        inverse = stages.precision(rest, config)
        logits[fold] = _logits(statistics.discriminant(rest, inverse), features[fold], live)
        gaps = features[fold] - rest["means"][labels[fold]]
        spreads[fold] = ((gaps @ inverse) * gaps).sum(axis=1) / (
            1 + 1 / rest["counts"][labels[fold]]
        )
        inverse_counts[fold] = 1 / rest["counts"][live]

    # The mean of n images is off by 1/n of a class's squared spread. That distance counts against
    # a small class for every image, so it is given back.
    credit = _SMALL_CLASS_CORRECTION * np.median(spreads) / 2 if len(labels) else 0
    head = stages.fit(config.head, model.state, config, len(model.task_sizes))
    head["bias"][live] += credit / kept["counts"][live]
    state = model.state | {"heads": {config.head: head}}
    return dataclasses.replace(model, state=state), logits + credit * inverse_counts


def _prior(model: Trained) -> float | None:
    """Returns what is known of the temperature apart from the probes."""
    was_trained_at = model.config["train"]["temperature"]
    is_closed_form = model.config["head"] in heads.CLOSED_FORM
    return model.prior_temperature or (None if is_closed_form else was_trained_at)


def _live(kept: Statistics) -> Labels:
    return np.flatnonzero(kept["counts"])


def _logits(head: Linear, features: Features, columns: Labels) -> _Logits:
    return features @ head["kernel"][:, columns] + head["bias"][columns]


def _folds(labels: Labels) -> list[Bool[np.ndarray, " examples"]]:
    """Deals each class's probes to the folds in turn, so that no fold empties a class."""
    fold_of = (rank_in_class(labels) + labels) % _FOLDS
    return [fold_of == fold for fold in np.unique(fold_of)]
