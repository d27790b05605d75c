"""Saves a model to a folder, and loads it. Loading imports no JAX."""

import contextlib
import dataclasses
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from clvit.classifier import serialization, slim_models
from clvit.classifier.model import SavedModel
from clvit.errors import UserError
from clvit.storage import attempts, migrations, store, workdir
from clvit.storage.records import Json

# The entries to load for a purpose that does not need all of them.
FOR_PREDICTING = ("params", "heads", "detector", "held_out")
FOR_REVIEW = (*FOR_PREDICTING, "learned", "features")


def load(folder: Path, only: Collection[str] | None = None) -> SavedModel:
    """Reads the model in `folder`, with all its arrays or `only` some entries.

    Readers take no lock. If a writer deletes the arrays meanwhile, this reads the new commit.
    """
    found = _record(folder)
    with _advising_on_damage(folder):
        while True:
            try:
                return _opened(folder, found, only)
            except UserError:
                if found == (found := _record(folder)):
                    raise


def load_previous(folder: Path, only: Collection[str]) -> SavedModel | None:
    """Reads the version that undo would bring back, if there is an undamaged one."""
    commits = store.Store(folder)
    with contextlib.suppress(store.Damaged):
        if commits.has_two_versions() and "model" in (
            found := commits.record(store.PREVIOUS) or {}
        ):
            return _opened(folder, found, only)
    return None


def image_counts(folder: Path) -> list[int]:
    """Returns how many images each column has learned. Only a run's arrays must be read for it."""
    return _record(folder).get("images") or _counts(load(folder, ["learned"]))


def is_slim(folder: Path) -> bool:
    """Whether the model in `folder` names its backbone's weights instead of holding them."""
    return "borrowed" in _record(folder)


def save(
    model: SavedModel,
    folder: Path,
    *,
    started_from: str | None = None,
    history: store.History = "add",
    slim: bool | None = None,
) -> str:
    """Commits `model` as the newest version in `folder`, which the caller has claimed.

    Args:
        model: The model.
        folder: Its folder.
        started_from: The commit that it may replace, or "" for none. With None it replaces any.
        history: What is left for undo. After "erase", no file in the folder holds anything of an
            earlier version. A model that stops keeping features always erases.
        slim: Whether to leave out the weights of its public backbone. By default, as before.

    Returns:
        The new commit.
    """
    commits = store.Store(folder)
    with _advising_on_damage(folder):
        before = commits.record() or {}
    if before and "model" not in before:
        raise UserError(f"{folder} holds a run that has not finished. Choose a new folder.")
    if before and started_from not in (None, store.commit_of(before)):
        raise _conflict(folder, before, is_same_model=bool(started_from))
    notes = {"run": before["run"]} if "run" in before else {}  # A workdir's report needs it.
    was_slim = "borrowed" in before
    if slim or (slim is None and was_slim and model.network.weights):
        weights = slim_models.public_name(model.network.weights or model.config.model.weights)
        params, notes["borrowed"] = slim_models.split(
            model.params, weights, model.network.image_size
        )
        model = model.replace(
            params=params, network=dataclasses.replace(model.network, weights=weights)
        )
    had_features = before and _opened(folder, before, only=()).config.heads.keep_features
    if had_features and not model.config.heads.keep_features:
        history = "erase"
    if history == "erase":
        attempts.discard_all(folder / attempts.FOLDER)
    # A checkpoint that is reused keeps all its arrays on the disk, even those that must go.
    reused: list[str] | None = [] if history == "erase" or (slim and not was_slim) else None
    notes |= {"model": serialization.to_json(model), "images": _counts(model)}
    commits.commit(notes, serialization.to_entries(model, folder), reused, history)
    return store.commit_of(_record(folder))


def save_names(model: SavedModel, folder: Path) -> None:
    """Commits a model that was loaded without arrays, and keeps those that `folder` has."""
    commits, before = store.Store(folder), _record(folder)
    if model.commit != store.commit_of(before):
        raise _conflict(folder, before, is_same_model=True)
    with _advising_on_damage(folder):
        model = serialization.with_entries(model, commits.arrays(before), folder)
    notes = {key: value for key, value in before.items() if key not in ("format", "arrays")}
    notes["model"] = serialization.to_json(model)
    commits.commit(notes, serialization.to_entries(model, folder))


def undo(folder: Path) -> SavedModel:
    """Swaps the newest version with the one before, and returns that. A second undo is a redo."""
    require(folder)
    commits = store.Store(folder)
    with workdir.claim(folder):
        try:
            previous = commits.record(store.PREVIOUS) or {}
            if "model" not in previous or not commits.has_two_versions():
                raise UserError(f"{folder} has no earlier version to go back to.")
            commits.restore_previous()
        except store.Damaged as damage:
            raise UserError(
                f"{damage}\nThe version before is not whole, so nothing was undone. "
                "Only a backup can bring it back."
            ) from damage
    return _opened(folder, previous, only=())


def require(folder: Path) -> None:
    """Raises unless something has been saved in `folder`."""
    if not workdir.has_save(folder):
        problem = "holds no model" if folder.exists() else "does not exist"
        raise UserError(
            f"{folder} {problem}. Make one with `clvit learn`, or give a finished workdir."
        )


def _record(folder: Path) -> Json:
    require(folder)
    with _advising_on_damage(folder):
        found = store.Store(folder).record() or {}
    if "model" not in found:
        raise UserError(f"{folder} holds a run that has not finished. Repeat its command first.")
    return found


def _opened(folder: Path, record: Json, only: Collection[str] | None) -> SavedModel:
    model = serialization.from_json(migrations.model(record))
    model = serialization.with_entries(model, store.Store(folder).arrays(record, only), folder)
    if "borrowed" in record and (only is None or "params" in only):
        model = model.replace(params=slim_models.joined(model.params, record["borrowed"]))
    return model.replace(commit=store.commit_of(record))


def _counts(model: SavedModel) -> list[int]:
    return np.bincount(model.images.labels, minlength=len(model.names)).tolist()


def _last_change(record: Json) -> str:
    return migrations.model(record)["history"][-1]["description"]


def _conflict(folder: Path, newest: Json, is_same_model: bool) -> UserError:
    if is_same_model:
        return UserError(
            f"{folder} has changed since this model was loaded or saved, last by "
            f"{_last_change(newest)}. Saving would undo that.\n"
            "Load it again and repeat your change. In Python, overwrite=True replaces it."
        )
    return UserError(
        f"{folder} holds another model. To add to it, open it with clvit.load. To replace it, "
        "save with overwrite=True."
    )


@contextlib.contextmanager
def _advising_on_damage(folder: Path) -> Iterator[None]:
    """Adds a way to recover to the message, if the newest version proves to be damaged."""
    try:
        yield
    except store.Damaged as damage:
        raise UserError(f"{damage}\n{_recovery_advice(folder)}") from damage


def _recovery_advice(folder: Path) -> str:
    commits = store.Store(folder)
    with contextlib.suppress(store.Damaged):
        if previous := commits.record(store.PREVIOUS):
            commits.arrays(previous)  # The advice is given only if it will work.
            if "model" not in previous:
                return (
                    "The save before is whole. Repeat its run's command, which goes on from there."
                )
            return (
                f"`clvit classes {shlex.quote(str(folder))} undo` goes back to the version after "
                f"{_last_change(previous)}, which is whole."
            )
    return "No earlier version is whole. Restore a backup, or make the model again in a new folder."
