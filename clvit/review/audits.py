"""Finds a source's likely wrong labels, its copies and its outliers."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from clvit.classifier.model import SavedModel
from clvit.classifier.predictor import Predictor
from clvit.classifier.scores import Scores
from clvit.data.examples import Indices
from clvit.data.images import near_duplicates
from clvit.data.labelled import Source
from clvit.data.sources import names
from clvit.review import audit_page, inventory, labelling, pages, suspects
from clvit.review.findings import Case, Finding, Findings
from clvit.review.inventory import LEARNED, Item
from clvit.review.left_out import Mask

log = logging.getLogger(__name__)

_MOST_COPIES = 16  # More are frames of one scene, and without them a class might have no images.


def audit(
    predictor: Predictor,
    source: Source | None,
    model: SavedModel | None,
    report: Path | None = None,
    model_dir: Path | None = None,
) -> list[Finding]:
    """Returns the findings by problem, the most suspect first, and writes any `report`.

    Without a `source`, it audits all that the model has learned. The command that the report
    shows for applying its corrections names `model_dir`.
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
    audited = [one for one in items if one.place != LEARNED]
    log.info(
        "Checked %s images. Doubtful labels: %s. Copies: %s. Outliers: %s.",
        *(f"{number:,}" for number in (len(audited), *map(len, by_problem.values()))),
    )
    if report:
        title = f"Audit of {source.name if source else 'the learned images'}"
        figures = audit_page.figures(len(audited), by_problem, scores)
        sections = audit_page.sections(audited, by_problem, scores, model)
        page = labelling.write(report, title, figures, sections, predictor, model_dir, scores)
        log.info("Open %s in a browser to see the images and correct their labels.", page)
    return Findings(one.finding for own in by_problem.values() for one in own)


def _warn_if_memorised(items: Sequence[Item], model: SavedModel | None) -> None:
    if model and model.has_trained:
        learned = model.images.row_of
        if any(one.place != LEARNED and one.image.digest in learned for one in items):
            log.warning(
                "This model was fine-tuned on these images, so it may have memorised their wrong "
                "labels. A model that is made with --config=frozen finds more of them."
            )


def _judged(items: Sequence[Item], originals: Indices) -> tuple[list[Case], Scores | None]:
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


def _copies(items: Sequence[Item], originals: Indices) -> Iterator[Case]:
    for item, original in zip(items, map(items.__getitem__, originals), strict=True):
        if item is not original and item.place != LEARNED:
            is_across = item.place != original.place
            score = 3 if item.label != original.label else 2 if is_across else 1
            yield _case(item, "duplicate", original.image.name, score, original)


def _case(
    item: Item, problem: str, suggestion: str, score: float, original: Item | None = None
) -> Case:
    finding = Finding(item.image.name, item.label, problem, suggestion, float(score))
    return Case(finding, item, original)
