"""Holds the rows that a format returns, and turns them into a training and a test split."""

import collections
import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from clvit.data.examples import digest
from clvit.data.labelled import ImageRef, Source, Split
from clvit.data.sources import names
from clvit.errors import UserError

ONE_LABEL = "clvit learns one class for each image, so keep one label."

# These are the ways in which programs write a missing value.
_NO_LABEL = re.compile(r"|nan|NaN|N/A|n/a|null|NULL|#N/A|#[A-Z/0]+[!?]")


class NoLabels(UserError):
    """A file that gives no labels for the images. A folder may well hold such files."""


class Ambiguous(UserError):
    """A source that can be read in several ways."""


class Row(NamedTuple):
    """One image's label. `image` is None if it is missing, and `place` is for messages."""

    image: ImageRef | None
    label: str
    split: str | None = None
    group: str = ""
    place: str = ""


@dataclasses.dataclass(frozen=True)
class Labels:
    """The rows of the file at `path`, how it was read, and the `others` that were read with it."""

    path: Path
    reading: str
    rows: Sequence[Row]
    warnings: tuple[str, ...] = ()
    others: tuple[Path, ...] = ()

    @property
    def by_image(self) -> dict[str, str]:
        """Each labelled image's class, by the image's path."""
        return {row.image.name: row.label for row in self.rows if row.image and row.label}


def class_names(labels: Sequence[str]) -> list[str]:
    """Blanks missing values. In a column of whole numbers, 3.0 is the class 3."""
    kept = [x for x in {*labels} if not (_NO_LABEL.fullmatch(x) or names.means_unlabelled(x))]
    spell = names.whole_number if all(map(names.whole_number, kept)) else names.class_name
    spelled = {label: spell(label) for label in kept}
    return [spelled.get(label, "") for label in labels]


def source_of(labels: Labels) -> Source:
    """Learns the training rows, and scores on the first other split that has labels."""
    name, by_split = str(labels.path), collections.defaultdict(list)
    for row in labels.rows:
        by_split[row.split].append(row)
    order = [names.TRAIN if names.TRAIN in by_split else None, names.TEST, names.VALIDATION]
    used = [key for key in order if any(row.label for row in by_split.get(key, ()))]
    if not used or (order[0] in by_split and order[0] not in used):
        raise NoLabels(f"{name} has no labels. Add a column of them, headed label.")
    notes = [f"the {key} split is for scoring" for key in used[1:2]]
    notes += [f"the {key} split is not used" for key in by_split if key and key not in used[:2]]
    warnings = labels.warnings
    if left := [row.place for key in ("", None) if key not in used for row in by_split[key]]:
        warnings += (f"Left out {len(left):,} row(s) of {name} in no split: {names.few(left)}.",)
    test = split_of(f"{name} ({used[1]})", by_split[used[1]]) if used[1:] else None
    reading = "; ".join([labels.reading, *notes])
    return Source(name, reading, split_of(name, by_split[used[0]]), test, warnings)


def split_of(name: str, rows: Sequence[Row]) -> Split:
    """Groups the rows by class, in the order of their paths, and counts those that it skips."""
    by_image = collections.defaultdict(list)
    for row in rows:
        if row.image and row.label:
            by_image[row.image.name].append((row.image, row))
    classes, doubled = collections.defaultdict(list), []
    for _, own in sorted(by_image.items(), key=lambda item: item[0].split("/")):
        image, first = own[0]
        if any(row.label != first.label for _, row in own):
            doubled.append([row for _, row in own])
        else:
            group = digest(os.fsencode(first.group)) if first.group else b""
            classes[first.label].append(dataclasses.replace(image, group=group))
    if doubled and (len(doubled) > max(2, len(by_image) / 5) or not classes):
        raise Ambiguous(
            f"{name} gives several labels to {len(doubled):,} of its {len(by_image):,} images, "
            f"as in row {doubled[0][0].place}. {ONE_LABEL}"
        )
    skipped = {
        "that have no label": [row.place for row in rows if not row.label],
        "whose image is missing": [row.place for row in rows if row.label and not row.image],
        "that give one image several labels": [*{r.place: 0 for own in doubled for r in own}],
    }
    warnings = [
        f"Skipped {len(own):,} row(s) of {name} {reason}: {names.few(own)}."
        for reason, own in skipped.items()
        if own
    ]
    odd = [label for label in classes if label in ("NA", "-1", "-", "?")]
    worded = [label for label in classes if not names.whole_number(label)]
    if odd := odd or (worded if 2 * len(worded) < len(classes) else []):
        warnings.append(f"{name} has the class {names.few(odd)}. If that means no label, empty it.")
    return Split(name, dict(classes), tuple(warnings), sum(map(len, skipped.values())))


def renamed(split: Split, new_names: Mapping[str, str]) -> Split:
    """Renames classes. Those that get the same name are merged."""
    parts = [Split("", {new_names.get(name, name): own}) for name, own in split.classes.items()]
    return dataclasses.replace(split, classes=joined("", parts).classes)


def joined(name: str, parts: Sequence[Split]) -> Split:
    """Pools splits by the names of their classes."""
    classes: dict[str, list[Path | ImageRef]] = collections.defaultdict(list)
    for part in parts:
        for class_name, own in part.classes.items():
            classes[class_name] += own
    warnings = tuple(warning for part in parts for warning in part.warnings)
    return Split(name, dict(classes), warnings, sum(part.skipped for part in parts))
