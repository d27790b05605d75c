"""Writes a page on which images are labelled, and which saves a table for `learn --relabel`.

The page is one file. Its script draws the images a batch at a time, from data within the page.
"""

import base64
import dataclasses
import hashlib
import itertools
import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from clvit.classifier import locations
from clvit.classifier.predictor import Predictor
from clvit.classifier.scores import Scores
from clvit.data.labelled import ImageRef
from clvit.data.sources import names
from clvit.data.sources.formats import reviewed
from clvit.review import pages

log = logging.getLogger(__name__)

TABLE = "clvit-labels.csv"
MOST_THUMBNAILS = 5_000  # They take about 35 MB. The browser reads other images from their files.
MOST_IMAGES = 200_000  # Each takes about 200 bytes.
FIRST_CARDS = 200  # A section draws at least this many before it is asked for more.

_SIDE = 176
_TEMPLATES = Path(__file__).with_name("templates")
_SCRIPTS = "labels.js", "cards.js", "controls.js"


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """An image, which is one row of the table however many cards show it.

    Attributes:
        image: The image. Those with the same digest change their labels together.
        path: Where `learn` will find it. Without a path its label cannot be changed.
        label: Its label before any change, if it has one.
        split: Whether it is to be learned or only scored.
        learned: The class under which the model has learned it, if that is known.
    """

    image: ImageRef
    path: str
    label: str = ""
    split: str = names.TRAIN
    learned: str = ""


@dataclasses.dataclass(frozen=True)
class Card:
    """An image in one place on the page, with a label to accept. A link to `anchor` leads here."""

    entry: Entry
    note: str = ""
    suggestion: str = ""
    anchor: str = ""


@dataclasses.dataclass(frozen=True)
class Shelf:
    """Cards under one heading. If it `is_group`, one name can be given to them all."""

    title: str
    cards: Sequence[Card]
    note: str = ""
    is_group: bool = False


@dataclasses.dataclass(frozen=True)
class Section:
    """Shelves, the most telling first. Small ones `are_inline`, and stand side by side."""

    title: str
    note: str
    shelves: Sequence[Shelf]
    are_inline: bool = False


def path_of(image: ImageRef) -> str:
    """Returns the absolute path of an image's file, or "" if it is in memory."""
    return locations.absolute(image.origin) if isinstance(image.origin, os.PathLike) else ""


def write(
    folder: Path,
    title: str,
    figures: Mapping[str, str],
    sections: Sequence[Section],
    predictor: Predictor,
    model_dir: Path | None = None,
    scores: Scores | None = None,
) -> Path:
    """Writes the page and returns its path. Its commands name `model_dir`, if that is known."""
    pages.prepare(folder)
    every = _by_priority(sections)
    entries = every[:MOST_IMAGES]
    if left_out := len(every) - len(entries):
        log.warning("A page holds %s images, so it lacks %s.", f"{MOST_IMAGES:,}", f"{left_out:,}")
    embedded = [one.image for one in entries[:MOST_THUMBNAILS]]
    jpegs = pages.thumbnails(embedded, predictor.backbone.decoding, _SIDE)
    images = [*itertools.starmap(_image_data, itertools.zip_longest(entries, jpegs))]
    places = {entry: place for place, entry in enumerate(entries)}
    shelves = [[_shelf_data(one, places) for one in section.shelves] for section in sections]
    # The same images under the same labels, or in the same groups, find their earlier work again.
    members = (
        (images[card["image"]]["key"], entries[card["image"]].label or shelf["title"])
        for own in shelves
        for shelf in own
        for card in shelf["cards"]
    )
    data = {
        "id": _hash(repr(sorted({*members})).encode()),
        "images": images,
        "sections": [[one for one in own if one["cards"]] for own in shelves],
        "classes": [*predictor.classes],
        "header": reviewed.HEADER,
        "table": TABLE,
        "model": shlex.quote(locations.absolute(model_dir)) if model_dir else "MODEL_DIR",
        "firstCards": FIRST_CARDS,
    }
    script = "\n".join((_TEMPLATES / name).read_text("utf-8") for name in _SCRIPTS)
    return pages.render(
        folder,
        "labelling.html",
        scores,
        title=title,
        figures=figures,
        sections=sections,
        anchors={c.anchor for s in sections for own in s.shelves for c in own.cards[:FIRST_CARDS]},
        data=data,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        embedded=len(embedded),
        left_out=left_out,
        fixed=sum("path" not in one for one in images),
    )


def _by_priority(sections: Sequence[Section]) -> list[Entry]:
    """Takes the shelves of a section in turns, so that a limit cuts off only their ends."""
    turns = (itertools.zip_longest(*(one.cards for one in own.shelves)) for own in sections)
    return [*{card.entry: None for own in turns for turn in own for card in turn if card}]


def _image_data(entry: Entry, jpeg: str | None) -> dict[str, str]:
    path = entry.path if reviewed.can_name(entry.path) else ""
    fields = {
        "key": _hash(os.fsencode(entry.path) + entry.image.digest),
        "content": entry.image.digest.hex(),
        "path": path,
        "name": "" if path else entry.image.name,
        "label": entry.label,
        "split": entry.split,
        "learned": entry.learned,
        "jpeg": jpeg,
    }
    return {name: value for name, value in fields.items() if value}


def _shelf_data(shelf: Shelf, places: Mapping[Entry, int]) -> dict[str, Any]:
    cards = [
        {"image": places[card.entry]} | {k: v for k, v in vars(card).items() if v and k != "entry"}
        for card in shelf.cards
        if card.entry in places
    ]
    return {"title": shelf.title, "note": shelf.note, "isGroup": shelf.is_group, "cards": cards}


def _hash(content: bytes) -> str:
    """All local pages may share the browser's storage, so that gets hashes and never a path."""
    return hashlib.sha256(content).hexdigest()[:16]
