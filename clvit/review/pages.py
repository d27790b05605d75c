"""Writes a page of thumbnails and charts. It is one file, with no script and no link out."""

import base64
import dataclasses
import io
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jinja2
from PIL import Image

from clvit.classifier.scores import Scores
from clvit.data.images.decoder import Decoding
from clvit.data.labelled import ImageRef
from clvit.errors import UserError
from clvit.review import charts
from clvit.storage import files
from clvit.version import __version__

NAME = "index.html"
MOST_CARDS = 400  # In a section. They take about 2 MB.
TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)

_SIGNATURE = b'<meta name="generator" content="clvit review">'
_SIDE = 128
_LONGEST_PATH = 48


@dataclasses.dataclass(frozen=True)
class Shelf:
    """Images under one heading, each with a note. A link to `anchor` leads here."""

    title: str
    cards: Sequence[tuple[ImageRef, str]]
    anchor: str = ""


@dataclasses.dataclass(frozen=True)
class Section:
    """Shelves, the most telling first. Those past `MOST_CARDS` images are only counted."""

    title: str
    note: str
    shelves: Sequence[Shelf]


def prepare(folder: Path) -> None:
    """Makes `folder`, and raises if the page would replace a file that is not such a page."""
    with files.writing_to(folder):
        if (page := folder / NAME).exists() and _SIGNATURE not in page.read_bytes():
            raise UserError(f"{folder} holds another {NAME}. Move it away, or choose a new folder.")


def write(
    folder: Path,
    title: str,
    figures: Mapping[str, str],
    sections: Iterable[Section],
    decoding: Decoding,
    scores: Scores | None = None,
) -> Path:
    """Writes the page and returns its path. `figures` head it, and `scores` give it charts."""
    prepare(folder)
    kept = [*map(_cut, sections)]
    shelves = [shelf for section in kept for shelf in section.shelves]
    images = [*{image for shelf in shelves for image, _ in shelf.cards}]
    return render(
        folder,
        "page.html",
        scores,
        title=title,
        figures=figures,
        sections=kept,
        jpegs=dict(zip(images, thumbnails(images, decoding, _SIDE), strict=True)),
        shortened=_shortened,
        anchors={shelf.anchor for shelf in shelves},
    )


def render(folder: Path, template: str, scores: Scores | None, **values: object) -> Path:
    """Fills page.html, or a template that extends it, and returns the path of the page."""
    page = TEMPLATES.get_template(template).render(
        values,
        matrix=charts.matrix(scores) if scores else None,
        reliability=charts.reliability(scores) if scores else None,
        version=__version__,
    )
    with files.writing_to(folder):
        files.write_bytes(folder / NAME, page.encode(errors="replace"))
    return folder / NAME


def _cut(section: Section) -> Section:
    room, shelves = MOST_CARDS, []
    for shelf in section.shelves:
        if len(cards := shelf.cards[:MOST_CARDS]) > room:
            break
        shelves.append(dataclasses.replace(shelf, cards=cards))
        room -= len(cards)
    if left := sum(len(shelf.cards) for shelf in section.shelves) - (MOST_CARDS - room):
        return Section(section.title, f"{section.note} {left:,} more are not shown.", shelves)
    return section


def thumbnails(images: Iterable[ImageRef], decoding: Decoding, side: int) -> list[str]:
    """Returns each as a JPEG in base 64, or as "" if it cannot be read."""
    small = dataclasses.replace(decoding, short_side=side)
    with ThreadPoolExecutor() as threads:
        return [*threads.map(lambda image: _thumbnail(image, small), images)]


def _thumbnail(image: ImageRef, decoding: Decoding) -> str:
    try:
        picture = Image.fromarray(image.read(decoding))
    except UserError:
        return ""
    picture.thumbnail((decoding.short_side, decoding.short_side))
    picture.save(jpeg := io.BytesIO(), "jpeg", quality=75, optimize=True)
    return base64.b64encode(jpeg.getvalue()).decode()


def _shortened(path: str) -> str:
    """Keeps the end, which has the class and the file. The tooltip has all of it."""
    end = "/".join(path.split("/")[-3:])
    return end if len(end) <= _LONGEST_PATH else f"…{end[-_LONGEST_PATH:]}"
