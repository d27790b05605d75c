"""The commands' work, from Python. The methods that only read a model are in `reading.py`."""

import dataclasses
import itertools
import logging
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from clvit.api.arguments import (
    AnyImage,
    AnyPath,
    AnySource,
    PixelRange,
    as_hints,
    as_path,
    as_source,
    as_sources,
    as_target,
    each_image,
)
from clvit.api.loading import open_model
from clvit.api.reading import ModelReader, Version
from clvit.classifier import saved
from clvit.classifier.model import SavedModel
from clvit.classifier.predictor import predictor_of
from clvit.edit import class_edits, combining, forgetting, naming
from clvit.edit.forgetting import Withdrawal
from clvit.errors import UserError
from clvit.learn import pipeline, rebuilding, recipes
from clvit.learn.lesson import Lesson
from clvit.storage import files, workdir

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Save:
    """What a folder held when a model last read or wrote it."""

    commit: str
    holds_forgotten: bool = False  # Whether the model has forgotten images since.


class Model(ModelReader):
    """An image classifier that can always learn more classes.

    Threads may share one. Its changes and saves take turns, and nothing that only reads it waits.

    Args:
        config: The recipe: a shipped config's name, a file or a `ConfigDict`. The default, "auto",
            learns each addition by "recommended" where training pays, and else by "frozen".
    """

    def __init__(self, config: str | ConfigDict | None = None):
        if isinstance(config, dict):
            raise UserError(
                "A config is a name, a file's path or a ConfigDict, and not a dict. "
                "To set single values, change what clvit.config.load_config returns."
            )
        if isinstance(config, str) and workdir.has_save(Path(config)):
            raise UserError(f"{config} is a saved model, not a recipe. Open it with clvit.load.")
        self._config = config
        self._saves: dict[str, _Save] = {}  # By the folders that it came from or was saved to.
        self._turn = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_saves": dict(self._saves), "_turn": None}  # A lock cannot be copied.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _turn=threading.RLock())

    def learn(
        self,
        folder: AnySource,
        labels: Iterable[Any] | None = None,
        *,
        layout: str = "auto",
        images: AnyPath | None = None,
        path_column: str | int | None = None,
        label_column: str | int | None = None,
        group_column: str | int | None = None,
        encoding: str | None = None,
        label: str | None = None,
        twins: str | None = None,
        pixel_range: PixelRange = None,
        relabel: bool = False,
        relearn: bool = False,
    ) -> Lesson:
        """Learns the images that are new to it. If that fails, nothing changes.

        Args:
            folder: The path of a folder, an archive or a table, or a list of such paths. Or images
                in memory: any that `predict` takes, with `labels`; (image, label) pairs; a dict
                from each class to its images; or a Hugging Face data set.
            labels: Each image's class, as a name or a whole number.
            layout: What the folder's subfolders are, as `--layout` says it.
            images: The folder or archive of a table's images.
            path_column: The column of a table or a data set that holds the images.
            label_column: The column that holds their classes.
            group_column: The column of their scenes or patients, each of which stays in one fold.
            encoding: The code page of a table or of a zip's names, if that is not Unicode.
            label: The class of all the images. A path may then be that of one image.
            twins: Whether classes that are spelled nearly alike are the "same" or "different".
            pixel_range: The values of black and white in images that are not 8-bit, as a pair or
                as "LOW:HIGH". The model remembers it.
            relabel: Whether a learned image that is in another class now moves to it.
            relearn: Whether images that were forgotten or removed are learned again.
        """
        with self._turn:
            before = self._model if self._version else None
            recipe = recipes.choose(before, self._config, {}, pixel_range)
            columns = path_column, label_column, group_column
            hints = as_hints(layout, images, *columns, encoding, label, twins)
            sources = as_sources(folder, labels, hints, before.columns if before else ())
            model, lesson = pipeline.learn(
                before, recipe, sources, relabel=relabel, relearn=relearn, twins=hints.twins
            )
            self._set(model)
        lesson.log_warnings()
        return lesson

    def rename(self, old: str, new: str) -> None:
        """Renames a class. A folder with the old name still adds images to it."""
        with self._turn:
            self._set(naming.rename(self._model, old, new))

    def merge(self, *names: str, into: str) -> None:
        """Makes one class of several, with no need of their images."""
        with self._turn:
            self._set(class_edits.merge(self._model, names, into))

    def remove(self, *names: str) -> None:
        """Drops classes. A backbone that trained on them has not unlearned them."""
        with self._turn:
            self._set(class_edits.remove(self._model, names))

    def forget(self, images: AnyImage | Iterable[AnyImage], *, purge: bool = False) -> Withdrawal:
        """Erases learned images: any that `predict` takes, folders, or paths that are gone.

        Its next `save` to each of its folders erases the versions there that hold them. A marker
        of each image stays, so that `learn` leaves it out, unless `purge` erases that too.
        """
        with self._turn:
            targets = [*map(as_target, itertools.count(), each_image(images))]
            if not targets:
                raise UserError("There is no image to forget. Give at least one.")
            model, withdrawal = forgetting.forget(self._model, targets, purge)
            self._set(model)
            self._saves = {key: _Save(save.commit, True) for key, save in self._saves.items()}
        return withdrawal

    def rebuild(
        self,
        *folders: AnySource,
        config: str | ConfigDict | None = None,
        layout: str = "auto",
        images: AnyPath | None = None,
        path_column: str | int | None = None,
        label_column: str | int | None = None,
        encoding: str | None = None,
        pixel_range: PixelRange = None,
        drop_missing: bool = False,
    ) -> Lesson:
        """Finds its images in `folders`, and learns them from the start under another `config`.

        Its renames, merges, corrections and withdrawals stay. If `folders` lack any of its images
        it raises, unless it may `drop_missing`. The other arguments are `learn`'s.
        """
        with self._turn:
            before, hints = (
                self._model,
                as_hints(layout, images, path_column, label_column, None, encoding),
            )
            recipe = rebuilding.recipe_for(before, config or self._config, {}, pixel_range)
            sources = [as_source(folder, None, hints, before.columns) for folder in folders]
            model, lesson = rebuilding.rebuild(before, recipe, sources, drop_missing=drop_missing)
            self._config = None  # It has the new one as its own.
            self._set(model)
        lesson.log_warnings()
        return lesson

    def save(
        self,
        folder: AnyPath,
        *,
        purge: bool = False,
        slim: bool | None = None,
        overwrite: bool = False,
    ) -> None:
        """Writes a MODEL_DIR. The version that is there stays for undo, unless `forget` was called.

        Args:
            folder: A new folder, or one that it was loaded from or saved to, and that nothing else
                has changed since.
            purge: Whether to erase the version before, and the markers of all withdrawn images.
            slim: Whether it names its public backbone in place of holding it. A folder stays slim.
            overwrite: Whether to replace whatever model the folder holds.
        """
        path = as_path(folder)
        with self._turn:
            model, last = self._model, self._saves.get(_key(path), _Save(""))
            with workdir.claim(path):
                if purge:
                    model, _ = forgetting.forget(model, [], purge=True)
                commit = saved.save(
                    model,
                    path,
                    started_from=None if overwrite else last.commit,
                    history="erase" if purge or last.holds_forgotten else "add",
                    slim=slim,
                )
            self._version = dataclasses.replace(self._now(), model=model)
            self._saves[_key(path)] = _Save(commit)

    def _set(self, model: SavedModel) -> None:
        self._version = Version(predictor_of(model), model)

    @property
    def _model(self) -> SavedModel:
        if not (model := self._now().model):
            raise UserError("An export can only predict. Load the model that it was made from.")
        return model


def load(path: AnyPath, config: str | ConfigDict | None = None) -> Model:
    """Reads a MODEL_DIR, a finished workdir or an export. `config` replaces its recipe."""
    loaded, folder = Model(config), as_path(path)
    predictor, model = open_model(folder, only=None, needs_thresholds=True)
    loaded._version = Version(predictor, model)
    if model:
        loaded._saves[_key(folder)] = _Save(model.commit)
    return loaded


def combine(*models: Model | AnyPath) -> Model:
    """Returns a new model that knows all that these do. They must share a frozen backbone.

    It may be saved over any of them. Its held-out accuracy and confused classes go to the log.
    """
    combined, named = Model(), []
    for number, one in enumerate(models, start=1):
        if isinstance(one, Model):
            with one._turn:
                named.append((f"model {number}", one._model))
                combined._saves |= one._saves
        else:
            named.append((str(one), model := saved.load(as_path(one))))
            combined._saves[_key(as_path(one))] = _Save(model.commit)
    model, account = combining.combine(named)
    log.info("%s", account)
    combined._set(model)
    return combined


def _key(folder: Path) -> str:
    return str(files.resolved(folder))
