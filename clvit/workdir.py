"""A run's folder: who may write to it, and what it records about how the run was made."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock
from ml_collections import ConfigDict

from clvit import files, provenance
from clvit.config.loading import OPERATIONAL, as_json, flatten
from clvit.errors import UserError

_MARK = "clvit.txt"
_OURS = (
    "attention.npz",
    "checkpoints",
    "config.json",
    "environment.json",
    "parameters.txt",
    "record.json",
    "report.html",
    "results.json",
)


def has_saved_run(workdir: Path) -> bool:
    """Whether a run has saved anything in `workdir`."""
    return (workdir / _MARK).exists() and (workdir / "record.json").exists()


def is_finished(workdir: Path) -> bool:
    """Whether the run in `workdir` has gone through all its tasks."""
    return has_saved_run(workdir) and (workdir / "results.json").exists()


def refuse_other_config(workdir: Path, config: ConfigDict) -> None:
    """Raises if `workdir` holds a saved run whose results `config` would change."""
    if not has_saved_run(workdir):
        return
    before, now = flatten(files.read_json(workdir / "config.json")), flatten(as_json(config))
    changes = [
        f"  {key}: {before[key]} -> {now[key]}"
        for key in now
        if key in before and key not in OPERATIONAL and before[key] != now[key]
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
    files.write_json(workdir / "config.json", as_json(config))
    environment = {"versions": provenance.versions(), "devices": devices, "precision": precision}
    files.write_json(workdir / "environment.json", environment)
