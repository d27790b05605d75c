"""Lays out the page of an audit: the findings, and then every image under its class."""

import collections
from collections.abc import Iterator, Mapping, Sequence

from clvit.classifier.finder import is_there
from clvit.classifier.model import SavedModel
from clvit.classifier.scores import Scores
from clvit.review import charts, labelling
from clvit.review.findings import Case
from clvit.review.inventory import LEARNED, TEST, Item
from clvit.review.labelling import Card, Entry, Section, Shelf

_KINDS_OF_COPY = {1: "A copy", 2: "A copy across training and test", 3: "A copy with another label"}


def figures(count: int, cases: Mapping[str, list[Case]], scores: Scores | None) -> dict[str, str]:
    """Returns the numbers at the top of the page."""
    titles = "Images", "Doubtful labels", "Copies", "Outliers"
    numbers = count, *map(len, cases.values())
    shown = {title: f"{number:,}" for title, number in zip(titles, numbers, strict=True)}
    return shown | ({"Held-out accuracy": f"{scores.accuracy:.1f}%"} if scores else {})


def sections(
    items: Sequence[Item],
    cases: Mapping[str, list[Case]],
    scores: Scores | None,
    model: SavedModel | None,
) -> list[Section]:
    """Returns the sections for the audited `items`, and their `cases` by problem."""
    learned = model.class_of_image if model else {}
    labels, copies, outliers = cases.values()
    originals = [one.original for one in copies if one.original]
    entries = {item: _entry(item, learned) for item in {*items, *originals}}
    doubtful = [*_doubtful(labels, entries, scores.classes if scores else [])]
    far = [Card(entries[one.item], f"Score {one.finding.score:.1f}") for one in outliers]
    pairs = [
        Shelf(
            _KINDS_OF_COPY[int(one.finding.score)],
            [Card(entries[original], "Original"), Card(entries[one.item], "Copy")],
        )
        for one, original in zip(copies, originals, strict=True)
    ]
    by_class, moved = collections.defaultdict(list), []
    for item, entry in zip(items, map(entries.__getitem__, items), strict=True):
        by_class[item.label].append(Card(entry, "Test image" if item.place == TEST else ""))
        if item.place != TEST and entry.learned not in ("", entry.label):
            moved.append(Card(entry, f"Learned as {entry.learned}", entry.learned))
    of_moved = Section(
        "Learned under another label",
        "The model has another label for these, perhaps from an earlier correction. Accept that "
        "label to keep it. Otherwise the table replaces it with the one in the box.",
        _alone(moved),
    )
    return [
        Section(
            "Doubtful labels",
            "These look more like another class, the likeliest mistakes first. A hard image with "
            "the right label is listed too, so look before you accept.",
            _alone(doubtful),
        ),
        Section("Copies", "A copy may be resized, mirrored or turned.", pairs, are_inline=True),
        Section(
            "Outliers", "These are blank or unlike every class, the oddest first.", _alone(far)
        ),
        *([of_moved] if moved else []),
        Section(
            "All images",
            "Every image, under the label that it had when this page was made.",
            [Shelf(name, cards) for name, cards in sorted(by_class.items())],
        ),
    ]


def _entry(item: Item, learned: Mapping[bytes, str]) -> Entry:
    image, path = item.image, labelling.path_of(item.image)
    if item.is_from_model and item.place != LEARNED and is_there(image):
        path = image.name
    return Entry(image, path, item.label, item.place, learned.get(image.digest, ""))


def _doubtful(
    cases: Sequence[Case], entries: Mapping[Item, Entry], classes: Sequence[str]
) -> Iterator[Card]:
    """The confusion matrix links to the first card of each pair of classes."""
    places, linked = {name: place for place, name in enumerate(classes)}, set()
    for one in cases:
        pair = label, suggestion = one.finding.label, one.finding.suggestion
        anchor = "" if pair in linked else charts.anchor(places[label], places[suggestion])
        linked.add(pair)
        yield Card(entries[one.item], f"Score {one.finding.score:.1f}", suggestion, anchor)


def _alone(cards: Sequence[Card]) -> list[Shelf]:
    return [Shelf("", cards)] if cards else []
