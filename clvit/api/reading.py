"""The methods of `Model` that only read it."""

import dataclasses
import logging
import os
from collections.abc import Iterable
from typing import Any

from clvit.api.arguments import (
    AnyImage,
    AnyPath,
    AnySource,
    PixelRange,
    as_folder,
    as_hints,
    as_path,
    as_paths,
    as_picture,
    as_pictures,
    as_source,
    each_image,
)
from clvit.api.embedding import Embeddings, Neighbour, embed, similar
from clvit.api.results import Results
from clvit.classifier import answers, evaluation, image_files
from clvit.classifier.answers import Prediction
from clvit.classifier.metrics import Evaluation
from clvit.classifier.model import Change, SavedModel
from clvit.classifier.predictor import Predictor
from clvit.data.sources.names import listed
from clvit.errors import UserError
from clvit.export import exporting
from clvit.review import audits, discovery, explanations, mistakes, sorting
from clvit.review.audits import Finding
from clvit.review.discovery import Group
from clvit.review.explanations import Explanation

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Version:
    """A model at one moment. A change replaces it whole, so that readers need no lock."""

    predictor: Predictor
    model: SavedModel | None  # An export has none.


class ModelReader:
    """The base of `Model`. Each method works on one version, and so never waits for a change."""

    _version: Version | None = None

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

    @property
    def history(self) -> list[Change]:
        """The changes that made it, with their dates, the oldest first. An export has none."""
        model = self._version.model if self._version else None
        return Results(model.history if model else ())

    def predict(
        self,
        images: AnyImage | Iterable[AnyImage],
        top_k: int = 1,
        *,
        pixel_range: PixelRange = None,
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
            unknown_rate: The fraction of known-class images that may be wrongly marked unknown,
                by default 0.05. Giving it implies `unknown`.
            coverage: Adds `candidates`, which hold the right class for this share of known images.
            fast: Whether a CPU computes in 8 bits, once they are seen to agree with float32.
            sort_into: Takes a copy of each image, which must be a file, in its label's folder.
            link: Whether that takes links in place of copies.
        """
        predictor = self._predictor.with_pixel_range(pixel_range).fast(fast)
        rate = answers.unknown_rate(unknown, unknown_rate)
        answer = answers.answerer(predictor, top_k, rate, coverage)
        paths = as_paths(images) if sort_into else []
        sorter, predictions = sorting.Sorter(as_folder(sort_into), paths, link), []
        for one in image_files.outcomes(predictor, paths if sort_into else as_pictures(images)):
            path = None if one.path is None else one.name
            if one.embedding is None:
                predictions.append(Prediction("", 0.0, {}, path=path, error=one.problem))
                continue
            predictions.append(dataclasses.replace(answer(one.embedding), path=path))
            if one.path is not None:
                sorter.note(one.path, predictions[-1].label)
        sorter.finish(predictor.classes)
        return Results(predictions)

    def embed(
        self, images: AnyImage | Iterable[AnyImage], *, pixel_range: PixelRange = None
    ) -> Embeddings:
        """Returns a vector for each image that `predict` takes. Similar images get similar ones."""
        return embed(self._predictor.with_pixel_range(pixel_range), as_pictures(images))

    def similar(
        self,
        images: AnyImage | Iterable[AnyImage],
        top_k: int = 5,
        *,
        pixel_range: PixelRange = None,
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
        pixel_range: PixelRange = None,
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
        pixel_range: PixelRange = None,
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
        pixel_range: PixelRange = None,
    ) -> list[Group]:
        """Groups the images of no known class among files, folders and archives.

        A new folder `out` takes a folder of copies, or of links, for each group. `groups` is how
        many to look for, if that is known.
        """
        predictor, given = self._predictor.with_pixel_range(pixel_range), as_paths(paths)
        image_files.require_paths(given)
        return discovery.discover(predictor, given, as_folder(out), groups, unknown_rate, link)

    def explain(
        self, images: AnyImage | Iterable[AnyImage], *, pixel_range: PixelRange = None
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

    def _now(self) -> Version:
        if not self._version:
            raise UserError("This model has no classes yet. Call learn(folder) first.")
        return self._version

    @property
    def _predictor(self) -> Predictor:
        return self._now().predictor
