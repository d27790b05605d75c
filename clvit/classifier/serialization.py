"""Converts a `SavedModel` to the JSON and the arrays that `clvit.storage` describes, and back."""

import collections
import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8

from clvit.classifier import locations
from clvit.classifier.image_table import (
    Columns,
    Features,
    Groups,
    ImageTable,
    Locations,
    Summaries,
    as_digests,
    as_keys,
)
from clvit.classifier.markers import Markers
from clvit.classifier.model import Change, SavedModel
from clvit.config import loading
from clvit.storage.network import Network
from clvit.storage.store import Arrays

_PLAIN_FIELDS = (
    "names",
    "task_sizes",
    "temperature",
    "is_calibrated",
    "prior_temperature",
    "former_names",
    "was_trained",
)
_NO_STAMP = bytes(16)


def to_json(model: SavedModel) -> dict[str, Any]:
    """Returns all of the model but its arrays."""
    described = {
        "config": loading.as_json(model.config),
        "network": dataclasses.asdict(model.network),
        "history": [*map(dataclasses.asdict, model.history)],
    }
    return described | {name: getattr(model, name) for name in _PLAIN_FIELDS}


def from_json(stored: Mapping[str, Any]) -> SavedModel:
    """Returns the model without its arrays."""
    config, network = loading.from_json(stored["config"]), Network.from_json(stored["network"])
    history = tuple(Change(**change) for change in stored["history"])
    plain = {name: stored[name] for name in _PLAIN_FIELDS}
    return SavedModel(config, network, history=history, **plain)


def to_entries(model: SavedModel, folder: Path) -> Arrays:
    """Returns the model's arrays, as `folder` is to hold them."""
    markers = map(as_digests, zip(*sorted(model.withdrawn.pairs), strict=True))
    entries = {
        "learned": images_entry(model.images, folder),
        "features": features_entry(model.images),
        "withdrawn": dict(zip(("files", "pixels"), markers, strict=False)),
        "detector": model.detector,
        "held_out": model.held_out,
    }
    return model.training_state() | {name: entry for name, entry in entries.items() if entry}


def with_entries(model: SavedModel, entries: Arrays, folder: Path) -> SavedModel:
    """Gives the model the arrays that were read from `folder`. Any entry may be missing."""
    rest = dict(entries)
    images = _images(rest.pop("learned"), folder) if "learned" in rest else ImageTable()
    markers = rest.pop("withdrawn", {})
    pairs = zip(*(as_keys(markers[name]) for name in sorted(markers)), strict=True)
    return model.replace(
        images=with_features_entry(images, rest.pop("features", {})),
        withdrawn=Markers(frozenset(pairs)),
        detector=rest.pop("detector", {}),
        held_out=rest.pop("held_out", {}),
    ).with_training_state(rest)


def images_entry(images: ImageTable, folder: Path) -> Arrays:
    """Returns the table without its features. An image that lacks a column has zeros there."""

    def filled(columns: Columns, values: np.ndarray) -> np.ndarray:
        whole = np.zeros((len(images), *values.shape[1:]), values.dtype)
        whole[columns.rows] = values
        return whole

    entry = {"digests": images.digests, "labels": images.labels}
    if summaries := images.summaries:
        entry["pixel_digests"] = filled(summaries, summaries.pixel_digests)
        entry["fingerprints"] = filled(summaries, summaries.fingerprints)
    if images.groups:
        entry["groups"] = filled(images.groups, images.groups.digests)
    if known := images.locations:
        sources, source_of = np.unique(known.sources, return_inverse=True)
        entry["routes"] = _encoded(locations.route(source, folder) for source in sources)
        entry["sources"] = filled(known, source_of.astype(np.int32))
        entry["paths"] = filled(known, _encoded(known.paths))
        entry["stamps"] = filled(known, as_digests(stamp or _NO_STAMP for stamp in known.stamps))
    return entry


def _images(entry: Arrays, folder: Path) -> ImageTable:
    """Undoes `images_entry`."""

    def rows_with(name: str) -> np.ndarray:
        return np.flatnonzero(entry[name].any(axis=1)) if name in entry else np.zeros(0, int)

    columns: list[Columns] = []
    if len(rows := rows_with("pixel_digests")):
        columns.append(Summaries(rows, entry["pixel_digests"][rows], entry["fingerprints"][rows]))
    if len(rows := rows_with("groups")):
        columns.append(Groups(rows, entry["groups"][rows]))
    if len(rows := rows_with("paths")):
        sources = [locations.source_at(route, folder) for route in _decoded(entry["routes"])]
        stamps = [b"" if key == _NO_STAMP else key for key in as_keys(entry["stamps"][rows])]
        source_of = np.array(sources, object)[entry["sources"][rows]]
        paths = np.array(_decoded(entry["paths"][rows]), object)
        columns.append(Locations(rows, source_of, paths, np.array(stamps, object)))
    return ImageTable(entry["digests"], entry["labels"]).with_columns(*columns)


def features_entry(images: ImageTable) -> Arrays:
    """Returns the table's features, each with its image's digest and label."""
    if not images.features:
        return {}
    entry = dict(vars(images.features))
    rows = entry.pop("rows")
    return entry | {"digests": images.digests[rows], "labels": images.labels[rows]}


def with_features_entry(images: ImageTable, entry: Arrays) -> ImageTable:
    """Undoes `features_entry`."""
    if not entry:
        return images
    free_rows = collections.defaultdict(list)  # A run's data set may hold an image twice.
    for row, key in reversed([*enumerate(images.keys)]):
        free_rows[key].append(row)
    rows = np.array([(free_rows[key] or [-1]).pop() for key in as_keys(entry["digests"])])
    features = Features(rows, entry["embeddings"], entry["was_trained_on"], entry["is_carried"])
    return images.with_columns(features.take(rows >= 0))


def _encoded(texts: Iterable[str]) -> UInt8[np.ndarray, "texts longest"]:
    """Returns each path's bytes, padded with zeros."""
    encoded = np.array([*map(os.fsencode, texts)], "S")
    return encoded.view(np.uint8).reshape(len(encoded), -1)


def _decoded(rows: UInt8[np.ndarray, "texts longest"]) -> list[str]:
    return [os.fsdecode(row.tobytes().rstrip(b"\0")) for row in rows]
