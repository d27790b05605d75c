"""Holds a config against the one that a run or a model began with."""

import contextlib
import copy
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from clvit.config import loading
from clvit.config.defaults import default_config
from clvit.errors import UserError
from clvit.storage import files, format_2, store, workdir

log = logging.getLogger(__name__)

# Files may move between two starts of a run. Their digests say whether they are the same.
PATHS = ("data.source", "data.train_list", "data.test_list", "model.weights")
# These say which run it is. No release tunes them, so another value means another run.
_IDENTITY = ("seed", "method", "learner")
# Format 1 recorded no recipe. These keys tell its shipped configs and their variants apart.
_BENCHMARK = ("data.", "model.")
# Left empty, these ask for whatever suits the backbone, and so agree with any stored value.
NORMALISATION = ("model.mean", "model.std")


def filled_in(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stored config's values by dotted key. A newer key has its default."""
    return loading.values_of(default_config()) | loading.flatten(stored)


def changes(stored: Mapping[str, Any], config: ConfigDict) -> dict[str, str]:
    """Describes, by key, how `config` differs from a stored one in what shapes the results."""
    from clvit.config import scope  # It imports every method, and with them JAX.

    old, new = filled_in(stored), loading.values_of(config)
    unset = (key for key in NORMALISATION if not new[key])
    ignored = {"recipe", *loading.OPERATIONAL, *scope.idle_keys(new), *unset}
    return {
        key: f"  {key}: {old[key]} -> {new[key]}"
        for key in new
        if key in old and key not in ignored and old[key] != new[key]
    }


def with_stored_values(
    config: ConfigDict, stored: Mapping[str, Any], keys: Collection[str]
) -> ConfigDict:
    """Returns a copy of `config` in which `keys` have their stored values."""
    config, old = copy.deepcopy(config), filled_in(stored)
    config.update_from_flattened_dict(
        {key: tuple(old[key]) if isinstance(old[key], list) else old[key] for key in keys}
    )
    return config


def as_begun(
    folder: Path, config: ConfigDict, typed: Collection[str] = (), may_move: bool = True
) -> ConfigDict:
    """Returns the config with which the run in `folder` goes on, or refuses one that is another's.

    A key that was not given takes its stored value, so a run outlasts a change to its recipe.

    Args:
        folder: The workdir, which may be new.
        config: What the run was asked for now.
        typed: The keys that the command line set. Those that differ from the recipe count too.
        may_move: Whether the data and the weights may have other paths.
    """
    if (stored := _stored_config(folder)) is None:
        return config
    changed, given = changes(stored, config), loading.departures(config) | {*typed}
    if "recipe" not in stored:
        given |= {key for key in changed if key.startswith(_BENCHMARK)} - {"model.weights"}
    elif stored["recipe"] != config.recipe:
        given |= {*changed}
    given |= {*_IDENTITY, *PATHS} - {"model.weights"}
    refused = [key for key in changed if key in given and not (may_move and key in PATHS)]
    if refused:
        lines = [f"{folder} holds a run with another config:", *map(changed.get, refused)]
        raise UserError(
            "\n".join([*map(str, lines), "Choose a new --workdir, or delete that one."])
        )
    if kept := [key for key in changed if key not in given]:
        values = ", ".join(f"{key}={filled_in(stored)[key]}" for key in kept)
        log.warning("%s keeps the values that it began with: %s.", folder, values)
    return with_stored_values(config, stored, [*kept, *NORMALISATION])


def _stored_config(folder: Path) -> dict[str, Any] | None:
    if not workdir.has_save(folder):
        return None
    if not (path := folder / "config.json").exists():
        raise UserError(f"{folder} holds a model, not a run. Choose a new --workdir.")
    try:
        return _upgraded(dict(files.read_json(path)), folder)
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is damaged. Restore it, or choose a new --workdir.") from error


def _upgraded(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The run's newest whole record says which format its config has."""
    for name in (store.RECORD, store.PREVIOUS):
        with contextlib.suppress(store.Damaged):
            if (record := store.Store(folder).record(name)) and "run" in record:
                used = record["run"]["origin"]["normalisation"]
                return format_2.config(stored, used) if record["format"] < 3 else stored
    return stored
