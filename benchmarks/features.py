"""DINOv2-S's features of CIFAR-100 at 224 pixels, and the model that `learn` makes of such."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from clvit.classifier import calibration
from clvit.classifier.image_table import Features as KeptFeatures
from clvit.classifier.image_table import ImageTable, as_digests
from clvit.classifier.model import SavedModel
from clvit.config import load_config
from clvit.data.augment.transforms import Transform
from clvit.data.examples import Examples, digest, positions_by_class
from clvit.data.images import decoder
from clvit.data.sources import datasets
from clvit.heads.statistics import Features, Labels
from clvit.inference.backbone import Backbone
from clvit.inference.runtime import Runtime
from clvit.models import networks, pretrained

ByClass = Float[np.ndarray, "classes images width"]  # The class token, then the mean patch token.

_PER_CLASS = {"train": 62, "test": 25}
_LOOKALIKES = (
    *("baby", "boy", "girl", "man", "woman"),
    *("maple_tree", "oak_tree", "palm_tree", "pine_tree", "willow_tree"),
    *("hamster", "mouse", "rabbit", "shrew", "squirrel"),
    *("beaver", "dolphin", "otter", "seal", "whale"),
    *("aquarium_fish", "flatfish", "ray", "shark", "trout"),
)
_UNLIKE = (
    "apple",
    "bee",
    "bus",
    "castle",
    "chair",
    "clock",
    "crab",
    "fox",
    "man",
    "rose",
    "sea",
    "shark",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares what `cifar` takes."""
    parser.add_argument("features", type=Path, help="a folder that keeps them for the next time")
    parser.add_argument("--source", default="cifar100")
    parser.add_argument("--int8", action="store_true", help="embed in 8 bits, in half the time")


def cifar(arguments: argparse.Namespace, split: str) -> ByClass:
    """Returns those of each class's first images, with the classes in alphabetical order."""
    return _kept(arguments, f"cifar_{split}", split, _PER_CLASS[split])


def lookalikes(arguments: argparse.Namespace) -> ByClass:
    """Returns those of all 500 training images of 25 classes, in five families."""
    return _kept(arguments, "cifar_lookalikes", "train", 500, _LOOKALIKES)


def all_of_cifar(arguments: argparse.Namespace, split: str) -> ByClass:
    """Returns those of every image."""
    return _kept(arguments, f"cifar_all_{split}", split, {"train": 500, "test": 100}[split])


def twelve_classes(arguments: argparse.Namespace) -> ByClass:
    """Returns those of 200 training images each of twelve classes that are unlike each other."""
    return _kept(arguments, "cifar_twelve", "train", 200, _UNLIKE)


def _kept(
    arguments: argparse.Namespace, file: str, split: str, count: int, names: Sequence[str] = ()
) -> ByClass:
    if not (path := path_for(arguments, file)).exists():
        dataset = datasets.load(arguments.source, decoder.Decoding(448))
        examples, known = getattr(dataset, split), dataset.class_names
        by_class = positions_by_class(examples.labels, len(known))
        places = np.array([by_class[known.index(name)][:count] for name in sorted(names or known)])
        path.parent.mkdir(parents=True, exist_ok=True)
        embeddings = embedded(examples.take(places.ravel()), arguments.int8)
        np.save(path, embeddings.reshape(*places.shape, -1))
    return np.load(path).astype(np.float32)


def path_for(arguments: argparse.Namespace, name: str) -> Path:
    """Returns the file that keeps a set of features."""
    return arguments.features / f"{name}{'-int8' * arguments.int8}.npy"


def embedded(examples: Examples, int8: bool = False) -> Features:
    """Returns the features, in half precision."""
    config = load_config("frozen")
    config.model.embedding = "joined"
    weights = _weights()
    transform = Transform(config.model.image_size, **config.augment)
    network = networks.initial(config.model, 1, weights)
    engine, decoding = Runtime(network, weights.params, int8), decoder.Decoding.of(config)
    backbone = Backbone(network, weights.params, transform, decoding, "float32", engine)
    stream = backbone.stream(range(len(examples)), lambda k: transform.plain(examples.read(k)))
    return np.array([embedding for _, embedding in stream], np.float16)


@functools.cache
def _weights() -> pretrained.Pretrained:
    model = load_config("frozen").model
    return pretrained.load(model.weights, model.image_size)


def learned(embeddings: Features, labels: Labels) -> SavedModel:
    """Returns the frozen recipe's model of these images, but for its backbone's weights."""
    config, count = load_config("frozen"), int(labels.max()) + 1
    weights = _weights()
    network = networks.initial(config.model, count, weights)
    model = SavedModel(config, network, [*map(str, range(count))], [count], params=weights.params)
    inputs, rows = model.head.inputs(embeddings), np.arange(len(labels))
    images = ImageTable(as_digests(digest(one.tobytes()) for one in embeddings), labels)
    images = images.with_columns(KeptFeatures.fresh(rows, inputs, np.zeros(len(rows), bool)))
    model = model.with_head_stats(model.head.add(None, inputs, labels)).replace(images=images)
    return calibration.calibrated(model)[0]
