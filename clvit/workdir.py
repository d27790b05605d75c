"""A run's or a model's folder: who may write to it, and what it says about how it was made."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict

from clvit import files, provenance
from clvit.config import default_config
from clvit.config.loading import OPERATIONAL, as_json, flatten
from clvit.data import scans
from clvit.errors import UserError

MARK = "clvit.txt"
_OURS = (
    "attention.npz",
    "checkpoints",
    "config.json",
    "environment.json",
    "learning",
    "parameters.txt",
    "previous.json",
    "record.json",
    "report.html",
    "results.json",
)


def has_save(folder: Path) -> bool:
    """Whether a run or a model has been saved in `folder`."""
    records = (folder / name for name in ("record.json", "previous.json"))
    return (folder / MARK).exists() and any(record.exists() for record in records)


def is_finished(workdir: Path) -> bool:
    """Whether the run in `workdir` has gone through all its tasks."""
    return has_save(workdir) and (workdir / "results.json").exists()


def changes(before: Mapping[str, Any], config: ConfigDict) -> dict[str, str]:
    """Describes, by key, how `config` differs from a recorded one in what shapes the results."""
    # A key that is newer than the record had its default.
    old, new = flatten(as_json(default_config())) | flatten(before), flatten(as_json(config))
    return {
        key: f"  {key}: {old[key]} -> {new[key]}"
        for key in new
        if key in old and key not in OPERATIONAL and old[key] != new[key]
    }


def refuse_other_config(workdir: Path, config: ConfigDict, but: Collection[str] = ()) -> None:
    """Raises if `workdir` holds a model, or a run that differs in any key `but` those given."""
    if not has_save(workdir):
        return
    if not (workdir / "config.json").exists():
        raise UserError(f"{workdir} holds a model, not a run. Choose a new --workdir.")
    try:
        changed = changes(files.read_json(workdir / "config.json"), config)
    except ValueError as error:
        raise UserError(
            f"{workdir / 'config.json'} is damaged. Restore it, or choose a new --workdir."
        ) from error
    if lines := [line for key, line in changed.items() if key not in but]:
        lines.insert(0, f"{workdir} holds a run with another config:")
        raise UserError("\n".join([*lines, "Choose a new --workdir, or delete that one."]))


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Creates `folder` if need be, and keeps other writers out of it meanwhile."""
    # These names are overwritten and pruned, so they must not be another program's.
    is_new, is_marked = not folder.exists(), (folder / MARK).exists()
    if not is_marked and (theirs := [name for name in _OURS if (folder / name).exists()]):
        raise UserError(f"{folder} holds another program's {theirs[0]}. Choose a new folder.")
    if not (is_new or is_marked):
        _refuse_images(folder)
    with contextlib.ExitStack() as held:
        with files.writing_to(folder):
            if not is_marked:
                files.write_bytes(folder / MARK, b"This folder is a clvit workdir or model.\n")
            try:
                # The kernel frees this lock when its process dies. A bucket has nothing like it.
                if not files.is_remote(folder):
                    held.enter_context(filelock.FileLock(folder / ".lock", blocking=False))
            except filelock.Timeout as error:
                raise UserError(
                    f"Another process is using {folder}. Wait, or choose a new folder."
                ) from error
        try:
            yield
        except UserError:  # A mistake leaves no empty folder behind.
            if is_new and {path.name for path in folder.iterdir()} <= {MARK, ".lock"}:
                files.remove_tree(folder)
            raise


def _refuse_images(folder: Path) -> None:
    """Our subfolders would pass for classes there. It is what a forgotten MODEL_DIR leads to."""
    found = filter(scans.is_named_as_image, scans.walk(folder) if folder.is_dir() else ())
    if image := next((path for path in found if path.parent != folder), None):
        raise UserError(
            f"{folder} holds images, such as {image}. Give the model or the run a new folder."
        )


def describe_run(workdir: Path, config: ConfigDict, devices: str, precision: str) -> None:
    """Writes the resolved config, and the versions and hardware that run it."""
    environment = {"versions": provenance.versions(), "devices": devices, "precision": precision}
    with files.writing_to(workdir):
        files.write_json(workdir / "config.json", as_json(config))
        files.write_json(workdir / "environment.json", environment)
