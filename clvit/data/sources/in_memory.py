"""Reads images and labels that a program holds: arrays, lists, or another library's data set."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from clvit.data.labelled import ImageRef, Source, Split
from clvit.data.sources import archives, names
from clvit.data.sources.hints import Hints
from clvit.errors import UserError, did_you_mean
from clvit.storage import files

_NAME = "memory"
_EXPECTED = (
    "Expected a path; images with their labels; (image, label) pairs; a dict from each class to "
    "its images; or a Hugging Face data set."
)


def source_in_memory(data: Any, labels: Iterable[Any] | None, hints: Hints) -> Source:
    """Reads images with `labels`, or anything that `_EXPECTED` lists, without copying images."""
    if hints.layout != "auto" or hints.images or hints.group_column or hints.label:
        raise UserError("layout, images, group_column and label are for a source on the disk.")
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise UserError(f"Cannot read images from a {type(data).__name__}. {_EXPECTED}")
    if labels is None and _is_hugging_face(data):
        train, reading = _hugging_face(data, hints, "data")
        return Source(_NAME, reading, train)
    if isinstance(data, Mapping) and data and all(map(_is_hugging_face, data.values())):
        return _hugging_face_splits(data, hints)
    if hints.is_for_table:
        raise UserError("path_column and label_column are for a table or a Hugging Face data set.")
    train = _pairs(data) if labels is None else _side_by_side(data, labels)
    return Source(_NAME, "images and labels in memory", train)


def _side_by_side(data: Any, labels: Iterable[Any]) -> Split:
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise UserError("labels must hold one label for each image, as a list does.")
    # Iterating suits a pandas column, whose index may have gaps, and copies no array.
    images, labels = [*data], [*labels]
    if len(images) != len(labels):
        raise UserError(
            f"There are {len(images):,} images and {len(labels):,} labels. Give one for each."
        )
    return _split("images", images, labels)


def _pairs(data: Any) -> Split:
    if isinstance(data, Mapping):
        if not all(isinstance(own, Iterable) and not _is_one_image(own) for own in data.values()):
            raise UserError(f"Each class needs a list of images. {_EXPECTED}")
        rows = [(image, label) for label, own in data.items() for image in own]
    else:
        rows = data if hasattr(data, "__len__") and hasattr(data, "__getitem__") else [*data]
    labels = []
    for place in range(len(rows)):
        try:
            row = rows[place]
        except LookupError:  # A data frame is indexed by its columns.
            row = None
        if not isinstance(row, tuple | list) or len(row) != 2:
            raise UserError(f"The images have no labels. {_EXPECTED}")
        labels.append(row[1])
    first = functools.partial(_cell, rows, key=0)
    images = [functools.partial(first, place) for place in range(len(rows))]
    # torchvision's data sets number their classes, and keep the names in `classes`.
    return _split("images", images, labels, getattr(data, "classes", None))


def _is_hugging_face(data: Any) -> bool:
    return hasattr(data, "features") and hasattr(data, "column_names")


def _hugging_face_splits(data: Mapping[str, Any], hints: Hints) -> Source:
    keys = {names.split_of(key): key for key in reversed([*data])}
    train, reading = _hugging_face(data[key := keys.get(names.TRAIN, next(iter(data)))], hints, key)
    used, test = [key], None
    for other in filter(None, map(keys.get, (names.TEST, names.VALIDATION))):
        if not test and other not in used:
            # The Hub's test splits often hide their labels.
            own, _ = _hugging_face(data[other], hints, other, may_be_empty=True)
            if own.classes:
                test, used = own, [*used, other]
    notes = [f"{name} is {'for scoring' if name in used else 'not used'}" for name in data]
    del notes[[*data].index(key)]
    return Source(_NAME, "; ".join([f"the split {key} of {reading}", *notes]), train, test)


def _hugging_face(
    data: Any, hints: Hints, name: str, may_be_empty: bool = False
) -> tuple[Split, str]:
    features = data.features
    if not features:
        raise UserError("This data set does not say what its columns are. Load it unstreamed.")

    def column(given: str, keyword: str, kind: str, usual: Sequence[str]) -> str:
        if given and given not in features:
            raise UserError(f"The data set has no column {given}.{did_you_mean(given, features)}")
        typed = [key for key, feature in features.items() if type(feature).__name__ == kind]
        named = [key for key in usual if key in features]
        found = [given] if given else typed if len(typed) == 1 else named or typed
        if len(found) != 1:
            raise UserError(
                f"The data set's columns are {names.listed(features, 12)}. "
                f'Say which to read, as in {keyword}="{next(iter(found or features))}".'
            )
        return found[0]

    image = column(hints.path_column, "path_column", "Image", ("image", "img"))
    label = column(hints.label_column, "label_column", "ClassLabel", ("label", "labels"))
    if getattr(features[image], "decode", False) and hasattr(data, "cast_column"):
        # Undecoded, an image has its file's digest, and a broken one can be skipped.
        data = data.cast_column(image, dataclasses.replace(features[image], decode=False))
    if hasattr(data, "__len__"):
        labels = [*data[label]]
    else:  # It streams.
        data = [*data]
        labels = [row[label] for row in data]
    images = [functools.partial(_cell, data, place, image) for place in range(len(labels))]
    split = _split(name, images, labels, getattr(features[label], "names", None), may_be_empty)
    return split, f"a data set, with images in the column {image} and labels in {label}"


def _split(
    name: str,
    images: Sequence[Any],
    labels: Sequence[Any],
    class_names: Sequence[str] | None = None,
    may_be_empty: bool = False,
) -> Split:
    classes = collections.defaultdict(list)
    for place, (image, label) in enumerate(zip(images, labels, strict=True)):
        if class_name := _class_name(label, class_names):
            classes[class_name].append(_reference(f"{name}[{place}]", image))
    if not classes and not may_be_empty:
        raise UserError(f"There is no image with a label. {_EXPECTED}")
    skipped = len(labels) - sum(map(len, classes.values()))
    warnings = (f"Skipped {skipped:,} image(s) that have no label.",) if skipped else ()
    return Split(name, dict(classes), warnings, skipped)


def _class_name(label: Any, class_names: Sequence[str] | None) -> str:
    """Returns "" for no label: None, NaN, or a negative number where numbers stand for names."""
    if not isinstance(label, str | bytes):
        if np.size(label) != 1:
            raise UserError(
                f"A label is a name or a whole number, not {str(label)[:60]}. "
                "For one-hot labels, give labels.argmax(axis=1)."
            )
        label = np.asarray(label).item()
    if isinstance(label, float):
        if np.isfinite(label) and not label.is_integer():
            raise UserError(f"A label is a name or a whole number, not {label}.")
        label = int(label) if np.isfinite(label) else None
    if label is None or str(label) == "<NA>":
        return ""
    if class_names is not None and isinstance(label, int):
        if label >= len(class_names):
            raise UserError(f"There is a label {label}, but only {len(class_names)} class names.")
        label = class_names[label] if label >= 0 else ""
    return names.class_name(os.fsdecode(label) if isinstance(label, bytes) else str(label))


def _reference(name: str, image: Any) -> ImageRef:
    if isinstance(image, str | os.PathLike):
        path = image if archives.is_member(image) else files.as_path(image)  # type: ignore[arg-type]
        return ImageRef(str(path), path)  # type: ignore[arg-type]
    if hasattr(image, "read"):  # It can be read only once.
        image = image.read()
    fetch: Callable[[], Any] = image if isinstance(image, functools.partial) else lambda: image
    return ImageRef(name, fetch)


def _cell(rows: Any, place: int, key: int | str) -> Any:
    """Fetches an image when it is needed, since a data set may not fit in memory."""
    image = rows[place][key]
    if isinstance(image, Mapping):  # A Hugging Face image that is not decoded.
        image = image.get("bytes") or image["path"]
    if hasattr(image, "read"):
        image.seek(0)
        return image.read()
    return files.as_path(image).read_bytes() if isinstance(image, str | os.PathLike) else image


def _is_one_image(value: Any) -> bool:
    shape: Sequence[int] = getattr(value, "shape", ())
    is_array = len(shape) == 2 or (len(shape) == 3 and shape[-1] <= 4)
    return isinstance(value, str | bytes) or is_array
