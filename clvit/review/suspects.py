"""Which labels are likely wrong, and which images belong to no class, from features alone."""

import dataclasses

import numpy as np
from jaxtyping import Float
from scipy import special

from clvit.data.examples import positions_by_class
from clvit.heads.statistics import Features, Labels
from clvit.review.left_out import Gaussians, Mask, pieces, unit

Values = Float[np.ndarray, " examples"]

LEAST_ODDS = 1.0  # Ten to one against a label.
LEAST_STRANGENESS = 3.0

_DISTRUSTED_ODDS = 2.0
_SAMPLE = 2048  # Images that set the temperature.
_TEMPERATURES = np.geomspace(2, 2000, 28)  # True Gaussians would have 2.
_RANDOM_LABELS = 0.05
_NEIGHBOURS, _MOST_PEERS = 3, 1000


@dataclasses.dataclass(frozen=True)
class Verdicts:
    """What the other images say of each.

    Attributes:
        answers: The likeliest class.
        confidence: Its probability.
        rivals: The likeliest class but for the image's own.
        odds: Against the image's label, as a power of ten. NaN if its class has no other image.
        strangeness: How far it lies from the nearest class, in standard deviations of all images.
    """

    answers: Labels
    confidence: Values
    rivals: Labels
    odds: Values
    strangeness: Values

    @property
    def is_mislabelled(self) -> Mask:
        """Whether the label is in doubt."""
        return (self.odds > LEAST_ODDS) & (self.answers == self.rivals)

    @property
    def is_outlier(self) -> Mask:
        """Whether the image is unlike every class."""
        return self.strangeness > LEAST_STRANGENESS


def judge(features: Features, labels: Labels, is_witness: Mask | None = None) -> Verdicts:
    """Judges each image by the other witnesses, by default all. Some class must have two.

    Wrong labels blur the classes, so a second round does without those that the first exposed. A
    Gaussian misjudges the odd corners of a class, so the nearest images have half the say.
    """
    is_witness = np.ones(len(labels), bool) if is_witness is None else is_witness
    trusted = is_witness & ~(_round(features, labels, is_witness).odds > _DISTRUSTED_ODDS)
    is_depleted = np.bincount(labels, trusted) < 2
    found = _round(features, labels, trusted | (is_witness & is_depleted[labels]))
    if not (is_judged := np.isfinite(found.odds)).any():
        return found
    directions = unit(features)
    gaps = np.subtract(
        *(_nearness(directions, labels, is_witness, own) for own in (found.rivals, labels))
    )
    scale = found.odds[is_judged].std() / (gaps[is_judged].std() or np.inf)
    return dataclasses.replace(found, odds=(found.odds + scale * gaps) / 2)


def _nearness(directions: Features, labels: Labels, is_witness: Mask, asked: Labels) -> Values:
    """Returns each image's mean cosine with the nearest other witnesses of its `asked` class."""
    found, count = np.zeros(len(labels)), labels.max() + 1
    by_class = (positions_by_class(own, count) for own in (labels, asked))
    for members, askers in zip(*by_class, strict=True):
        peers = members[is_witness[members]]
        peers = peers[:: len(peers) // _MOST_PEERS + 1]
        for rows in map(askers.__getitem__, pieces(len(askers))):
            cosines = np.ma.array(
                directions[rows] @ directions[peers].T, mask=rows[:, None] == peers
            )
            best = np.ma.sort(cosines, endwith=False)[:, -_NEIGHBOURS:]
            found[rows] = best.mean(axis=1).filled(0) if len(peers) else 0
    return found


def _round(features: Features, labels: Labels, is_witness: Mask) -> Verdicts:
    classes = Gaussians.fit(features[is_witness], labels[is_witness], labels.max() + 1)
    has_peers = classes.counts[labels] > is_witness

    def distances(rows: slice | np.ndarray) -> Float[np.ndarray, "examples classes"]:
        return classes.distances(features[rows], labels[rows], is_witness[rows])

    sample = np.flatnonzero(is_witness & has_peers)
    sample = sample[:: len(sample) // _SAMPLE + 1]
    divisor = _temperature(distances(sample), labels[sample])

    found = []
    for rows in pieces(len(labels)):
        far = distances(rows)
        logits, own = -far / divisor, (np.arange(len(far)), labels[rows])
        answers, confidence = logits.argmax(axis=1), special.softmax(logits, axis=1).max(axis=1)
        for_label = np.where(has_peers[rows], logits[own], np.nan)
        logits[own] = -np.inf
        odds = (special.logsumexp(logits, axis=1) - for_label) / np.log(10)
        found.append((answers, confidence, logits.argmax(axis=1), odds, np.sqrt(far.min(axis=1))))
    answers, confidence, rivals, odds, nearest = map(np.concatenate, zip(*found, strict=True))
    return Verdicts(
        answers, confidence, rivals, odds, _standardised(nearest, is_witness & has_peers)
    )


def _temperature(distances: Float[np.ndarray, "examples classes"], labels: Labels) -> float:
    """Returns the highest divisor of the distances under which the labels are nearly likeliest.

    A share of the labels is taken to be random. Else one far wrong label would hide in the doubt
    that it casts on every answer.
    """
    beyond_own = (distances - distances[np.arange(len(labels)), labels][:, None]).astype(np.float32)
    shares = np.exp([-special.logsumexp(-beyond_own / float(one), axis=1) for one in _TEMPERATURES])
    fits = np.log((1 - _RANDOM_LABELS) * shares + _RANDOM_LABELS / distances.shape[1]).sum(axis=1)
    return float(_TEMPERATURES[fits > fits.max() - 1].max())


def _standardised(values: Values, is_usual: Mask) -> Values:
    """Uses the median and its deviation, which the outliers themselves do not move."""
    gaps = values - np.median(values[is_usual])
    return gaps / (np.median(np.abs(gaps[is_usual])) / special.ndtri(0.75) or np.inf)
