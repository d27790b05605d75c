"""Embeds the images that a user gives: files, folders, archives and images in memory."""

import collections
import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from clvit.classifier.predictor import Predictor
from clvit.data.examples import Pixels
from clvit.data.images import decoder
from clvit.data.sources import archives, scans
from clvit.errors import UserError
from clvit.inference.runtime import Embedding

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What became of one image.

    Attributes:
        name: Its path, or "images[k]" if it is in memory and was given in place k.
        path: Its file, if it has one.
        is_listed: Whether the user gave it itself, and not a folder or an archive that holds it.
        embedding: None if it could not be read.
        problem: Why it could not be read.
    """

    name: str
    path: Path | None
    is_listed: bool
    embedding: Embedding | None = None
    problem: str | None = None


@dataclasses.dataclass(eq=False)
class _Job:
    """An image on its way through the network."""

    outcome: Outcome
    picture: decoder.Picture


def require_paths(paths: Sequence[Path]) -> None:
    """Raises if a path does not exist. One that leads into an archive is checked later."""
    for path in paths:
        if not archives.around(path):
            _require(path)


def entered(paths: Sequence[Path]) -> list[Path]:
    """Opens the archives that `paths` name or lead into, and raises if a path does not exist."""
    return [*map(_require, archives.enter_all(paths))]


def embeddings(predictor: Predictor, paths: Sequence[Path]) -> Iterator[tuple[Path, Embedding]]:
    """Streams the images at `paths` and under them. An unreadable one is named and skipped."""
    for one in outcomes(predictor, entered(paths)):
        if one.path is not None and one.embedding is not None:
            yield one.path, one.embedding


def outcomes(predictor: Predictor, pictures: Iterable[decoder.Picture]) -> Iterator[Outcome]:
    """Streams an outcome for each image, in order, and logs each one that cannot be read.

    A folder's files that are not images, such as notes, are passed over.

    Raises:
        UserError: If something was given, and no image at all could be read.
    """
    rest = iter(pictures)
    first, read, skipped = [*itertools.islice(rest, 4)], 0, 0
    for one in _embedded(predictor, _jobs(itertools.chain(first, rest))):
        if one.embedding is not None:
            read += 1
        elif one.is_listed and len(first) == 1:
            if one.path:
                _require(one.path)
            raise decoder.Unreadable(one.name, str(one.problem))
        elif one.is_listed or (one.path and scans.is_named_as_image(one.path)):
            log.warning("Skipped %s: %s.", one.name, one.problem)
            skipped += 1
        else:
            continue
        yield one
    if first and not read:
        given = ", ".join(map(_name, range(3), first)) + (" or the rest" if first[3:] else "")
        raise UserError(f"There is no image that can be read in {given}.")
    if skipped:
        log.warning("%d file(s) were skipped.", skipped)


def _name(place: int, picture: decoder.Picture) -> str:
    return str(picture) if isinstance(picture, os.PathLike) else f"images[{place}]"


def _jobs(pictures: Iterable[decoder.Picture]) -> Iterator[_Job]:
    """Yields each image, and each file of a folder or an archive."""
    enter = functools.cache(archives.enter)
    for place, picture in enumerate(pictures):
        if not isinstance(path := picture, os.PathLike):
            yield _Job(Outcome(_name(place, picture), None, is_listed=True), picture)
            continue
        try:
            if archive := archives.around(path):
                path = enter(archive).joinpath(*path.relative_to(archive).parts)
        except UserError as error:  # A damaged archive is one more file that cannot be read.
            yield _Job(Outcome(str(path), path, True, problem=str(error).rstrip(".")), path)
            continue
        is_folder = path.is_dir()
        for file in scans.walk(path) if is_folder else [path]:
            yield _Job(Outcome(str(file), file, is_listed=not is_folder), file)


def _embedded(predictor: Predictor, jobs: Iterable[_Job]) -> Iterator[Outcome]:
    """The network's stream leaves out what cannot be read, so this puts that back in its place."""
    backbone, waiting = predictor.backbone, collections.deque[_Job]()

    def queued() -> Iterator[_Job]:
        for job in jobs:
            waiting.append(job)
            yield job

    def load(job: _Job) -> Pixels | None:
        try:
            return None if job.outcome.problem else backbone.pixels(job.picture)
        except decoder.Unreadable as error:
            job.outcome = dataclasses.replace(job.outcome, problem=error.problem)
            return None

    for job, embedding in backbone.stream(queued(), load):
        while (earlier := waiting.popleft()) is not job:
            yield earlier.outcome
        yield dataclasses.replace(job.outcome, embedding=embedding)
    yield from (job.outcome for job in waiting)


def _require(path: Path) -> Path:
    if not path.exists():
        raise UserError(f"{path} does not exist. Give image files, folders or archives.")
    return path
