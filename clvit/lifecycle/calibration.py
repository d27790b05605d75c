"""Fits a model's head and its temperature, and says how well it does on images it has not seen.

A probe is an image whose embedding the state's "probes" keeps for this. A closed-form head has
learned them too, and is cross-validated by taking them out of its statistics a fold at a time. Any
other head never trained on them. Probes that were carried along with the statistics still serve
the temperature, but cannot show forgetting, so they are not scored.
"""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float
from scipy import optimize, special

from clvit.data.examples import Examples, rank_in_class
from clvit.heads.base import Head, Kept
from clvit.heads.carrying import AffineMap
from clvit.heads.statistics import Features, Labels
from clvit.inference.evaluator import Evaluator
from clvit.inference.surveys import Survey
from clvit.lifecycle import ledger
from clvit.lifecycle.copy_groups import CopyGroups
from clvit.lifecycle.predictor import predictor_of
from clvit.lifecycle.saved import Trained
from clvit.lifecycle.scores import Scores
from clvit.store import Arrays

_Logits = Float[np.ndarray, "examples classes"]
_FOLDS = 5
_PROBES_WORTH_OF_PRIOR = 50
_PROBES_IN_ALL, _PROBES_PER_CLASS = 4096, (4, 200)


def with_probes(
    state: Arrays, embeddings: Features, labels: Labels, digests: np.ndarray, groups: CopyGroups
) -> Arrays:
    """Adds probes. A class that has too many keeps the groups of lowest digest, a fair sample."""
    new = {"embeddings": embeddings, "labels": labels, "digests": digests}
    new["is_carried"] = np.zeros(len(labels), bool)
    before = state.get("probes", {name: rows[:0] for name, rows in new.items()})
    joined = {name: np.concatenate([before[name], new[name]]) for name in new}
    order = np.lexsort(
        [*joined["digests"].T, *groups.keys_of(joined["digests"]).T, joined["labels"]]
    )
    quota = np.clip(_PROBES_IN_ALL // len(np.unique(joined["labels"])), *_PROBES_PER_CLASS)
    kept = order[rank_in_class(joined["labels"][order]) < quota]
    return state | {"probes": {name: rows[kept] for name, rows in joined.items()}}


def probing(head: Head, evaluator: Evaluator, examples: Examples, groups: CopyGroups) -> Survey:
    """Returns the stage that makes probes of `examples`."""

    def keep(state: Arrays, embeddings: Features) -> Arrays:
        digests = ledger.digests_of(examples)
        return with_probes(state, head.inputs(embeddings), examples.labels, digests, groups)

    return Survey("probes", evaluator, examples, evaluator.embed, keep)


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
    head, plain = model.head(), dataclasses.replace(model, temperature=1.0)
    kept = model.state.get("statistics", {}).get(head.name, {})
    groups = CopyGroups.of(model.state.get("learned", {}))
    probes = _without_copies_elsewhere(model.state.get("probes", {}), groups)
    if head.is_closed_form:
        probes, folds = _in_folds(probes, kept, groups)
        inputs, labels = probes["embeddings"], probes["labels"]
        fitted, logits = head.cross_validate(kept, inputs, labels, folds)
        plain = dataclasses.replace(plain, state=model.state | {"heads": {head.name: fitted}})
        logits = logits[:, model.live_columns]
    elif probes:
        logits, labels = predictor_of(plain).logits(probes["embeddings"]), probes["labels"]
    else:
        return model, None
    places = {name: place for place, name in enumerate(model.classes)}
    truth = np.array([places[model.names[label] or ""] for label in labels], int)
    unchanged = dataclasses.replace(plain, temperature=model.temperature)
    if len(model.classes) < 2 or (model.is_calibrated and not len(labels)):
        return unchanged, None
    if not len(labels):  # With nothing to go by, each class's mean stands in as one right answer.
        logits = predictor_of(plain).logits(kept["means"][model.live_columns])
        guess = temperature(logits, np.arange(len(logits)))
        return dataclasses.replace(plain, temperature=guess), None
    divisor = temperature(logits, truth)
    if prior := _prior(model):  # A few probes should not overturn it.
        trust = len(truth) / (len(truth) + _PROBES_WORTH_OF_PRIOR)
        divisor = divisor**trust * prior ** (1 - trust)
    is_fresh = ~probes["is_carried"]
    shares = special.softmax(logits[is_fresh] / divisor, axis=1)
    scores = Scores(model.classes, truth[is_fresh], shares.argmax(axis=1), shares.max(axis=1))
    return dataclasses.replace(plain, temperature=divisor, is_calibrated=True), scores or None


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


def _without_copies_elsewhere(probes: Arrays, groups: CopyGroups) -> Arrays:
    """Leaves out each probe that has a near-copy which is no probe, and so stays in the model."""
    if not probes or not (is_whole := groups.are_whole(probes["digests"])).any():
        return {}
    return _chosen(probes, is_whole)


def _in_folds(
    probes: Arrays, kept: Kept, groups: CopyGroups
) -> tuple[Arrays, list[Bool[np.ndarray, " examples"]]]:
    """Deals each class's groups to the folds in turn, but for those that would empty a class."""
    if not probes:
        none = {"embeddings": kept["means"][:0], "labels": kept["counts"][:0]}
        return none | {"is_carried": np.zeros(0, bool)}, []
    labels, firsts = probes["labels"], groups.firsts(probes["digests"])
    leaders, group = np.unique(firsts, return_inverse=True)
    fold_of = ((rank_in_class(labels[leaders]) + labels[leaders]) % _FOLDS)[group]
    cells = labels * _FOLDS + fold_of
    can_leave = np.bincount(cells)[cells] < kept["counts"][labels]
    fold_of = fold_of[can_leave]
    return _chosen(probes, can_leave), [fold_of == fold for fold in np.unique(fold_of)]


def _chosen(probes: Arrays, is_chosen: Bool[np.ndarray, " examples"]) -> Arrays:
    return {name: rows[is_chosen] for name, rows in probes.items()}


def _prior(model: Trained) -> float | None:
    """Returns what is known of the temperature apart from the probes."""
    was_trained_at = model.config["train"]["temperature"]
    return model.prior_temperature or (None if model.head().is_closed_form else was_trained_at)
