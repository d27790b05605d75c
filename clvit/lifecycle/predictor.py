"""Answers for images: decodes them, has the network embed them, and asks the head."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Float, PyTree
from scipy.special import softmax

from clvit.data import images, ranges
from clvit.data.examples import Pixels
from clvit.data.transforms import Transform
from clvit.heads import novelty
from clvit.heads.base import Fitted, Head
from clvit.heads.statistics import Features
from clvit.inference.evaluator import Evaluator
from clvit.lifecycle import thresholds
from clvit.lifecycle.saved import Trained
from clvit.models import networks
from clvit.models.classifier import Classifier
from clvit.training import devices

ENTRIES = ("params", "heads", "detector", "held_out")  # All that it reads of a model's state.
_ACCELERATOR_BATCH = 64
_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True)
class Backbone:
    """Turns pictures into embeddings."""

    model: Classifier
    params: PyTree
    transform: Transform
    decoding: images.Decoding

    def pixels(self, image: images.Picture) -> Pixels:
        """Brings an image to the model's size, as in training."""
        return self.transform.plain(images.read(image, self.decoding))

    def stream(
        self, items: Iterable[_Item], load: Callable[[_Item], Pixels | None]
    ) -> Iterator[tuple[_Item, Float[np.ndarray, " width"]]]:
        """Yields each item with its embedding, but for those that `load` turns into None."""
        # On a CPU a single image already fills the cores.
        size = 1 if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH
        return Evaluator(self.model, self.transform, size).stream(self._replicated, items, load)

    @functools.cached_property
    def _replicated(self) -> PyTree:
        """The parameters but for the head's linear layer, which would change with each class."""
        head = {
            name: part for name, part in self.params.get("head", {}).items() if name != "linear"
        }
        return devices.replicate(self.params | {"head": head})


@dataclasses.dataclass(frozen=True)
class Predictor:
    """A backbone, a head with the calibrated arrays that it `served`, and each column's class.

    The `detector` is what `novelty.score` reads, and `held_out` what `thresholds` does.
    """

    backbone: Backbone
    head: Head
    served: Fitted
    names: list[str]
    detector: Fitted = dataclasses.field(default_factory=dict)
    held_out: Fitted = dataclasses.field(default_factory=dict)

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
        decoding = dataclasses.replace(self.backbone.decoding, pixel_range=ranges.as_text(bounds))
        return dataclasses.replace(
            self, backbone=dataclasses.replace(self.backbone, decoding=decoding)
        )

    def logits(self, embeddings: Features) -> Float[np.ndarray, "examples classes"]:
        """Returns each class's logit. A class of several columns takes their greatest."""
        by_column = self.head.logits(self.served, embeddings.astype(float))
        by_class = np.full((len(self.classes), len(embeddings)), -np.inf)
        np.maximum.at(by_class, self.class_of_column, by_column.T)
        return by_class.T

    def probabilities(self, embeddings: Features) -> Float[np.ndarray, "examples classes"]:
        """Returns each class's probability."""
        return softmax(self.logits(embeddings), axis=1)

    def novelty(self, embeddings: Features) -> novelty.Novelty:
        """Says how unlike all classes each image is. Higher is stranger."""
        return novelty.score(self.detector, embeddings.astype(float), self.logits(embeddings))

    def threshold(self, rate: float = thresholds.UNKNOWN_RATE) -> float:
        """Returns the novelty above which an image is unknown, as `rate` of known ones seem."""
        return thresholds.of_novelty(self.held_out, rate)

    def ranking(self, embedding: Float[np.ndarray, " width"], count: int) -> dict[str, float]:
        """Returns the `count` likeliest classes with their probabilities, the likeliest first."""
        probabilities = self.probabilities(embedding[None])[0]
        best = np.argsort(-probabilities, kind="stable")[:count]
        return {self.classes[place]: float(probabilities[place]) for place in best}


def backbone_of(model: Trained) -> Backbone:
    """Builds the model's backbone."""
    network, config = model.network, model.recipe()
    transform = Transform(network["image_size"], **config.augment)
    classifier = networks.build(network, config.precision)
    return Backbone(classifier, model.state["params"], transform, images.Decoding.of(config))


def predictor_of(model: Trained) -> Predictor:
    """Returns what answers for the model's classes, at its temperature."""
    head, names = model.head(), [name for name in model.names if name is not None]
    served = head.served(head.fitted(model.state), model.live_columns, model.temperature)
    detector, held_out = (model.state.get(entry, {}) for entry in ("detector", "held_out"))
    return Predictor(backbone_of(model), head, served, names, detector, held_out)
