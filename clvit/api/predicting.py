"""The work of `Model.predict`."""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path

from clvit.api.arguments import AnyImage, as_paths, as_pictures
from clvit.api.results import Results
from clvit.classifier import image_files
from clvit.classifier.answers import Prediction
from clvit.classifier.predictor import Predictor
from clvit.inference.runtime import Embedding
from clvit.review import sorting


def predict(
    predictor: Predictor,
    answer: Callable[[Embedding], Prediction],
    images: AnyImage | Iterable[AnyImage],
    sort_into: Path | None,
    link: bool,
) -> Results[Prediction]:
    """Answers for each image. One that cannot be read keeps its place, and is not sorted."""
    paths = as_paths(images) if sort_into else []
    sorter, predictions = sorting.Sorter(sort_into, paths, link), Results[Prediction]()
    for one in image_files.outcomes(predictor, paths if sort_into else as_pictures(images)):
        path = None if one.path is None else one.name
        if one.embedding is None:
            predictions.append(Prediction("", 0.0, {}, path=path, error=one.problem))
            continue
        predictions.append(dataclasses.replace(answer(one.embedding), path=path))
        if one.path is not None:
            sorter.note(one.path, predictions[-1].label)
    sorter.finish(predictor.classes)
    return predictions
