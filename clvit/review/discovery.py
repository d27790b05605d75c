"""Finds candidates for new classes among unlabelled images, and writes each as a folder."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from clvit.classifier import image_files, thresholds
from clvit.classifier.predictor import Predictor
from clvit.data.sources import names, placeholders, scans
from clvit.errors import UserError
from clvit.heads.statistics import Features
from clvit.review import labelling, notebooks, pages, sorting
from clvit.review.labelling import Card, Entry, Section, Shelf
from clvit.review.left_out import unit
from clvit.storage import files

log = logging.getLogger(__name__)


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
    model_dir: Path | None = None,
) -> list[Group]:
    """Returns the groups among the images at `paths`, the largest first, and copies them to `out`.

    Args:
        predictor: The model.
        paths: Images, folders and archives.
        out: A new or empty folder, if they are to be copied. It also takes a page of all images.
        count: How many groups to look for. By default the images decide.
        rate: The share of known images that may be called unknown.
        link: Whether to link in place of copying.
        model_dir: The model's folder, for the command that the page shows.
    """
    from clvit.review import grouping  # scikit-learn takes a second to import.

    if count is not None and count < 1:
        raise UserError(f"groups={count} will not do: it must be 1 or more.")
    limit = predictor.threshold(thresholds.UNKNOWN_RATE if rate is None else rate)
    if out:
        _require_empty(out)
        sorting.prepare(out, paths, link)
        pages.prepare(out)
    images, embeddings = zip(*image_files.embeddings(predictor, paths), strict=True)
    pieces = np.split(np.stack(embeddings), range(2048, len(images), 2048))
    is_unknown = np.concatenate([predictor.novelty(piece) > limit for piece in pieces])
    answers = np.concatenate([predictor.logits(piece).argmax(axis=1) for piece in pieces])
    inputs = np.concatenate([*map(predictor.head.inputs, pieces)])
    found = grouping.candidates(inputs, is_unknown, count)

    groups, members = Groups(), dict[str, np.ndarray]()
    for number in range(found.max() + 1):
        own = _typical_first(np.flatnonzero(found == number), inputs)
        name = placeholders.group_name(number + 1, found.max() + 1)
        members[name] = own
        nearest = predictor.classes[np.bincount(answers[own]).argmax()]
        groups.append(Group(name, [str(images[k]) for k in own], nearest))
    figures = {
        "Images": f"{len(images):,}",
        "Groups": f"{len(groups):,}",
        "In a group": f"{(found != grouping.NONE).sum():,}",
        "Unknown, and in none": f"{(is_unknown & (found == grouping.NONE)).sum():,}",
    }
    log.info("Of %s images, %s new group(s) hold %s. Another %s seem unknown.", *figures.values())
    if out:
        sorting.place(((images[k], name) for name, own in members.items() for k in own), out, link)
        is_left = found == grouping.NONE
        entries = [Entry(one, labelling.path_of(one)) for one in map(scans.reference, images)]
        known = {
            predictor.classes[answer]: _typical_first(own, inputs)
            for answer in np.unique(answers)
            if len(own := np.flatnonzero(is_left & ~is_unknown & (answers == answer)))
        }
        alone = np.flatnonzero(is_left & is_unknown).tolist()
        strays = {k: predictor.classes[answers[k]] for k in alone}
        sections = _sections(entries, groups, members, strays, known)
        labelling.write(out, "Candidates for new classes", figures, sections, predictor, model_dir)
    return groups


def _require_empty(out: Path) -> None:
    """An earlier page may be there, as after a search that found no group."""
    with files.reading(out):
        if out.is_dir() and (held := [p for p in scans.children(out) if p.name != pages.NAME]):
            raise UserError(
                f"{out} holds {held[0].name}, and new groups must not mix with what is there. "
                "Choose a new folder."
            )


def _typical_first(members: np.ndarray, inputs: Features) -> np.ndarray:
    directions = unit(inputs[members])
    return members[np.argsort(-directions @ directions.mean(axis=0), kind="stable")]


def _sections(
    entries: Sequence[Entry],
    groups: Sequence[Group],
    members: Mapping[str, np.ndarray],
    strays: Mapping[int, str],
    known: Mapping[str, np.ndarray],
) -> list[Section]:
    """Lays out the groups' `members`, the `strays` with their answers, and the `known` classes."""
    of_groups = [
        Shelf(
            one.name,
            [Card(entries[k]) for k in members[one.name]],
            f"nearest to {one.nearest}",
            is_group=True,
        )
        for one in groups
    ]
    of_strays = [Card(entries[k], f"Nearest to {name}") for k, name in strays.items()]
    of_known = [
        Shelf(name, [Card(entries[k], suggestion=name) for k in own], is_group=True)
        for name, own in known.items()
    ]
    return [
        Section(
            "Groups",
            "Each may be a new class. Name it, and leave out or relabel what does not belong, "
            "which is mostly at its end. Groups that get the same name become one class.",
            of_groups,
        ),
        Section(
            "Unknown, and in no group",
            "These seem to be of no known class. Label those that you want it to learn.",
            [Shelf("", of_strays)] if strays else [],
        ),
        Section(
            "Known classes",
            "The model takes these for classes that it knows, the most typical first. Those that "
            "you accept become further examples. A new class may hide among them.",
            of_known,
        ),
    ]
