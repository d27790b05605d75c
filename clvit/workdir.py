"""A run's folder: who may write to it, and what it records about how the run was made."""

import contextlib
import importlib.metadata
import json
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict

import clvit
from clvit import files
from clvit.config.loading import flatten
from clvit.errors import UserError

_MARK = "clvit.txt"
_OURS = (
    "checkpoints",
    "config.json",
    "environment.json",
    "parameters.txt",
    "record.json",
    "results.json",
)
# These change how a run is carried out, not what it computes, so a resumed run may differ in them.
_OPERATIONAL = ("checkpoint_seconds", "data.cache_mb", "data.token_cache_mb", "data.workers")
_LIBRARIES = (
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "tensorflow-datasets",
    "grain",
    "clu",
    "ml-collections",
    "numpy",
    "pillow",
)


def has_saved_run(workdir: Path) -> bool:
    """Whether a run has saved anything in `workdir`."""
    return (workdir / _MARK).exists() and (workdir / "record.json").exists()


def refuse_other_config(workdir: Path, config: ConfigDict) -> None:
    """Raises if `workdir` holds a saved run whose results `config` would change."""
    if not has_saved_run(workdir):
        return
    before, now = flatten(files.read_json(workdir / "config.json")), flatten(_as_json(config))
    changes = [
        f"  {key}: {before[key]} -> {now[key]}"
        for key in now
        if key in before and key not in _OPERATIONAL and before[key] != now[key]
    ]
    if changes:
        lines = [f"{workdir} holds a run with another config:", *changes]
        raise UserError("\n".join([*lines, "Choose a new --workdir, or delete that one."]))


@contextlib.contextmanager
def claim(workdir: Path) -> Iterator[None]:
    """Creates `workdir` if need be, and keeps other processes out of it meanwhile."""
    # A run overwrites and prunes these names, so they must not be another program's.
    if not (workdir / _MARK).exists() and (
        theirs := [name for name in _OURS if (workdir / name).exists()]
    ):
        raise UserError(f"{workdir} holds another program's {theirs[0]}. Choose a new --workdir.")
    lock = filelock.FileLock(workdir / ".lock", blocking=False)
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        (workdir / _MARK).write_text("This folder is a clvit workdir.\n", encoding="utf-8")
        lock.acquire()
    except filelock.Timeout as error:
        raise UserError(
            f"Another process is using {workdir}. Wait, or choose a new --workdir."
        ) from error
    except OSError as error:
        raise UserError(
            f"Cannot write to {workdir}: {error.strerror}. Choose another --workdir."
        ) from error
    try:
        yield
    finally:
        lock.release()


def describe_run(workdir: Path, config: ConfigDict, devices: str, precision: str) -> None:
    """Writes the resolved config, and the versions and hardware that run it."""
    files.write_json(workdir / "config.json", _as_json(config))
    versions = {"clvit": clvit.__version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in _LIBRARIES}
    files.write_json(
        workdir / "environment.json",
        {"versions": versions, "devices": devices, "precision": precision},
    )


def _as_json(config: ConfigDict) -> dict[str, Any]:
    # A user's learner is noted by name. Nothing is ever imported from a record.
    text = json.dumps(
        config.to_dict(), default=lambda code: getattr(code, "__qualname__", type(code).__name__)
    )
    return json.loads(text)
