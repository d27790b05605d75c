"""Answers for images: decodes them, has the network embed them, and asks the head."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from clvit.classifier import thresholds
from clvit.classifier.agreement import Answer
from clvit.classifier.checked_int8 import CheckedInt8
from clvit.classifier.model import SavedModel
from clvit.data.augment.transforms import Transform
from clvit.data.images import decoder, pixel_ranges
from clvit.heads import novelty
from clvit.heads.base import Head, HeadParams
from clvit.heads.statistics import Features
from clvit.inference import runtime
from clvit.inference.backbone import Backbone


@dataclasses.dataclass(frozen=True)
class Predictor:
    """All that is needed to predict. Both a saved model and an export give one.

    Attributes:
        backbone: What embeds an image.
        head: What turns an embedding into logits.
        served: The head's parameters for the columns that have a class, at the temperature.
        names: The class of each of those columns.
        detector: What `novelty.score` reads.
        held_out: What `thresholds` reads.
    """

    backbone: Backbone
    head: Head
    served: HeadParams
    names: list[str]
    detector: HeadParams = dataclasses.field(default_factory=dict)
    held_out: HeadParams = dataclasses.field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what is cached, since a runtime's sessions and locks cannot be pickled."""
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return state | {"backbone": dataclasses.replace(self.backbone, engine=None)}

    @functools.cached_property
    def classes(self) -> list[str]:
        """The names, each once."""
        return [*dict.fromkeys(self.names)]

    @functools.cached_property
    def class_of_column(self) -> np.ndarray:
        """Each column's place in `classes`."""
        places = {name: place for place, name in enumerate(self.classes)}
        return np.array([places[name] for name in self.names])

    def with_pixel_range(self, bounds: str | Sequence[float] | None) -> "Predictor":
        """Returns it reading deep images in that range, or itself if none is given."""
        if bounds is None:
            return self
        decoding = dataclasses.replace(
            self.backbone.decoding, pixel_range=pixel_ranges.as_text(bounds)
        )
        return dataclasses.replace(
            self, backbone=dataclasses.replace(self.backbone, decoding=decoding)
        )

    def fast(self, is_wanted: bool = True) -> "Predictor":
        """Returns it with a backbone that a CPU runs in 8 bits, or itself if that is not wanted."""
        if not (is_wanted and self._in_8_bits):
            return self
        return dataclasses.replace(
            self, backbone=dataclasses.replace(self.backbone, engine=self._in_8_bits)
        )

    @functools.cached_property
    def _in_8_bits(self) -> CheckedInt8 | None:
        """It is kept, so that a service that asks about one image at a time is checked once."""
        backbone = self.backbone
        exact = backbone.cpu_runtime or runtime.start(backbone.network, backbone.params, "float32")
        return CheckedInt8(backbone, exact, self.logits, self.answer) if exact else None

    def logits(self, embeddings: Features) -> Float[np.ndarray, "examples classes"]:
        """Returns each class's logit. A class of several columns takes their greatest."""
        by_column = self.head.logits(self.served, embeddings.astype(float))
        by_class = np.full((len(self.classes), len(embeddings)), -np.inf)
        np.maximum.at(by_class, self.class_of_column, by_column.T)
        return by_class.T

    def probabilities(self, embeddings: Features) -> Float[np.ndarray, "examples classes"]:
        """Returns each class's probability."""
        logits = self.logits(embeddings)  # SciPy's softmax is slow to import.
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        return powers / powers.sum(axis=1, keepdims=True)

    def novelty(self, embeddings: Features) -> novelty.Novelty:
        """Says how unlike all classes each image is. Higher is stranger."""
        return novelty.score(self.detector, embeddings.astype(float), self.logits(embeddings))

    def answer(self, embedding: Float[np.ndarray, " width"]) -> Answer:
        """Returns one image's probabilities and novelty."""
        return Answer(self.probabilities(embedding[None])[0], self.novelty(embedding[None])[0])

    def threshold(self, rate: float = thresholds.UNKNOWN_RATE) -> float:
        """Returns the novelty above which an image is unknown, as `rate` of known ones seem."""
        return thresholds.of_novelty(self.held_out, rate)

    def ranking(self, embedding: Float[np.ndarray, " width"], count: int) -> dict[str, float]:
        """Returns the `count` likeliest classes with their probabilities, the likeliest first."""
        probabilities = self.probabilities(embedding[None])[0]
        best = np.argsort(-probabilities, kind="stable")[:count]
        return {self.classes[place]: float(probabilities[place]) for place in best}


def backbone_of(model: SavedModel) -> Backbone:
    """Builds the model's backbone."""
    network, config = model.network, model.config
    transform = Transform(network.image_size, **config.augment)
    return Backbone(network, model.params, transform, decoder.Decoding.of(config), config.precision)


def predictor_of(model: SavedModel) -> Predictor:
    """Returns what predicts the model's classes, at its temperature."""
    head, names = model.head, [name for name in model.names if name is not None]
    fitted = head.fitted(model.training_state())
    served = head.served(fitted, model.live_columns, model.temperature)
    return Predictor(backbone_of(model), head, served, names, model.detector, model.held_out)
