"""The commands' work, from Python."""

import dataclasses
import itertools
import logging
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from clvit.api import predicting
from clvit.api.arguments import (
    AnyImage,
    AnyPath,
    AnySource,
    as_folder,
    as_hints,
    as_path,
    as_paths,
    as_picture,
    as_pictures,
    as_source,
    as_sources,
    as_target,
    each_image,
)
from clvit.api.embedding import Embeddings, Neighbour, embed, similar
from clvit.api.loading import open_model
from clvit.api.results import Results
from clvit.classifier import answers, evaluation, image_files, saved
from clvit.classifier.answers import Prediction
from clvit.classifier.metrics import Evaluation
from clvit.classifier.model import SavedModel
from clvit.classifier.predictor import Predictor, predictor_of
from clvit.data.sources.names import listed
from clvit.edit import class_edits, combining, forgetting, naming
from clvit.edit.forgetting import Withdrawal
from clvit.errors import UserError
from clvit.export import exporting
from clvit.learn import pipeline, rebuilding, recipes
from clvit.learn.lesson import Lesson
from clvit.review import audits, discovery, explanations, mistakes
from clvit.review.audits import Finding
from clvit.review.discovery import Group
from clvit.review.explanations import Explanation
from clvit.storage import files, workdir

log = logging.getLogger(__name__)

_Range = str | tuple[float, float] | None


@dataclasses.dataclass(frozen=True)
class _Version:
    """A model at one moment. A change replaces it whole, so that readers need no lock."""

    predictor: Predictor
    model: SavedModel | None  # An export has none.


@dataclasses.dataclass(frozen=True)
class _Save:
    """What a folder held when a model last read or wrote it."""

    commit: str
    holds_forgotten: bool = False  # Whether the model has forgotten images since.


class Model:
    """An image classifier that can always learn more classes.

    Threads may share one. Its changes and saves take turns, and nothing that only reads it waits.

    Args:
        config: The recipe: a shipped config's name, a file or a `ConfigDict`. The default, "auto",
            learns each addition by "recommended" where training pays, and else by "frozen".
    """

    def __init__(self, config: str | ConfigDict | None = None):
        if isinstance(config, str) and workdir.has_save(Path(config)):
            raise UserError(f"{config} is a saved model, not a recipe. Open it with clvit.load.")
        self._config = config
        self._version: _Version | None = None
        self._saves: dict[str, _Save] = {}  # By the folders that it came from or was saved to.
        self._turn = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_saves": dict(self._saves), "_turn": None}  # A lock cannot be copied.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _turn=threading.RLock())

    def __repr__(self) -> str:
        if not (now := self._version):
            return "<clvit.Model with no classes yet>"
        classes, images = now.predictor.classes, len(now.model.images) if now.model else 0
        origin = f", from {images:,} images" if images else ""
        return f"<clvit.Model of {len(classes):,} class(es){origin}: {listed(map(repr, classes))}>"

    @property
    def classes(self) -> list[str]:
        """The names that it can answer with, in the order of learning."""
        return [*self._predictor.classes] if self._version else []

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
        pixel_range: _Range = None,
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

    def predict(
        self,
        images: AnyImage | Iterable[AnyImage],
        top_k: int = 1,
        *,
        pixel_range: _Range = None,
        unknown: bool = False,
        unknown_rate: float | None = None,
        coverage: float | None = None,
        fast: bool = False,
        sort_into: AnyPath | None = None,
        link: bool = False,
    ) -> list[Prediction]:
        """Returns a prediction for each image, in order.

        An image that cannot be read gets one with an `error`. It raises only if none can be read.

        Args:
            images: One image or several, each a file's path or bytes, a file object, a Pillow image
                or an array of shape [height, width] or [height, width, channels]. A folder or an
                archive stands for the images in it.
            top_k: How many classes each prediction's `top` holds.
            pixel_range: As for `learn`, in place of the model's own.
            unknown: Whether an image of no known class gets an empty label. It adds `novelty`.
            unknown_rate: The share of known images that this may befall, 0.05 unless it is given.
                Giving it implies `unknown`.
            coverage: Adds `candidates`, which hold the right class for this share of known images.
            fast: Whether a CPU computes in 8 bits, once they are seen to agree with float32.
            sort_into: Takes a copy of each image, which must be a file, in its label's folder.
            link: Whether that takes links in place of copies.
        """
        predictor = self._predictor.with_pixel_range(pixel_range).fast(fast)
        rate = answers.unknown_rate(unknown, unknown_rate)
        answer = answers.answerer(predictor, top_k, rate, coverage)
        return predicting.predict(predictor, answer, images, as_folder(sort_into), link)

    def embed(
        self, images: AnyImage | Iterable[AnyImage], *, pixel_range: _Range = None
    ) -> Embeddings:
        """Returns a vector for each image that `predict` takes. Similar images get similar ones."""
        return embed(self._predictor.with_pixel_range(pixel_range), as_pictures(images))

    def similar(
        self, images: AnyImage | Iterable[AnyImage], top_k: int = 5, *, pixel_range: _Range = None
    ) -> list[Neighbour]:
        """Finds the `top_k` learned images that are most like each image that `predict` takes."""
        predictor = (now := self._now()).predictor.with_pixel_range(pixel_range)
        return Results(similar(predictor, now.model, as_pictures(images), top_k))

    def evaluate(
        self,
        folder: AnySource,
        labels: Iterable[Any] | None = None,
        *,
        layout: str = "auto",
        images: AnyPath | None = None,
        path_column: str | int | None = None,
        label_column: str | int | None = None,
        encoding: str | None = None,
        pixel_range: _Range = None,
        unknown_rate: float | None = None,
        coverage: float | None = None,
        fast: bool = False,
        report: AnyPath | None = None,
    ) -> Evaluation:
        """Scores it on whatever `learn` takes, or on the test split of that if it has one.

        Images that it has learned, and their copies, are left out and counted. The folder `report`
        takes a page that shows the mistakes.
        """
        now, hints = (
            self._now(),
            as_hints(layout, images, path_column, label_column, None, encoding),
        )
        source = as_source(folder, labels, hints, evaluation.known_names(now.predictor, now.model))
        predictor = now.predictor.with_pixel_range(pixel_range).fast(fast)
        return mistakes.evaluate(
            predictor, source, now.model, unknown_rate, coverage, as_folder(report)
        )

    def audit(
        self,
        folder: AnySource | None = None,
        labels: Iterable[Any] | None = None,
        *,
        layout: str = "auto",
        images: AnyPath | None = None,
        path_column: str | int | None = None,
        label_column: str | int | None = None,
        encoding: str | None = None,
        pixel_range: _Range = None,
        report: AnyPath | None = None,
    ) -> list[Finding]:
        """Finds likely wrong labels, copies and outliers in whatever `learn` takes.

        Without a `folder`, it audits all that the model has learned. The folder `report` takes a
        page that shows the images, on which their labels can be corrected.
        """
        now, hints = (
            self._now(),
            as_hints(layout, images, path_column, label_column, None, encoding),
        )
        known = evaluation.known_names(now.predictor, now.model)
        source = None if folder is None else as_source(folder, labels, hints, known)
        predictor = now.predictor.with_pixel_range(pixel_range)
        return audits.audit(predictor, source, now.model, as_folder(report))

    def discover(
        self,
        paths: AnyPath | Iterable[AnyPath],
        out: AnyPath | None = None,
        *,
        groups: int | None = None,
        unknown_rate: float | None = None,
        link: bool = False,
        pixel_range: _Range = None,
    ) -> list[Group]:
        """Groups the images of no known class among files, folders and archives.

        A new folder `out` takes a folder of copies, or of links, for each group. `groups` is how
        many to look for, if that is known.
        """
        predictor, given = self._predictor.with_pixel_range(pixel_range), as_paths(paths)
        image_files.require_paths(given)
        return discovery.discover(predictor, given, as_folder(out), groups, unknown_rate, link)

    def explain(
        self, images: AnyImage | Iterable[AnyImage], *, pixel_range: _Range = None
    ) -> list[Explanation]:
        """Says why each image that `predict` takes gets its answer."""
        predictor = (now := self._now()).predictor.with_pixel_range(pixel_range)
        explainer, backbone = explanations.Explainer(predictor, now.model), predictor.backbone
        named = (
            (one.name if isinstance(one, os.PathLike) else "", backbone.pixels(one))
            for one in map(as_picture, each_image(images))
        )
        stream = backbone.stream(named, lambda pair: pair[1])
        return explanations.Explanations(explainer.explain(*pair, one) for pair, one in stream)

    def rename(self, old: str, new: str) -> None:
        """Renames a class. A folder that has the old name goes on feeding it."""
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
        pixel_range: _Range = None,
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

    def export(
        self,
        folder: AnyPath,
        *,
        format: str = "safetensors",
        int8: bool = False,
        check_on: AnyPath | None = None,
    ) -> None:
        """Writes what `clvit export` does. How ONNX agrees with `predict` goes to the log."""
        paths = [] if check_on is None else [as_path(check_on)]
        account = exporting.export(self._predictor, as_path(folder), format, int8, paths)
        log.info("%s", account)

    def _set(self, model: SavedModel) -> None:
        self._version = _Version(predictor_of(model), model)

    def _now(self) -> _Version:
        if not self._version:
            raise UserError("This model has no classes yet. Call learn(folder) first.")
        return self._version

    @property
    def _predictor(self) -> Predictor:
        return self._now().predictor

    @property
    def _model(self) -> SavedModel:
        if not (model := self._now().model):
            raise UserError("An export can only predict. Load the model that it was made from.")
        return model


def load(path: AnyPath, config: str | ConfigDict | None = None) -> Model:
    """Reads a MODEL_DIR, a finished workdir or an export. `config` replaces its recipe."""
    loaded, folder = Model(config), as_path(path)
    predictor, model = open_model(folder, only=None, needs_thresholds=True)
    loaded._version = _Version(predictor, model)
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
