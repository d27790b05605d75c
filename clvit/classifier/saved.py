"""A trained model as a value, and as a folder. Opening one imports no JAX."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from ml_collections import ConfigDict

from clvit.classifier import locations, recovery, slim_models
from clvit.config import default_config, stored
from clvit.config.loading import as_json, flatten
from clvit.errors import UserError
from clvit.storage import attempts, migrations, store, workdir

if TYPE_CHECKING:
    from clvit.heads.base import Head
    from clvit.models.classifier import Classifier
    from clvit.models.networks import Network

BY_ITS_RUN = "running its config"


@dataclasses.dataclass(frozen=True)
class Trained:
    """All that predicting and further learning need.

    Attributes:
        config: The recipe, as a record holds it.
        network: The architecture.
        names: The class of each column of the head. A removed class leaves None. A head that cannot
            merge classes keeps all their columns under the one name.
        task_sizes: How many columns each task brought.
        temperature: Divides the logits.
        is_calibrated: Whether that was fitted to held-out images.
        prior_temperature: The temperature when training last outdated those images' embeddings.
            It then stands in for them.
        former_names: The column of each name that a class had before it was renamed or merged.
        change: What made this version, such as "renaming a to b", for messages.
        was_trained: Whether `learn` has trained its backbone. See `has_trained`.
        state: The parameters, and what the learner and the head keep.
        commit: The commit that `load` read it from, if it did. It is not stored.
    """

    config: dict[str, Any]
    network: "Network"
    names: list[str | None]
    task_sizes: list[int]
    temperature: float = 1.0
    is_calibrated: bool = False
    prior_temperature: float | None = None
    former_names: dict[str, int] = dataclasses.field(default_factory=dict)
    change: str = ""
    was_trained: bool = False
    state: store.Arrays = dataclasses.field(default_factory=dict)
    commit: str = ""

    @property
    def classes(self) -> list[str]:
        """The names that it can answer with, in the order of learning."""
        return [name for name in dict.fromkeys(self.names) if name is not None]

    @functools.cached_property
    def columns(self) -> dict[str, int]:
        """The column that a folder of each present or former name belongs to."""
        present = {name: column for column, name in reversed([*enumerate(self.names)]) if name}
        former = {
            old: present[name] for old, k in self.former_names.items() if (name := self.names[k])
        }
        return former | present

    @property
    def additions(self) -> list[list[str]]:
        """The classes that each addition brought, of those that brought any."""
        columns, ends = self.columns, list(itertools.accumulate(self.task_sizes))
        additions: dict[int, list[str]] = {end: [] for end in ends if end}
        for name in self.classes:
            additions[ends[bisect.bisect_right(ends, columns[name])]].append(name)
        return list(additions.values())

    @property
    def live_columns(self) -> list[int]:
        """The columns that have a class."""
        return [column for column, name in enumerate(self.names) if name is not None]

    @property
    def has_trained(self) -> bool:
        """Whether the backbone has trained on any images. A run and format 1 only imply it."""
        is_frozen = not self.config["learner"] and self.config["method"] in ("frozen", "auto")
        was_carried = "features" in self.state and self.state["features"]["is_carried"].any()
        return bool(self.was_trained or not is_frozen or was_carried or "unaveraged" in self.state)

    def with_entries(self, **entries: store.Arrays | None) -> "Trained":
        """Returns it with these entries in its state. An empty one is dropped."""
        state = {name: entry for name, entry in (self.state | entries).items() if entry}
        return dataclasses.replace(self, state=state)

    def about(self) -> dict[str, Any]:
        """Returns all but the arrays, as the record holds it."""
        names = (field.name for field in dataclasses.fields(self))
        return {name: getattr(self, name) for name in names if name not in ("state", "commit")}

    def recipe(self) -> ConfigDict:
        """Returns the config. A key that is newer than the model has its default."""
        config = default_config()
        return stored.with_stored_values(config, self.config, flatten(config).keys() - {"learner"})

    def head(self) -> "Head":
        """Returns its test-time head."""
        from clvit.heads import HEADS

        return HEADS[self.config["head"]](self.recipe(), self.network)


def about_run(
    config: ConfigDict, model: "Classifier", names: Sequence[str], task_sizes: Sequence[int]
) -> dict[str, Any]:
    """Returns what makes a finished run's last save a model."""
    from clvit.heads import HEADS
    from clvit.models import networks

    temperature = 1.0 if HEADS[config.head].is_closed_form else config.train.temperature
    network = networks.describe(model)
    trained = Trained(as_json(config), network, [*names], [*task_sizes], temperature)
    return dataclasses.replace(trained, change=BY_ITS_RUN).about()


def load(folder: Path, only: Collection[str] | None = None) -> Trained:
    """Reads the model in `folder`, with all its state or `only` some entries."""
    return _newest(folder, only)[0]


def load_with_counts(folder: Path) -> tuple[Trained, list[int]]:
    """Reads the model without its state, and how many images each column has learned."""
    model, found = _newest(folder, only=())
    if "images" in found:  # Only a run and format 1 note none.
        return model, found["images"]
    return (model := load(folder, ["learned"])), _counted(model)


def load_previous(folder: Path, only: Collection[str]) -> Trained | None:
    """Reads the version that undo would bring back, if there is a whole one."""
    kept = store.Store(folder)
    with contextlib.suppress(store.Damaged):
        if kept.has_two_versions() and "model" in (found := kept.record(store.PREVIOUS) or {}):
            return _opened(folder, found, only)
    return None


def _newest(folder: Path, only: Collection[str] | None) -> tuple[Trained, dict[str, Any]]:
    """Readers take no lock. If a writer deletes the arrays meanwhile, it reads the new commit."""
    found = record(folder)
    with recovery.advising(folder):
        while True:
            try:
                return _opened(folder, found, only), found
            except UserError:
                if found == (found := record(folder)):
                    raise


def _opened(folder: Path, found: dict[str, Any], only: Collection[str] | None) -> Trained:
    state = store.Store(folder).arrays(found, only)
    if "borrowed" in found and "params" in state:
        state["params"] = slim_models.joined(state["params"], found["borrowed"])
    if "learned" in state:
        state["learned"] = locations.opened(state["learned"], found.get("sources", ()), folder)
    return Trained(**migrations.model(found), state=state, commit=store.commit_of(found))


def record(folder: Path) -> dict[str, Any]:
    """Returns the record of the model in `folder`."""
    require(folder)
    with recovery.advising(folder):
        found = store.Store(folder).record() or {}
    if "model" not in found:
        raise UserError(f"{folder} holds a run that has not finished. Repeat its command first.")
    return found


def save(
    model: Trained,
    folder: Path,
    *,
    started_from: str | None = None,
    history: store.History = "add",
    slim: bool | None = None,
) -> str:
    """Makes `model` the newest version in `folder`, which the caller has claimed.

    Args:
        model: The model.
        folder: Its folder.
        started_from: The commit that it may replace, or "" for none. With None it replaces any.
        history: What is left for undo. After "erase", no file in the folder holds anything of an
            earlier version. A model that stops keeping features always erases.
        slim: Whether to leave out what its public backbone has. By default, as the last version.

    Returns:
        The new commit.
    """
    kept = store.Store(folder)
    with recovery.advising(folder):
        before = kept.record() or {}
    if before and "model" not in before:
        raise UserError(f"{folder} holds a run that has not finished. Choose a new folder.")
    if before and started_from not in (None, store.commit_of(before)):
        raise _moved_on(folder, before, is_related=bool(started_from))
    notes = {"run": before["run"]} if "run" in before else {}  # A workdir's report needs it.
    notes |= {"model": model.about(), "images": _counted(model)}
    was_slim, state = "borrowed" in before, dict(model.state)
    state["learned"], notes["sources"] = locations.stored(state["learned"], folder)
    if slim or (slim is None and was_slim and "weights" in model.network):
        weights, size = slim_models.lender(model.config, model.network), model.network["image_size"]
        state["params"], notes["borrowed"] = slim_models.split(state["params"], weights, size)
        notes["model"]["network"] = model.network | {"weights": weights}
    if before and _keeps_features(before["model"]) and not _keeps_features(notes["model"]):
        history = "erase"
    if history == "erase":
        attempts.discard_all(folder / attempts.FOLDER)
    # A checkpoint that is reused may hold other arrays too, which must then be able to go.
    is_afresh = history == "erase" or (slim and not was_slim)
    kept.commit(notes, state, [] if is_afresh else None, history)
    return store.commit_of(record(folder))


def revise(model: Trained, folder: Path) -> None:
    """Saves `model` with the arrays that `folder` has, which the caller has claimed."""
    kept, before = store.Store(folder), record(folder)
    if model.commit != store.commit_of(before):
        raise _moved_on(folder, before, is_related=True)
    notes = {key: value for key, value in before.items() if key not in ("format", "arrays")}
    with recovery.advising(folder):
        state = kept.arrays(before)
    learned = locations.opened(state["learned"], before.get("sources", ()), folder)
    state["learned"], notes["sources"] = locations.stored(learned, folder)
    kept.commit(notes | {"model": model.about()}, state)


def _keeps_features(about: dict[str, Any]) -> bool:
    return about["config"]["heads"].get("keep_features", False)


def _moved_on(folder: Path, newest: dict[str, Any], is_related: bool) -> UserError:
    if is_related:
        return UserError(
            f"{folder} has changed since this model was loaded or saved, last by "
            f"{newest['model']['change']}. Saving would undo that.\n"
            "Load it again and repeat your change. In Python, overwrite=True replaces it."
        )
    return UserError(
        f"{folder} holds another model. To add to it, open it with clvit.load. To replace it, "
        "save with overwrite=True."
    )


def undo(folder: Path) -> Trained:
    """Swaps the newest version with the one before, and returns that. A second undo is a redo."""
    require(folder)
    kept = store.Store(folder)
    with workdir.claim(folder):
        try:
            previous = kept.record(store.PREVIOUS) or {}
            if "model" not in previous or not kept.has_two_versions():
                raise UserError(f"{folder} has no earlier version to go back to.")
            kept.restore_previous()
        except store.Damaged as damage:
            raise UserError(
                f"{damage}\nThe version before is not whole, so nothing was undone. "
                "Only a backup can bring it back."
            ) from damage
    return Trained(**migrations.model(previous))


def require(folder: Path) -> None:
    """Raises unless something has been saved in `folder`."""
    if not workdir.has_save(folder):
        problem = "holds no model" if folder.exists() else "does not exist"
        raise UserError(
            f"{folder} {problem}. Make one with `clvit learn`, or give a finished workdir."
        )


def _counted(model: Trained) -> list[int]:
    return np.bincount(model.state["learned"]["labels"], minlength=len(model.names)).tolist()
