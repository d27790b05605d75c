"""Brings what an earlier format stored up to the current one. Nothing on the disk is changed."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from clvit.storage import format_2


def stored_names(entries: Collection[str]) -> set[str]:
    """Returns the names under which any format has stored these entries."""
    return {*entries, *(["probes"] if "features" in entries else [])}


def entries(stored: dict[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a record's entries, or some of them, in the current layout."""
    if record["format"] < 2:
        stored = _from_format_1(stored, record)
    if record["format"] < 3 and "paths" in (learned := stored.get("learned", {})):
        # Paths were absolute, and did not say where their source began. Most are class/image.
        depths = np.full(len(learned["labels"]), 2, np.uint8)
        stored = stored | {"learned": learned | {"depths": depths}}
    return stored


def model(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a record says of its model, but for the arrays, in the current format."""
    return format_2.model(record["model"]) if record["format"] < 3 else record["model"]


def _from_format_1(stored: dict[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    if probes := stored.get("probes"):  # Only images that nothing trained on had their features.
        stored = {name: entry for name, entry in stored.items() if name != "probes"}
        stored["features"] = probes | {"was_trained_on": np.zeros(len(probes["labels"]), bool)}
    if "statistics" not in stored:
        return stored
    # The heads shared "statistics" and "covariances". Now each has its own.
    shared = stored["statistics"]
    moments = {name: shared[name] for name in ("means", "counts")}
    by_head = {
        "class_mean": moments,
        "discriminant": shared,
        "refined": moments | {"covariances": stored.get("covariances", {})},
    }
    fitted = {key.partition("/")[0] for key in record["arrays"].get("heads", ())}
    rest = {name: entry for name, entry in stored.items() if name != "covariances"}
    return rest | {"statistics": {name: by_head[name] for name in sorted(fitted)}}


def stage(stored: str | int, names: Sequence[str]) -> str:
    """Returns the name of a stopped run's stage, given its task's. Format 1 stored a position."""
    if isinstance(stored, str):
        return stored
    # The heads were fitted in the stage that added to their statistics.
    return [name for name in names if name != "fit heads"][stored]


def recipe(config: Mapping[str, Any]) -> str:
    """Returns the name of a stored config's recipe, given its values by dotted key.

    Format 1 recorded none, but the recommended recipe is known by having two of its three parts.
    """
    if config.get("recipe"):
        return config["recipe"]
    parts = (
        config["average.floor"] < 1,
        config["heads.carry"],
        config["train.head_start"] != "random",
    )
    return "recommended:cpu" if "recipe" not in config and sum(parts) >= 2 else ""
