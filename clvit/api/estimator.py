"""A model as a scikit-learn estimator."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Shaped
from ml_collections import ConfigDict
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d

from clvit.api.arguments import AnyImage, as_picture
from clvit.api.model import Model
from clvit.classifier import image_files
from clvit.data.images import decoder, pixel_ranges
from clvit.data.sources import names, placeholders
from clvit.errors import UserError

Images = Iterable[AnyImage]
Labels = Shaped[np.ndarray, " images"]


class Classifier(ClassifierMixin, BaseEstimator):
    """An image classifier for scikit-learn, which can go on to learn new classes.

    `X` is a list or a column of paths, Pillow images or arrays, or one array of shape
    [images, height, width] or [images, height, width, channels].

    As in `Model.learn`, an image is learned once however often it is given, and one that is broken
    or has two labels is left out with a warning. Predicting raises for a broken image, since no
    label would be right.

    Args:
        config: The recipe, as for `Model`: a shipped config's name, a file or a `ConfigDict`.

    Attributes:
        classes_: The labels, sorted, in the type that they were given in.
        model_: The fitted `Model`, to save or export. Its classes are the labels as text.
    """

    def __init__(self, config: str | ConfigDict | None = None):
        self.config = config

    def fit(self, X: Images, y: Iterable[Any]) -> Self:
        """Learns the images, starting anew. If that fails, nothing changes."""
        return self._learn(X, y, None, is_first=True)

    def partial_fit(
        self, X: Images, y: Iterable[Any], classes: Iterable[Any] | None = None
    ) -> Self:
        """Learns more images, of known classes or of new ones.

        Args:
            X: The images.
            y: Their labels.
            classes: Labels to put into `classes_` now, with probability 0 until they have images.
                It is never needed, and later calls may bring other labels.
        """
        return self._learn(X, y, classes, is_first=not hasattr(self, "model_"))

    def predict(self, X: Images) -> Labels:
        """Returns each image's likeliest label."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Images) -> Float[np.ndarray, "images classes"]:
        """Returns each image's probabilities, in the order of `classes_`."""
        check_is_fitted(self)
        predictor, images = self.model_._predictor, _images(X)
        column_of = {self._names[label]: k for k, label in enumerate(self.classes_.tolist())}
        if strangers := [name for name in predictor.classes if name not in column_of]:
            raise UserError(
                f"model_ has classes that are not in classes_, such as {strangers[0]}. Add "
                "classes with partial_fit, or predict with model_ itself."
            )
        columns = [column_of[name] for name in predictor.classes]
        probabilities = np.zeros((len(images), len(self.classes_)))
        with _advising_on_pixel_range():
            for row, one in enumerate(image_files.outcomes(predictor, images)):
                if one.embedding is None:
                    raise decoder.Unreadable(one.name, str(one.problem))
                probabilities[row, columns] = predictor.probabilities(one.embedding[None])[0]
        return probabilities

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.one_d_array = tags.input_tags.three_d_array = tags.input_tags.string = True
        return tags

    def _learn(
        self, X: Images, y: Iterable[Any], classes: Iterable[Any] | None, is_first: bool
    ) -> Self:
        if not (images := _images(X)):
            raise ValueError("X is empty. Give at least one image.")
        labels = column_or_1d(np.asarray(y), warn=True)  # Alone, it makes floats of pandas' Int64.
        check_consistent_length(images, labels)
        check_classification_targets(labels)
        earlier = [] if is_first else [self.classes_]
        every = unique_labels(labels, *earlier, *([] if classes is None else [[*classes]]))
        named = _with_names({} if is_first else self._names, every.tolist())
        model = Model(self.config) if is_first else self.model_
        with _advising_on_pixel_range():
            model.learn(images, [named[label] for label in labels.tolist()], twins="different")
        if not model._model.config.learner:
            model._config = None  # It has the recipe as its own now, and needs no config file.
        self.model_: Model = model
        self.classes_: np.ndarray = every
        self._names: dict[Any, str] = named
        return self


@contextlib.contextmanager
def _advising_on_pixel_range() -> Iterator[None]:
    """The usual advice names an argument that an estimator's methods cannot take."""
    try:
        yield
    except pixel_ranges.Unknown as error:
        raise UserError(
            f"{error.name} holds {error.extent}, and does not say which are black and white.\n"
            "Give uint8 pixels or floats from 0 to 1, or fit with a config whose pixels.range is "
            f'"LOW:HIGH", such as "{pixel_ranges.suggested(error.extent)}".'
        ) from None


def _images(X: Any) -> list[decoder.Picture]:
    """Returns one image for each row. Unlike `Model`, it never takes all of `X` for one image."""
    if isinstance(X, str | bytes | os.PathLike) or not isinstance(X, Iterable):
        raise ValueError(
            f"X must hold several images, as a list does, and is a {type(X).__name__}. For one "
            "image, give [image]. For a folder, use clvit.Model."
        )
    if len(getattr(X, "shape", ())) > 1:
        X = np.asarray(X)
    if isinstance(X, np.ndarray) and X.ndim == 2:
        if X.shape[1] != 1 or X.dtype.kind not in "OUT":
            raise ValueError(
                f"X has the shape {X.shape}, which is a table. Give one column of paths, or pixels "
                "in the shape [images, height, width] or [images, height, width, channels]."
            )
        X = X[:, 0]
    return [as_picture(image) for image in X]


def _with_names(known: Mapping[Any, str], labels: Iterable[Any]) -> dict[Any, str]:
    """Gives each new label the name of a class, which is the label as text.

    A number is added where `learn` would take that text for no label, or for another class.

    >>> _with_names({7: "7"}, [7, 8, "a b", "a  b", "group-01"])
    {7: '7', 8: '8', 'a b': 'a b', 'a  b': 'a  b-2', 'group-01': 'group-01-2'}
    """

    def visible(name: str) -> str:
        return "".join(letter for letter in " ".join(name.split()) if letter.isprintable())

    named, folders = dict(known), placeholders.folder_names(known.values()).values()
    taken = {"", "<NA>", *map(visible, [*known.values(), *folders])}
    for label in labels:
        if label not in named:
            named[label] = next(
                name
                for name in placeholders.numbered(names.class_name(str(label)))
                if visible(name) not in taken and not placeholders.is_placeholder(name)
            )
            taken.add(visible(named[label]))
    return named
