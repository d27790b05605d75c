"""The page of an evaluation: what was taken for what, with the images."""

import collections
import logging
from collections.abc import Iterable
from pathlib import Path

from clvit.classifier import evaluation
from clvit.classifier.evaluation import Evaluation, Observed
from clvit.classifier.model import SavedModel
from clvit.classifier.predictor import Predictor
from clvit.data.images.decoder import Decoding
from clvit.data.labelled import Source
from clvit.review import charts, pages
from clvit.review.pages import Section, Shelf

log = logging.getLogger(__name__)

_MOST_ON_A_SHELF = 14


def evaluate(
    predictor: Predictor,
    source: Source,
    model: SavedModel | None,
    rate: float | None,
    coverage: float | None,
    report: Path | None,
) -> Evaluation:
    """Scores the model on the source, and writes a page into the folder `report`, if given."""
    if report:
        pages.prepare(report)
    observed = evaluation.observe(predictor, source, model, rate, coverage)
    result = evaluation.summary(observed, model)
    if report:
        name = (source.test or source.train).name
        log.info("Wrote %s.", _page(report, name, observed, result, predictor.backbone.decoding))
    return result


def _page(
    folder: Path, name: str, observed: Observed, result: Evaluation, decoding: Decoding
) -> Path:
    known, others = observed.where(True), observed.where(False)
    figures = {
        "Images": f"{result.images:,}",
        "Accuracy": f"{result.accuracy:.1f}%",
        "Mistakes": f"{sum(one['images'] for one in result.confusions):,}",
        "Calibration error": f"{result.calibration_error:.1f} points",
    }
    note = f"The commonest come first, each with its {_MOST_ON_A_SHELF} surest images at most."
    likeliest = (next(iter(one.top)) for one in known.predictions)
    sections = [Section("Mistakes", note, _shelves(known, likeliest))]
    if result.unknown:
        figures["Unknown images caught"] = f"{result.unknown.caught:.1f}%"
        answers = (one.label for one in others.predictions)
        sections.append(Section("Unknown images that passed", note, _shelves(others, answers)))
    if result.known_rejected is not None:
        figures["Known images called unknown"] = f"{result.known_rejected:.1f}%"
    return pages.write(folder, f"Evaluation on {name}", figures, sections, decoding, known.scores())


def _shelves(observed: Observed, answers: Iterable[str]) -> list[Shelf]:
    """Gathers the images by their label and their wrong answer. An empty answer is not wrong."""
    by_pair, places = collections.defaultdict(list), {n: k for k, n in enumerate(observed.classes)}
    rows = zip(observed.predictions, observed.images, observed.labels, answers, strict=True)
    for prediction, image, label, answer in sorted(rows, key=lambda row: -row[0].probability):
        if answer and answer != label:
            by_pair[label, answer].append((image, f"{prediction.probability:.0%} sure"))
    return [
        Shelf(
            f"{label} taken for {answer} ({len(cards):,})",
            cards[:_MOST_ON_A_SHELF],
            charts.anchor(places[label], places[answer]) if label in places else "",
        )
        for (label, answer), cards in sorted(by_pair.items(), key=lambda item: -len(item[1]))
    ]
