"""Converts what earlier formats stored to the current one, as it is read. No file is changed.

No code outside this package knows of an earlier format.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from clvit.storage.config_history import UNRECORDED, UNRECORDED_AT_TOP
from clvit.storage.records import Json

Entries = dict[str, Any]


def model(record: Json) -> Json:
    """Returns a record's description of its model."""
    about = record["model"] if "history" in record["model"] else _with_history(record["model"])
    if record["format"] >= 3:
        return about | {"config": _completed(about["config"])}
    # The stored mean and deviation gave way to a checkpoint's. Today they would win.
    asked = {key: about["config"]["model"][key] for key in ("mean", "std")}
    was_used = all(about["network"][key] == values for key, values in asked.items())
    config = _config_before_format_3(
        about["config"], asked if was_used else {"mean": [], "std": []}
    )
    config["pixels"]["range"] = config["pixels"]["range"] or "dtype"
    return {"was_trained": False, **about, "config": {"recipe": ""} | config}


def _with_history(about: Json) -> Json:
    """Only the last change was recorded, and it had no date."""
    operation = "run" if about["change"] == "running its config" else "learn"
    change = {
        "date": "",
        "operation": about.get("operation", operation),
        "description": about["change"],
        "classes": len({*about["names"]} - {None}),
    }
    return about | {"history": [change]}


def run_config(stored: Json, record: Json) -> Json:
    """Returns a workdir's config, given one of its records. Its recipe is None if unknown."""
    if record["format"] >= 3:
        config = _completed(stored)
    else:
        config = _config_before_format_3(stored, record["run"]["origin"]["normalisation"])
    config["pixels"]["range"] = config["pixels"]["range"] or "auto"  # A run treats them alike.
    return {"recipe": None} | config


def results_config(stored: Json) -> Json:
    """Returns the config of a `results.json`, which does not state its format."""
    config = _completed(stored)
    config["pixels"]["range"] = config["pixels"]["range"] or "auto"
    # Format 1 recorded no recipe, but the recommended one shows by two of its three parts.
    parts = config["average"]["floor"] < 1, config["heads"]["carry"]
    is_recommended = sum(parts) + (config["train"]["head_start"] != "random") >= 2
    return {"recipe": "recommended:cpu" if is_recommended else ""} | config


def export(about: Json) -> Json:
    """Returns the metadata of a safetensors export."""
    # All heads of format 1 answer as the network's own last layer does.
    about = {"head": "concatenated", "is_linear": True, "files": {}, "decoding": {}, **about}
    decoding = {"short_side": 2 * about["network"]["image_size"], **about["decoding"]}
    return about | {"decoding": decoding | {"pixel_range": decoding.get("pixel_range") or "dtype"}}


def _completed(stored: Json) -> Json:
    stored = UNRECORDED_AT_TOP | stored
    config = stored | {name: values | stored.get(name, {}) for name, values in UNRECORDED.items()}
    if config["data"].pop("domains", False):
        config["data"]["layout"] = "domains"
    return config


def _config_before_format_3(stored: Json, normalisation: Json) -> Json:
    config = _completed(stored)
    config["model"] |= normalisation
    config["augment"]["on_device"] = False  # It only enlarged there, and drew the host's batches.
    return config


def stored_names(entries: Collection[str]) -> set[str]:
    """Returns the names under which any format has stored these entries."""
    return {*entries, *(["probes"] if "features" in entries else [])}


def entries(stored: Entries, record: Json) -> Entries:
    """Returns a record's arrays, of which `stored` may hold only some entries."""
    if record["format"] < 2:
        stored = _entries_from_format_1(stored, record)
    if record["format"] < 3 and "paths" in stored.get("learned", {}):
        stored = stored | {"learned": _with_relative_paths(stored["learned"])}
    if record["format"] < 3 and "statistics" in stored:
        heads = stored["statistics"].items()
        stored = stored | {"statistics": {name: _with_triangles(own) for name, own in heads}}
    return with_weights(stored)


def with_weights(stored: Entries) -> Entries:
    """Gives equal weights to held-out scores that have none, as before format 3."""
    if "held_out" not in stored:
        return stored
    ones = np.ones(len(stored["held_out"]["novelty"]))
    weights = {"novelty_weights": ones, "probability_weights": ones}
    return stored | {"held_out": weights | stored["held_out"]}


def _entries_from_format_1(stored: Entries, record: Json) -> Entries:
    stored = dict(stored)
    if probes := stored.pop("probes", None):  # These were images that nothing had trained on.
        stored["features"] = probes | {"was_trained_on": np.zeros(len(probes["labels"]), bool)}
    factors = stored.pop("covariances", {})  # The heads shared these and their statistics.
    if shared := stored.get("statistics"):
        moments = {name: shared[name] for name in ("means", "counts")}
        by_head = {
            "class_mean": moments,
            "discriminant": shared,
            "refined": moments | {"covariances": factors},
        }
        fitted = {key.partition("/")[0] for key in record["arrays"].get("heads", ())}
        stored["statistics"] = {name: by_head[name] for name in sorted(fitted)}
    return stored


def _with_triangles(stats: Entries) -> Entries:
    """Format 1 stored a triangular factor with its zeros, and format 2 kept those that it found."""
    if "covariances" not in stats:
        return stats
    factors = {
        label: own[np.tri(len(own), dtype=bool)] if own.ndim == 2 else own
        for label, own in stats["covariances"].items()
    }
    return stats | {"covariances": factors}


def _with_relative_paths(learned: Entries) -> Entries:
    """Paths were absolute, and did not say where their source began. Most are CLASS/IMAGE."""
    whole = (row.tobytes().rstrip(b"\0") for row in learned["paths"])
    parts = [path.rsplit(b"/", min(2, path.rpartition(b"://")[2].count(b"/"))) for path in whole]
    routes, sources = np.unique([source or b"/" for source, *_ in parts], return_inverse=True)
    paths = np.array([b"/".join(inner) for _, *inner in parts])
    return learned | {
        "routes": routes.view(np.uint8).reshape(len(routes), -1),
        "sources": sources,
        "paths": paths.view(np.uint8).reshape(len(paths), -1),
        "stamps": np.zeros_like(learned["digests"]),
    }


def stage(stored: str | int, names: Sequence[str]) -> str:
    """Returns the name of a stopped run's stage, given its task's. Format 1 stored a position."""
    if isinstance(stored, str):
        return stored
    # The heads were fitted in the stage that added to their statistics.
    return [name for name in names if name != "fit heads"][stored]


def training_leaves(stored: Mapping[str, Any], paths: Collection[str]) -> Mapping[str, Any]:
    """Returns a stopped phase's arrays by their `paths`. Format 1 numbered them."""
    if stored.keys() == {str(index) for index in range(len(paths))}:
        return {path: stored[str(index)] for index, path in enumerate(paths)}
    return stored


def is_unmarked_attempt(record: Json) -> bool:
    """Whether an unfinished `learn` of format 1 saved it. That left no mark in its folder."""
    return record.keys() == {"format", "run", "arrays"}
