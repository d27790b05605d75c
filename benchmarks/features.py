"""DINOv2-S's features of CIFAR-100 at 224 pixels, and the model that `learn` makes of such."""

import argparse
from pathlib import Path

import numpy as np
from jaxtyping import Float

from clvit.config import load_config
from clvit.config.loading import as_json
from clvit.data import images, sources
from clvit.data.examples import Examples, digest, positions_by_class
from clvit.data.transforms import Transform
from clvit.heads.statistics import Features, Labels
from clvit.inference.backbone import Backbone
from clvit.lifecycle import calibration, features, rows
from clvit.lifecycle.saved import Trained
from clvit.models import networks, pretrained

ByClass = Float[np.ndarray, "classes images width"]  # The class token, then the mean patch token.

_PER_CLASS = {"train": 62, "test": 25}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares what `cifar` takes."""
    parser.add_argument("features", type=Path, help="a folder that keeps them for the next time")
    parser.add_argument("--source", default="cifar100")


def cifar(arguments: argparse.Namespace, split: str) -> ByClass:
    """Returns those of each class's first images, with the classes in alphabetical order."""
    if not (path := arguments.features / f"cifar_{split}.npy").exists():
        dataset = sources.load(arguments.source, images.Decoding(448))
        examples = getattr(dataset, split)
        by_class = positions_by_class(examples.labels, len(dataset.class_names))
        places = np.array(
            [by_class[k][: _PER_CLASS[split]] for k in np.argsort(dataset.class_names)]
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, embedded(examples.take(places.ravel())).reshape(*places.shape, -1))
    return np.load(path).astype(np.float32)


def embedded(examples: Examples) -> Features:
    """Returns the features, in half precision."""
    config = load_config("frozen")
    config.model.embedding = "joined"
    weights = pretrained.load(config.model.weights, config.model.image_size)
    transform = Transform(config.model.image_size, **config.augment)
    network = networks.initial(config.model, 1, weights)
    backbone = Backbone(network, weights.params, transform, images.Decoding.of(config), "float32")
    stream = backbone.stream(range(len(examples)), lambda k: transform.plain(examples.read(k)))
    return np.array([embedding for _, embedding in stream], np.float16)


def learned(embeddings: Features, labels: Labels) -> Trained:
    """Returns the frozen recipe's model of these images, but for its backbone's weights."""
    config, count = load_config("frozen"), int(labels.max()) + 1
    weights = pretrained.load(config.model.weights, config.model.image_size)
    network = networks.initial(config.model, count, weights)
    model = Trained(as_json(config), network, [*map(str, range(count))], [count])
    head, digests = model.head(), rows.as_digests(digest(one.tobytes()) for one in embeddings)
    inputs = head.inputs(embeddings)
    state = features.added({}, inputs, labels, digests, np.zeros(len(labels), bool))
    state |= {"statistics": {head.name: head.add(None, inputs, labels)}, "params": weights.params}
    state["learned"] = {"digests": digests, "labels": labels}
    return calibration.calibrated(model.with_entries(**state))[0]
