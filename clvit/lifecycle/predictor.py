"""Answers for images, one stream at a time. It needs no learner and no training code."""

import collections
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree
from scipy.special import softmax

from clvit import heads
from clvit.data import images
from clvit.data.examples import Pixels
from clvit.data.transforms import Transform
from clvit.heads.statistics import Features, Linear
from clvit.lifecycle.saved import Trained
from clvit.models import networks
from clvit.models.classifier import Classifier, PixelBatch

ENTRIES = ("params", "heads")  # All that it reads of a model's state.
_ACCELERATOR_BATCH = 64
_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True)
class Backbone:
    """Turns pictures into what every head is linear in."""

    model: Classifier
    params: PyTree
    transform: Transform
    decoding: images.Decoding | None = None  # None is what an export of format 1 means.

    def pixels(self, image: images.Picture) -> Pixels:
        """Brings an image to the model's size, as in training."""
        decoding = self.decoding or images.Decoding(2 * self.model.image_size)
        return self.transform.plain(images.read(image, decoding))

    def stream(
        self, items: Iterable[_Item], load: Callable[[_Item], Pixels | None]
    ) -> Iterator[tuple[_Item, Float[np.ndarray, " width"]]]:
        """Yields each item with its embedding, but for those that `load` turns into None."""
        # Every batch has one shape, so an image's answer never depends on the others. On a CPU a
        # single image already fills the cores.
        size = 1 if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH
        loaded = ((item, own) for item, own in _ahead(load, items, 2 * size + 2) if own is not None)
        while batch := list(itertools.islice(loaded, size)):
            pixels = np.stack([batch[place % len(batch)][1] for place in range(size)])
            rows = np.asarray(_embed(self.model, self.on_device, pixels))
            yield from zip((item for item, _ in batch), rows, strict=False)

    @functools.cached_property
    def on_device(self) -> PyTree:
        """The parameters but for the head's linear layer, which would change with each class."""
        head = {
            name: part for name, part in self.params.get("head", {}).items() if name != "linear"
        }
        return jax.device_put(self.params | {"head": head})


@dataclasses.dataclass(frozen=True)
class Predictor:
    """A backbone, and a calibrated linear head with the class of each of its columns."""

    backbone: Backbone
    head: Linear
    names: list[str]

    @functools.cached_property
    def classes(self) -> list[str]:
        """The names, each once."""
        return [*dict.fromkeys(self.names)]

    @functools.cached_property
    def class_of_column(self) -> np.ndarray:
        """Each column's place in `classes`."""
        places = {name: place for place, name in enumerate(self.classes)}
        return np.array([places[name] for name in self.names])

    def logits(self, embeddings: Features) -> Float[np.ndarray, "examples classes"]:
        """Returns each class's logit. A class of several columns takes their greatest."""
        by_column = embeddings.astype(float) @ self.head["kernel"] + self.head["bias"]
        by_class = np.full((len(self.classes), len(embeddings)), -np.inf)
        np.maximum.at(by_class, self.class_of_column, by_column.T)
        return by_class.T

    def ranking(self, embedding: Float[np.ndarray, " width"], count: int) -> dict[str, float]:
        """Returns the `count` likeliest classes with their probabilities, the likeliest first."""
        probabilities = softmax(self.logits(embedding[None])[0])
        best = np.argsort(-probabilities, kind="stable")[:count]
        return {self.classes[place]: float(probabilities[place]) for place in best}


def backbone_of(model: Trained) -> Backbone:
    """Builds the model's backbone."""
    network, config = model.network, model.recipe()
    transform = Transform(network["image_size"], **config.augment)
    classifier = networks.build(network, config.precision)
    return Backbone(classifier, model.state["params"], transform, images.Decoding.of(config))


def predictor_of(model: Trained) -> Predictor:
    """Folds the model's head and its temperature into one linear layer."""
    width, tokens = model.network["spec"]["width"], model.network["task_tokens"]
    is_trained = model.config["head"] == heads.TRAINED_HEAD
    head = (
        model.state["params"]["head"]["linear"]
        if is_trained
        else model.state["heads"][model.config["head"]]
    )
    kernel = head["kernel"]
    if tokens:  # DyTox's own head reads each class's task token, and a fitted head the first.
        owners = np.repeat(np.arange(len(tokens)), tokens) * is_trained
        kernel = np.repeat(np.eye(len(tokens))[:, owners], width, axis=0) * np.tile(
            kernel, (len(tokens), 1)
        )
    live = [column for column, name in enumerate(model.names) if name is not None]
    linear = {"kernel": kernel[:, live], "bias": head["bias"][live]}
    calibrated = {name: leaf.astype(float) / model.temperature for name, leaf in linear.items()}
    return Predictor(backbone_of(model), calibrated, [name for name in model.names if name])


@functools.partial(jax.jit, static_argnums=0)
def _embed(model: Classifier, params: PyTree, pixels: PixelBatch) -> Float[Array, "batch width"]:
    with jax.default_matmul_precision(
        "highest" if model.encoder.spec.dtype == np.float32 else None
    ):
        return model.using(params).embed(pixels)


def _ahead(
    load: Callable[[_Item], Pixels | None], items: Iterable[_Item], count: int
) -> Iterator[tuple[_Item, Pixels | None]]:
    """Loads in threads, at most `count` items ahead, so memory does not grow with the stream."""
    pending: collections.deque[tuple[_Item, Future[Pixels | None]]] = collections.deque()
    with ThreadPoolExecutor(min(count, os.cpu_count() or 1)) as threads:
        for item in items:
            pending.append((item, threads.submit(load, item)))
            if len(pending) >= count:
                oldest, future = pending.popleft()
                yield oldest, future.result()
        yield from ((item, future.result()) for item, future in pending)
