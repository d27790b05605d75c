"""Finds a source's likely wrong labels, its copies and its outliers."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from clvit.classifier.model import SavedModel
from clvit.classifier.predictor import Predictor
from clvit.classifier.scores import Scores
from clvit.data.examples import Indices
from clvit.data.images import near_duplicates
from clvit.data.images.decoder import Decoding
from clvit.data.labelled import Source
from clvit.data.sources import names
from clvit.review import charts, inventory, notebooks, pages, suspects
from clvit.review.inventory import LEARNED, Item
from clvit.review.left_out import Mask
from clvit.review.pages import Section, Shelf

log = logging.getLogger(__name__)

_MOST_COPIES = 16  # More are frames of one scene, and without them a class might have no images.
_KINDS_OF_COPY = {1: "A copy", 2: "A copy across training and test", 3: "A copy with another label"}


@dataclasses.dataclass(frozen=True)
class Finding:
    """An image to look at.

    Attributes:
        path: The image's.
        label: Its class in the source, as the model names that.
        problem: "label", "duplicate" or "outlier".
        suggestion: The likelier class, or the image that it is a copy of, or else "".
        score: For "label", the odds against it as a power of ten. For "duplicate", 3 if the two
            labels differ, 2 if only one image is for training, and else 1. For "outlier", its
            distance from the nearest class, in standard deviations of all images'.
    """

    path: str
    label: str
    problem: str
    suggestion: str
    score: float

    def _repr_html_(self) -> str:
        return notebooks.html("finding", self)


class Findings(list[Finding]):
    """A list that a notebook shows as a table with thumbnails."""

    def _repr_html_(self) -> str:
        return notebooks.html("findings", self)


@dataclasses.dataclass(frozen=True)
class _Case:
    """A finding, with its images."""

    finding: Finding
    item: Item
    original: Item | None = None


def audit(
    predictor: Predictor,
    source: Source | None,
    model: SavedModel | None,
    report: Path | None = None,
) -> list[Finding]:
    """Returns the findings by problem, the most suspect first, and writes any `report`.

    Without a `source`, it audits all that the model has learned.
    """
    if report:
        pages.prepare(report)
    if source:
        items = inventory.take(predictor, source, model)
    else:
        items = inventory.take_learned(predictor, model)
    _warn_if_memorised(items, model)
    originals = inventory.originals(items)
    judged, scores = _judged(items, originals)
    cases = sorted([*judged, *_copies(items, originals)], key=lambda one: -one.finding.score)
    by_problem = {
        problem: [one for one in cases if one.finding.problem == problem]
        for problem in ("label", "duplicate", "outlier")
    }
    count = sum(one.place != LEARNED for one in items)
    log.info(
        "Of %s images, %s have a doubtful label, %s are copies and %s are outliers.",
        *(f"{number:,}" for number in (count, *map(len, by_problem.values()))),
    )
    if report:
        decoding = predictor.backbone.decoding
        log.info("Wrote %s.", _page(report, source, count, by_problem, scores, decoding))
    return Findings(one.finding for own in by_problem.values() for one in own)


def _warn_if_memorised(items: Sequence[Item], model: SavedModel | None) -> None:
    if model and model.has_trained:
        learned = model.images.row_of
        if any(one.place != LEARNED and one.image.digest in learned for one in items):
            log.warning(
                "This model was fine-tuned on these images, so it may have memorised their wrong "
                "labels. A model that is made with --config=frozen finds more of them."
            )


def _judged(items: Sequence[Item], originals: Indices) -> tuple[list[_Case], Scores | None]:
    """Returns the doubtful labels and the outliers, and the held-out answers for the source."""
    has_inputs = np.array([one.inputs is not None for one in items])
    items = [one for one in items if one.inputs is not None]
    classes = [*dict.fromkeys(one.label for one in items)]
    places = {name: place for place, name in enumerate(classes)}
    labels = np.array([places[one.label] for one in items])
    stand_ins, is_witness = _witnesses(originals[has_inputs], labels)
    if np.bincount(labels, is_witness).max() < 2:
        log.warning("No class has two different images, so only copies were looked for.")
        return [], None
    if len(classes) < 2:
        log.warning("There is only one class to go by, so no label can be found wrong.")
    found = suspects.judge(inventory.inputs_of(items), labels, is_witness)
    found = suspects.Verdicts(*(values[stand_ins] for values in vars(found).values()))
    is_audited = np.array([one.place != LEARNED for one in items])
    is_alone = is_audited & np.isnan(found.odds)
    if is_alone.any():
        alone = dict.fromkeys(classes[label] for label in labels[is_alone])
        log.warning("Too few images to check their labels: %s.", names.listed(alone))
    # A blank picture lies amid the classes as often as beyond them.
    is_flat = near_duplicates.are_flat(inventory.fingerprints_of(items))
    is_blank = is_flat & (2 * np.bincount(labels, is_flat) < np.bincount(labels))[labels]
    is_judged = is_audited & ~is_alone
    cases = [
        _case(items[k], "label", classes[found.answers[k]], found.odds[k])
        for k in np.flatnonzero(is_judged & found.is_mislabelled)
    ] + [
        _case(items[k], "outlier", "", max(found.strangeness[k], suspects.LEAST_STRANGENESS))
        for k in np.flatnonzero(is_judged & (found.is_outlier | is_blank))
    ]
    held_out = (values[is_judged] for values in (labels, found.answers, found.confidence))
    return cases, Scores(classes, *held_out)


def _witnesses(groups: Indices, labels: Indices) -> tuple[Indices, Mask]:
    """Returns the image whose verdict each takes, and those that the others are judged by.

    Copies would vouch for one another. So one stands for them all, and none if their labels differ.
    """
    own = np.arange(len(groups))
    _, first, group, sizes = np.unique_all(groups)
    is_scene = sizes[group] > _MOST_COPIES
    is_disputed = np.isin(group, group[labels != labels[first[group]]]) & ~is_scene
    stand_ins = np.where(is_scene | is_disputed, own, first[group])
    return stand_ins, (stand_ins == own) & ~is_disputed


def _copies(items: Sequence[Item], originals: Indices) -> Iterator[_Case]:
    for item, original in zip(items, map(items.__getitem__, originals), strict=True):
        if item is not original and item.place != LEARNED:
            is_across = item.place != original.place
            score = 3 if item.label != original.label else 2 if is_across else 1
            yield _case(item, "duplicate", original.image.name, score, original)


def _case(
    item: Item, problem: str, suggestion: str, score: float, original: Item | None = None
) -> _Case:
    finding = Finding(item.image.name, item.label, problem, suggestion, float(score))
    return _Case(finding, item, original)


def _page(
    folder: Path,
    source: Source | None,
    count: int,
    by_problem: dict[str, list[_Case]],
    scores: Scores | None,
    decoding: Decoding,
) -> Path:
    labels, doubles, outliers = by_problem.values()
    figures = {"Images": count, "Doubtful labels": len(labels)}
    figures |= {"Copies": len(doubles), "Outliers": len(outliers)}
    sections = [
        Section(
            "Doubtful labels",
            "Each image is judged by all the others. The likeliest mistakes come first.",
            [*_label_shelves(labels, scores.classes)] if scores else [],
        ),
        Section(
            "Copies",
            "Each stands to the right of its original, which it may resize, mirror or turn.",
            [
                Shelf(
                    _KINDS_OF_COPY[int(one.finding.score)],
                    [(own.image, own.label) for own in (one.original, one.item) if own],
                )
                for one in doubles
            ],
        ),
        Section(
            "Outliers",
            "These are blank or far from every class, the farthest first.",
            [
                Shelf(one.item.label, [(one.item.image, f"Score {one.finding.score:.1f}")])
                for one in outliers
            ],
        ),
    ]
    shown = {name: f"{number:,}" for name, number in figures.items()}
    if scores:
        shown["Held-out accuracy"] = f"{scores.accuracy:.1f}%"
    title = f"Audit of {source.name if source else 'the learned images'}"
    return pages.write(folder, title, shown, sections, decoding, scores)


def _label_shelves(cases: Sequence[_Case], classes: Sequence[str]) -> Iterator[Shelf]:
    places, linked = {name: place for place, name in enumerate(classes)}, set()
    for one in cases:
        pair = one.finding.label, one.finding.suggestion
        anchor = "" if pair in linked else charts.anchor(*(places[name] for name in pair))
        linked.add(pair)
        cards = [(one.item.image, f"Score {one.finding.score:.1f}")]
        yield Shelf("{} → {}?".format(*pair), cards, anchor)
