"""Cuts a data set into a sequence of tasks."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from clvit.data import domains, orders
from clvit.data.examples import Dataset, Examples, hold_out, split_each_class
from clvit.data.images import decoder
from clvit.data.sources import datasets
from clvit.data.sources.hints import Hints
from clvit.data.sources.names import class_name
from clvit.errors import UserError, did_you_mean

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Task:
    """One step of the sequence. Labels count classes in the order in which they are learned.

    Attributes:
        index: Its place in the sequence, from 0.
        classes: The labels that it adds. All lower ones belong to earlier tasks.
        names: Those classes' names.
        train: Their training images.
        test: The images that they are scored on.
        class_sizes: The number of training images of each class seen so far, its own included.
        domain: Its name, if each task is a domain. The first then adds all the classes.
    """

    index: int
    classes: range
    names: tuple[str, ...]
    train: Examples
    test: Examples
    class_sizes: tuple[int, ...]
    domain: str = ""

    @property
    def earlier_sizes(self) -> list[int]:
        """The number of training images of each earlier class, without those of its own domain."""
        own = np.bincount(self.train.labels, minlength=self.classes.stop) if self.domain else 0
        return np.subtract(self.class_sizes, own)[: self.classes.start].tolist()


def open_dataset(config: ConfigDict) -> Dataset:
    """Returns the classes and images that `config` asks for, classes in the order of learning."""
    data = config.data
    listed, lists = data.class_order, (data.train_list, data.test_list)
    listed = [class_name(entry) if isinstance(entry, str) else entry for entry in listed]
    only = listed if all(isinstance(entry, str) for entry in listed) else []
    has_domain_tasks = data.increment == "domains"
    # Each domain is then read on its own, and lists name the images whatever the folders are.
    layout = (
        "auto" if data.layout == "domains" and (has_domain_tasks or any(lists)) else data.layout
    )
    hints = Hints(layout, data.images, data.path_column, data.label_column, encoding=data.encoding)

    def read(source: str) -> Dataset:
        return datasets.load(source, decoder.Decoding.of(config), lists, hints, only)

    if has_domain_tasks:
        dataset = domains.load(
            data.source, read, [*map(str, data.domain_order)], config.seed, hints.encoding
        )
    else:
        dataset = read(data.source)
    if data.largest_classes:
        largest = np.argsort(-np.bincount(dataset.train.labels), kind="stable")[
            : data.largest_classes
        ]
        dataset = reorder(dataset, sorted(largest.tolist()))
    if data.order == "dytox" and not listed:
        has_one = len(dataset.class_names) == 100 and config.seed < len(orders.CIFAR100_LABELS)
        log.info(
            "The class order is %s.", f"DyTox's no. {config.seed + 1}" if has_one else "random"
        )
        labels = orders.CIFAR100_LABELS[config.seed] if has_one else ()
        listed = [dataset.class_names[label] for label in labels]
    dataset = reorder(dataset, class_order(dataset, listed, config.seed))
    domains.require_all_classes(dataset)
    return domains.in_each(dataset, functools.partial(_subset, data))


def _subset(data: ConfigDict, dataset: Dataset) -> Dataset:
    names = dataset.class_names
    if data.split == "validation":
        dataset = hold_out(dataset.train, names, data.validation_fraction, "validation")
    return Dataset(
        names,
        _at_most(data.train_per_class, dataset.train, names),
        _at_most(data.test_per_class, dataset.test, names),
    )


def class_order(dataset: Dataset, listed: Sequence[int | str], seed: int) -> list[int]:
    """Returns the labels of the `listed` names or labels, or else of all classes, shuffled."""
    names = dataset.class_names
    present = np.unique(dataset.train.labels).tolist()
    if not listed:
        return np.random.default_rng(seed).permutation(present).tolist()
    known: dict[int | str, int] = {key: label for label in present for key in (label, names[label])}
    for entry in listed:
        if isinstance(entry, int) and known.get(str(entry), entry) != entry:
            raise UserError(
                f"data.class_order has {entry}, which is one class's name and could be another's "
                f"label. For names, quote each: \"['{entry}', ...]\"."
            )
        if entry not in known:
            raise UserError(
                f"data.class_order has {entry!r}, which is not the name or the label "
                f"(0 to {len(names) - 1}) of a class with training images."
                + did_you_mean(str(entry), names)
            )
    order = [known[entry] for entry in listed]
    if repeated := sorted({names[label] for label in order if order.count(label) > 1}):
        raise UserError(f"data.class_order repeats {', '.join(repeated)}. List each class once.")
    return order


def reorder(dataset: Dataset, order: Sequence[int]) -> Dataset:
    """Relabels `order[k]` as k, and drops the classes that `order` leaves out."""
    new_label = np.full(len(dataset.class_names), -1, np.int32)
    new_label[list(order)] = np.arange(len(order))

    def relabel(examples: Examples) -> Examples:
        relabelled = dataclasses.replace(examples, labels=new_label[examples.labels])
        return relabelled.of_classes(range(len(order)))

    names = tuple(dataset.class_names[label] for label in order)
    return domains.in_each(
        dataset, lambda one: Dataset(names, relabel(one.train), relabel(one.test))
    )


def task_sizes(num_classes: int, num_tasks: int, first: int, listed: Sequence[int]) -> list[int]:
    """Returns the `listed` sizes, or else splits evenly after a first task of `first`, if not 0."""
    if listed:
        if sum(listed) != num_classes:
            raise UserError(
                f"data.task_sizes adds up to {sum(listed)}, but there are {num_classes} classes. "
                "Change it, or choose the classes with data.class_order."
            )
        return list(listed)
    if num_tasks > num_classes:
        raise UserError(
            f"data.num_tasks={num_tasks} is more than the {num_classes} classes. "
            f"Use at most {num_classes}."
        )
    if not first or (first, num_tasks) == (num_classes, 1):
        return [len(part) for part in np.array_split(np.arange(num_classes), num_tasks)]
    if not 1 <= num_tasks - 1 <= num_classes - first:
        raise UserError(
            f"{num_classes} classes cannot be cut into data.num_tasks={num_tasks} with "
            f"data.first_task_size={first}. Change one of the two."
        )
    return [first, *task_sizes(num_classes - first, num_tasks - 1, 0, ())]


def with_shots(dataset: Dataset, first_task_size: int, shots: int) -> Dataset:
    """Leaves each task but the first at most `shots` training images of a class, if not 0."""
    if not shots:
        return dataset

    def few(part: Dataset, start: int) -> Dataset:
        names, train = part.class_names, part.train
        later = _at_most(shots, train.of_classes(range(start, len(names))), names)
        return dataclasses.replace(
            part, train=Examples.joined([train.of_classes(range(start)), later])
        )

    if not dataset.domains:
        return few(dataset, first_task_size)
    (name, first), *others = domains.parts_of(dataset).items()
    return domains.joined({name: first} | {name: few(part, 0) for name, part in others})


def cached(dataset: Dataset, megabytes: float) -> Dataset:
    """Decodes the images into memory if they fit in `megabytes`; or else leaves them to stream."""
    splits = [split for split in (dataset.train, dataset.test) if len(split)]
    if not megabytes or sum(split.estimated_bytes() for split in splits) > megabytes * 2**20:
        log.info("The images are streamed (data.cache_mb=%s).", megabytes)
        return dataset
    return dataclasses.replace(
        dataset, train=dataset.train.in_memory(), test=dataset.test.in_memory()
    )


def cut(dataset: Dataset, sizes: Sequence[int]) -> list[Task]:
    """Gives each task the next `sizes[k]` classes, or the next domain. A single task takes all."""
    if dataset.domains and len(sizes) > 1:
        return _by_domain(dataset)
    class_sizes = tuple(np.bincount(dataset.train.labels).tolist())
    tasks: list[Task] = []
    for index, stop in enumerate(np.cumsum(sizes).tolist()):
        classes = range(stop - sizes[index], stop)
        names = dataset.class_names[classes.start : stop]
        train, test = dataset.train.of_classes(classes), dataset.test.of_classes(classes)
        if not len(test):
            raise UserError(
                f"Task {index + 1} ({', '.join(names)}) has no image to be scored on. "
                "Add images to these classes."
            )
        tasks.append(Task(index, classes, names, train, test, class_sizes[:stop]))
    return tasks


def _by_domain(dataset: Dataset) -> list[Task]:
    count, tasks = len(dataset.class_names), []
    sizes = np.zeros(count, int)
    for index, (name, part) in enumerate(domains.parts_of(dataset).items()):
        if not len(part.test):
            raise UserError(f"The domain {name} has no image to be scored on. Add images to it.")
        classes = range(count if index else 0, count)
        sizes += np.bincount(part.train.labels, minlength=count)
        names = dataset.class_names[classes.start :]
        tasks.append(Task(index, classes, names, part.train, part.test, (*sizes.tolist(),), name))
    return tasks


def _at_most(count: int, examples: Examples, class_names: Sequence[str]) -> Examples:
    return split_each_class(examples, class_names, lambda size: count or size, "subset")[0]
