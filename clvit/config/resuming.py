"""Compares a config with the one that a run or a model began with."""

import contextlib
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from clvit.config import loading, unused_keys
from clvit.errors import UserError
from clvit.storage import files, migrations, store, workdir

log = logging.getLogger(__name__)

# Files may move between two starts of a run. Their digests say whether they are the same.
_PATHS = ("data.source", "data.train_list", "data.test_list", "model.weights")
_DIGEST = "file_sha256"
# No release tunes these, so another value means another run.
_IDENTITY = ("seed", "method", "learner", _DIGEST)
# If a run's recipe is unknown, these keys tell the shipped configs and their variants apart.
_BENCHMARK = ("data.", "model.")
# Left empty, these ask for whatever suits the backbone, and so agree with any stored value.
NORMALISATION = ("model.mean", "model.std")


def changes(stored: Mapping[str, Any], config: ConfigDict) -> dict[str, str]:
    """Describes each key that affects results and differs between `stored` and `config`."""
    new = loading.values_of(config)
    unset = (key for key in NORMALISATION if not new[key])
    ignored = {"recipe", *loading.OPERATIONAL, *unused_keys.find(new), *unset}
    return {
        key: f"  {key}: {stored[key]} -> {new[key]}"
        for key in new
        if key in stored and key not in ignored and stored[key] != new[key]
    }


def config_for_resume(
    folder: Path, config: ConfigDict, typed: Collection[str] = (), may_move: bool = True
) -> ConfigDict:
    """Returns the config with which the run in `folder` resumes, or refuses another run's config.

    A key that the user did not set keeps its stored value, so a run survives a new default.

    Args:
        folder: The workdir, which may be new.
        config: What the run was asked for now.
        typed: The keys that the command line set. Those that differ from the recipe count too.
        may_move: Whether the data and the weights may have other paths.
    """
    if (stored := _stored_values(folder)) is None:
        return config
    if not stored[_DIGEST]:  # It began before digests were kept, or with a config made in Python.
        config = loading.with_values(config, {_DIGEST: ""})
    changed, given = changes(stored, config), loading.departures(config) | {*typed}
    if _DIGEST in changed and not changed.keys() & {"learner", "head"}:
        raise _edited(folder)
    if stored["recipe"] is None:
        given |= {key for key in changed if key.startswith(_BENCHMARK)} - {"model.weights"}
    elif stored["recipe"] != config.recipe:
        given |= {*changed}
    given |= {*_IDENTITY, *_PATHS} - {"model.weights"}
    refused = [changed[key] for key in changed if key in given and not (may_move and key in _PATHS)]
    if refused:
        lines = [f"{folder} holds a run with another config:", *refused]
        raise UserError("\n".join([*lines, "Choose a new --workdir, or delete that one."]))
    if kept := [key for key in changed if key not in given]:
        values = ", ".join(f"{key}={stored[key]}" for key in kept)
        log.warning("%s keeps the values that it began with: %s.", folder, values)
    return loading.with_values(config, {key: stored[key] for key in (*kept, *NORMALISATION)})


def require_same_file(folder: Path, config: ConfigDict) -> None:
    """Refuses if `folder` holds a run that another version of the config's file made."""
    if (stored := _stored_values(folder)) and stored[_DIGEST] not in ("", config[_DIGEST]):
        raise _edited(folder)


def _edited(folder: Path) -> UserError:
    return UserError(
        f"The config's file, or a module of yours that it imports, has changed since {folder} "
        "began. Runs of the two versions must not be mixed.\nRestore the file, choose a new "
        "--workdir (for a sweep, --out), or delete the old runs."
    )


def _stored_values(folder: Path) -> dict[str, Any] | None:
    if not workdir.has_save(folder):
        return None
    if not (path := folder / "config.json").exists():
        raise UserError(f"{folder} holds a model, not a run. Choose a new --workdir.")
    try:
        return loading.flatten(migrations.run_config(files.read_json(path), _run_record(folder)))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"{path} is damaged. Restore it, or choose a new --workdir.") from error


def _run_record(folder: Path) -> dict[str, Any]:
    """Returns the newest undamaged record. If both are damaged, restoring the run reports it."""
    for name in (store.RECORD, store.PREVIOUS):
        with contextlib.suppress(store.Damaged):
            if (record := store.Store(folder).record(name)) and "run" in record:
                return record
    return {"format": store.FORMAT}
