"""Data sets whose tasks are domains: the same classes each time, in another style."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from clvit.data.examples import Dataset, Domain, Examples
from clvit.data.sources import archives, names, scans, splits
from clvit.errors import UserError, did_you_mean
from clvit.storage import files

_EXPECTED = "Expected FOLDER/<domain>/<class>/<image> or FOLDER/<domain>/<split>/<class>/<image>."


def load(
    source: str,
    read: Callable[[str], Dataset],
    listed: Sequence[str],
    seed: int,
    encoding: str = "",
) -> Dataset:
    """Reads the `listed` subfolders of `source`, or else all of them in a shuffled order."""
    root = archives.enter(files.as_path(source), encoding)
    if not root.is_dir():
        raise UserError(f"data.source={source} is not a folder of domains. {_EXPECTED}")
    if len(inside := scans.subfolders(root)) == 1:  # As in an archive of one folder.
        root = inside[0]
    folders = {names.class_name(folder.name): folder for folder in scans.subfolders(root)}
    if splits.by_name(root) or len(folders) < 2:
        raise UserError(f"The folders in {root} are not two or more domains. {_EXPECTED}")
    order = [*map(names.class_name, listed)]
    for name in order:
        if name not in folders or order.count(name) > 1:
            raise UserError(
                f"data.domain_order has {name!r}, but takes each of {names.listed(folders)} at "
                f"most once.{'' if name in folders else did_you_mean(name, folders)}"
            )
    order = order or np.random.default_rng(seed).permutation(sorted(folders)).tolist()
    parts = {name: read(str(folders[name])) for name in order}
    class_names = tuple(sorted({name for part in parts.values() for name in part.class_names}))
    return joined({name: _labelled_as(class_names, part) for name, part in parts.items()})


def joined(parts: Mapping[str, Dataset]) -> Dataset:
    """Makes one data set of domains that have the same `class_names`."""
    return Dataset(
        next(iter(parts.values())).class_names,
        Examples.joined([part.train for part in parts.values()]),
        Examples.joined([part.test for part in parts.values()]),
        domains=tuple(
            Domain(name, len(part.train), len(part.test)) for name, part in parts.items()
        ),
    )


def parts_of(dataset: Dataset) -> dict[str, Dataset]:
    """Undoes `joined`."""
    parts, train, test = {}, 0, 0
    for domain in dataset.domains:
        parts[domain.name] = Dataset(
            dataset.class_names,
            dataset.train.take(train + np.arange(domain.train_size)),
            dataset.test.take(test + np.arange(domain.test_size)),
        )
        train, test = train + domain.train_size, test + domain.test_size
    return parts


def in_each(dataset: Dataset, change: Callable[[Dataset], Dataset]) -> Dataset:
    """Applies `change` to each domain on its own, or to a data set that has none."""
    if not dataset.domains:
        return change(dataset)
    return joined({name: change(part) for name, part in parts_of(dataset).items()})


def require_all_classes(dataset: Dataset) -> None:
    """Raises unless every domain has training images of every class."""
    for domain, part in parts_of(dataset).items():
        sizes = np.bincount(part.train.labels, minlength=len(part.class_names))
        if lacking := [part.class_names[label] for label in np.flatnonzero(sizes == 0)]:
            raise UserError(
                f"The domain {domain} has no image of {names.listed(lacking)}. Give each class the "
                "same name in all domains, or choose the shared ones with data.class_order."
            )


def _labelled_as(class_names: tuple[str, ...], part: Dataset) -> Dataset:
    label_of = np.array([class_names.index(name) for name in part.class_names], np.int32)
    train, test = (
        dataclasses.replace(split, labels=label_of[split.labels])
        for split in (part.train, part.test)
    )
    return Dataset(class_names, train, test)
