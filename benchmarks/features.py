"""A backbone's features of CIFAR-100 at 224 pixels, and the model that `learn` makes of such."""

import argparse
import functools
import io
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
from clvit.data.examples import Dataset, Examples, digest, positions_by_class
from clvit.data.images import decoder
from clvit.data.sources import datasets
from clvit.heads.statistics import Features, Labels
from clvit.inference.backbone import Backbone
from clvit.inference.runtime import Runtime
from clvit.learn.backbone_search import short_name
from clvit.models import networks, pretrained
from clvit.storage import files
from clvit.storage.network import Network

ByClass = Float[np.ndarray, "classes images width"]

DEFAULT_WEIGHTS: str = load_config("frozen").model.weights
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
    return _kept(arguments, split, _PER_CLASS[split])


def lookalikes(arguments: argparse.Namespace) -> ByClass:
    """Returns those of all 500 training images of 25 classes, in five families."""
    return _kept(arguments, "train", 500, _LOOKALIKES)


def all_of_cifar(
    arguments: argparse.Namespace, split: str, weights: str = DEFAULT_WEIGHTS
) -> ByClass:
    """Returns those of every image."""
    return _kept(arguments, split, {"train": 500, "test": 100}[split], weights=weights)


def twelve_classes(arguments: argparse.Namespace) -> ByClass:
    """Returns those of 200 training images each of twelve classes that are unlike each other."""
    return _kept(arguments, "train", 200, _UNLIKE)


def _kept(
    arguments: argparse.Namespace,
    split: str,
    count: int,
    names: Sequence[str] = (),
    weights: str = DEFAULT_WEIGHTS,
) -> ByClass:
    """Keeps a file for each class, so that an interrupted pass resumes."""
    dataset = _dataset(arguments.source)
    examples, known = getattr(dataset, split), dataset.class_names
    places = dict(zip(known, positions_by_class(examples.labels, len(known)), strict=True))

    def of_class(name: str) -> Features:
        path = path_for(arguments, f"{split}-{name}", weights)
        rows = [*np.load(path)] if path.exists() else []
        if len(missing := places[name][len(rows) : count]):
            rows.extend(embedded(examples.take(missing), arguments.int8, weights))
            save(path, np.array(rows))
        return np.array(rows[:count])

    return np.stack([of_class(name) for name in sorted(names or known)], dtype=np.float32)


@functools.cache
def _dataset(source: str) -> Dataset:
    return datasets.load(source, decoder.Decoding(448))


def save(path: Path, array: np.ndarray) -> None:
    """Writes the file in one step, so that a kill leaves no part of one."""
    np.save(content := io.BytesIO(), array)
    files.write_bytes(path, content.getvalue())


def path_for(arguments: argparse.Namespace, name: str, weights: str = DEFAULT_WEIGHTS) -> Path:
    """Returns the file that keeps a set of features, and makes its folder."""
    folder = arguments.features / f"{short_name(weights)}{'-int8' * arguments.int8}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{name}.npy"


def embedded(examples: Examples, int8: bool = False, weights: str = DEFAULT_WEIGHTS) -> Features:
    """Returns the features, in half precision."""
    backbone = _backbone(weights, int8)
    plain = backbone.transform.plain
    stream = backbone.stream(range(len(examples)), lambda k: plain(examples.read(k)))
    return np.array([embedding for _, embedding in stream], np.float16)


@functools.lru_cache(maxsize=1)
def _backbone(weights: str, int8: bool) -> Backbone:
    config, loaded = load_config("frozen"), _loaded(weights)
    transform = Transform(config.model.image_size, **config.augment)
    engine, decoding = Runtime(network(weights), loaded.params, int8), decoder.Decoding.of(config)
    return Backbone(network(weights), loaded.params, transform, decoding, "float32", engine)


def network(weights: str = DEFAULT_WEIGHTS, classes: int = 1) -> Network:
    """Describes the backbone as the frozen recipe uses it."""
    return networks.initial(load_config("frozen").model, classes, _loaded(weights))


@functools.lru_cache(maxsize=1)
def _loaded(weights: str) -> pretrained.Pretrained:
    return pretrained.load(weights, load_config("frozen").model.image_size)


def learned(embeddings: Features, labels: Labels, weights: str = DEFAULT_WEIGHTS) -> SavedModel:
    """Returns the frozen recipe's model of these images, but for its backbone's weights."""
    config, count = load_config("frozen"), int(labels.max()) + 1
    backbone, params = network(weights, count), _loaded(weights).params
    model = SavedModel(config, backbone, [*map(str, range(count))], [count], params=params)
    inputs, rows = model.head.inputs(embeddings), np.arange(len(labels))
    images = ImageTable(as_digests(digest(one.tobytes()) for one in embeddings), labels)
    images = images.with_columns(KeptFeatures.fresh(rows, inputs, np.zeros(len(rows), bool)))
    model = model.with_head_stats(model.head.add(None, inputs, labels)).replace(images=images)
    return calibration.calibrated(model)[0]
