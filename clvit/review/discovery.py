"""Finds candidates for new classes among unlabelled images, and writes each as a folder."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from clvit.classifier import image_files, thresholds
from clvit.classifier.predictor import Predictor
from clvit.data.labelled import ImageRef
from clvit.data.sources import names, placeholders, scans
from clvit.errors import UserError
from clvit.heads.statistics import Features
from clvit.review import notebooks, pages, sorting
from clvit.review.left_out import unit
from clvit.storage import files

log = logging.getLogger(__name__)

_SHOWN = 7  # Of each group, on the page.


@dataclasses.dataclass(frozen=True)
class Group:
    """Images that may be a new class.

    Attributes:
        name: That of its folder, such as "group-01".
        paths: Its images, the most typical first.
        nearest: The known class that the model would most often take them for.
    """

    name: str
    paths: list[str]
    nearest: str

    def __repr__(self) -> str:
        paths = names.few(map(repr, self.paths))
        return f"Group(name={self.name!r}, paths=[{paths}], nearest={self.nearest!r})"

    def _repr_html_(self) -> str:
        return notebooks.html("groups", [self])


class Groups(list[Group]):
    """A list that a notebook shows as rows of thumbnails."""

    def _repr_html_(self) -> str:
        return notebooks.html("groups", self)


def discover(
    predictor: Predictor,
    paths: Sequence[Path],
    out: Path | None,
    count: int | None = None,
    rate: float | None = None,
    link: bool = False,
) -> list[Group]:
    """Returns the groups among the images at `paths`, the largest first, and copies them to `out`.

    Args:
        predictor: The model.
        paths: Images, folders and archives.
        out: A new or empty folder, if they are to be copied.
        count: How many groups to look for. By default the images decide.
        rate: The share of known images that may be called unknown.
        link: Whether to link in place of copying.
    """
    from clvit.review import grouping  # scikit-learn takes a second to import.

    if count is not None and count < 1:
        raise UserError(f"groups={count} will not do: it must be 1 or more.")
    limit = predictor.threshold(thresholds.UNKNOWN_RATE if rate is None else rate)
    if out:
        _require_empty(out)
        sorting.prepare(out, paths, link)
    images, embeddings = zip(*image_files.embeddings(predictor, paths), strict=True)
    pieces = np.split(np.stack(embeddings), range(2048, len(images), 2048))
    is_unknown = np.concatenate([predictor.novelty(piece) > limit for piece in pieces])
    answers = np.concatenate([predictor.logits(piece).argmax(axis=1) for piece in pieces])
    inputs = np.concatenate([*map(predictor.head.inputs, pieces)])
    found = grouping.candidates(inputs, is_unknown, count)

    groups, members = Groups(), {}
    for number in range(found.max() + 1):
        own = _typical_first(np.flatnonzero(found == number), inputs)
        name = placeholders.group_name(number + 1, found.max() + 1)
        members[name] = [images[k] for k in own]
        nearest = predictor.classes[np.bincount(answers[own]).argmax()]
        groups.append(Group(name, [*map(str, members[name])], nearest))
    figures = {
        "Images": f"{len(images):,}",
        "Groups": f"{len(groups):,}",
        "In a group": f"{(found != grouping.NONE).sum():,}",
        "Unknown, and in none": f"{(is_unknown & (found == grouping.NONE)).sum():,}",
    }
    log.info("Of %s images, %s group(s) hold %s. Another %s seem unknown.", *figures.values())
    if out and groups:
        sorting.place(((one, name) for name, own in members.items() for one in own), out, link)
        shelves = [_shelf(group, members[group.name]) for group in groups]
        note = "Each runs from its most typical image to its least."
        section = pages.Section("Groups", note, shelves)
        pages.write(out, "Candidate classes", figures, [section], predictor.backbone.decoding)
    return groups


def _require_empty(out: Path) -> None:
    with files.reading(out):
        if out.is_dir() and (held := scans.children(out)):
            raise UserError(
                f"{out} holds {held[0].name}, and new groups must not mix with what is there. "
                "Choose a new folder."
            )


def _typical_first(members: np.ndarray, inputs: Features) -> np.ndarray:
    directions = unit(inputs[members])
    return members[np.argsort(-directions @ directions.mean(axis=0), kind="stable")]


def _shelf(group: Group, images: Sequence[Path]) -> pages.Shelf:
    spread = np.linspace(0, len(images) - 1, min(len(images), _SHOWN)).round().astype(int)
    cards = [(ImageRef(str(images[k]), images[k]), f"No. {k + 1}") for k in spread]
    return pages.Shelf(f"{group.name}: {len(images):,} images, nearest to {group.nearest}", cards)
