"""Compares closed-form heads and scores of novelty: python -m benchmarks.heads FEATURES [FOLDER...]

The heads and the scores are compared on images held out of CIFAR-100's training split and of each
FOLDER. `--test` then scores the default on CIFAR-100's test images. Each figure is a mean of draws.
"""

import argparse
import collections
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import linalg
from sklearn.linear_model import LogisticRegression

from benchmarks import features
from benchmarks.features import ByClass
from clvit.classifier import thresholds
from clvit.classifier.predictor import predictor_of
from clvit.classifier.unknowns import auroc
from clvit.config import load_config
from clvit.data import labelled
from clvit.data.examples import rank_in_class
from clvit.data.images.decoder import Decoding
from clvit.data.sources import reader
from clvit.data.sources.hints import Hints
from clvit.heads import HEADS, novelty
from clvit.heads.base import Logits
from clvit.heads.folds import balanced_weights
from clvit.heads.statistics import Features, Labels, unit_length
from clvit.storage.network import Network

_DRAWS, _KNOWN_SHARE, _MOST_ASKED = 3, 0.8, 100

Figures = Iterator[tuple[str, str, float]]  # A row, a column, and one draw's value in percent.


class Images(NamedTuple):
    """Embeddings with their classes."""

    embeddings: Features
    labels: Labels


_Head = Callable[[Images, Features], Logits]


def flattened(by_class: ByClass) -> Images:
    """Numbers the classes as they stand."""
    classes, each, width = by_class.shape
    return Images(by_class.reshape(-1, width), np.repeat(np.arange(classes), each))


def drawn(by_class: ByClass, size: str, seed: int) -> tuple[Images, Images]:
    """Returns `size` images a class, and the others. "2-40" draws each size log-uniformly."""
    rng, bounds = np.random.default_rng(seed), [*map(int, size.split("-"))]
    shuffled = np.stack([rng.permutation(own) for own in by_class])
    sizes = np.exp(rng.uniform(np.log(bounds[0]), np.log(bounds[-1]), len(by_class))).round()
    pool = flattened(shuffled[:, : bounds[-1]])
    is_taken = rank_in_class(pool.labels) < sizes[pool.labels]
    taken = Images(pool.embeddings[is_taken], pool.labels[is_taken])
    return taken, flattened(shuffled[:, bounds[-1] :][:, :_MOST_ASKED])


def default_head(
    taught: Images, queries: Features, weights: str = features.DEFAULT_WEIGHTS
) -> Logits:
    """Returns the logits of the model that `learn` makes."""
    return predictor_of(features.learned(*taught, weights)).logits(queries)


def _shipped(name: str, taught: Images, queries: Features) -> Logits:
    config = load_config("frozen")
    config.wide.units = 4000
    head = HEADS[name](config, Network("vit", {"width": 384}, 0, 224, (), (), is_joined=True))
    stats = head.add(None, head.inputs(taught.embeddings), taught.labels)
    return head.logits(head.fit(stats, {}, 0), queries)


def _logistic(taught: Images, queries: Features) -> Logits:
    """Class-balanced, on unit features."""
    model = LogisticRegression(C=10, class_weight="balanced", max_iter=300)
    model.fit(unit_length(taught.embeddings), taught.labels)
    return model.decision_function(unit_length(queries))


def _exact_kernel_ridge(taught: Images, queries: Features) -> Logits:
    """Class-balanced, on unit features. It needs every image's features in order to predict."""
    inputs, labels = unit_length(taught.embeddings), taught.labels
    system = np.exp(inputs @ inputs.T - 1)
    system[np.diag_indices_from(system)] += 0.1 / balanced_weights(labels)
    targets = np.eye(labels.max() + 1, dtype=system.dtype)[labels]
    coefficients = linalg.cho_solve(linalg.cho_factor(system.T, overwrite_a=True), targets)
    return np.exp(unit_length(queries) @ inputs.T - 1) @ coefficients


_HEADS: dict[str, _Head] = {
    "default": default_head,
    "cosine": functools.partial(_shipped, "cosine"),
    "wide of 4,000 units": functools.partial(_shipped, "wide"),
    "logistic regression": _logistic,
    "exact kernel ridge": _exact_kernel_ridge,
}


def accuracy(head: _Head, taught: Images, asked: Images) -> float:
    """Returns one head's accuracy in percent."""
    return 100 * np.mean(head(taught, asked.embeddings).argmax(axis=1) == asked.labels)


def novelties(taught: Images, queries: Features) -> dict[str, novelty.Novelty]:
    """Returns the default score, and the two that it is the sum of."""
    predictor = predictor_of(model := features.learned(*taught))
    logits, plain = (
        predictor.logits(queries),
        model.head.detector(model.head_stats, model.live_columns),
    )
    return {
        "default": predictor.novelty(queries),
        "highest logit": novelty.score({}, queries, logits),
        "whitened cosine": novelty.score(plain, queries, logits),
    }


def known_and_unknown(classes: int, seed: int) -> list[np.ndarray]:
    """Draws which classes are learned, and which are not."""
    return np.split(np.random.default_rng(seed).permutation(classes), [int(_KNOWN_SHARE * classes)])


def validation(name: str, by_class: ByClass, sizes: tuple[str, ...], seed: int) -> Figures:
    """Compares the heads at each size, and the scores at the last."""
    for size in sizes:
        taught, asked = drawn(by_class, size, seed)
        for candidate, head in _HEADS.items():
            yield f"accuracy: {candidate}", f"{name} {size}", accuracy(head, taught, asked)
    known, unknown = known_and_unknown(len(by_class), seed)
    taught, asked = drawn(by_class[known], sizes[-1], seed)
    queries = np.vstack([asked.embeddings, flattened(by_class[unknown]).embeddings])
    for score, values in novelties(taught, queries).items():
        yield f"AUROC: {score}", name, auroc(*np.split(values, [len(asked.labels)]))


def test(train: ByClass, held: ByClass, seed: int) -> Figures:
    """Scores the default, and holds its thresholds to their rates."""
    for size in ("5", "40"):
        yield "accuracy", size, accuracy(default_head, drawn(train, size, seed)[0], flattened(held))
    yield from rates(train, held, seed)


def rates(train: ByClass, held: ByClass, seed: int) -> Figures:
    """Asks about the `held` images of 80 known and 20 unknown classes."""
    known, unknown = known_and_unknown(len(train), seed)
    (ours, truth), others = flattened(held[known]), flattened(held[unknown]).embeddings
    for size in ("5", "40"):
        taught, _ = drawn(train[known], size, seed)
        predictor = predictor_of(features.learned(*taught))
        of_ours, of_others = predictor.novelty(ours), predictor.novelty(others)
        yield "AUROC", size, auroc(of_ours, of_others)
        for rate in (0.05, 0.2):
            limit = predictor.threshold(rate)
            yield f"known rejected at {rate}", size, 100 * np.mean(of_ours > limit)
            yield f"unknown caught at {rate}", size, 100 * np.mean(of_others > limit)
        shares = predictor.probabilities(ours)
        for coverage in (0.9, 0.95):
            sets = shares >= thresholds.of_probability(predictor.held_out, coverage)
            yield f"covered at {coverage}", size, 100 * sets[np.arange(len(truth)), truth].mean()
            yield f"candidates at {coverage}", size, sets.sum(axis=1).mean()


def of_folder(folder: Path, arguments: argparse.Namespace) -> ByClass:
    """Returns the features of a folder whose classes are of one size, and keeps them."""
    if not (path := features.path_for(arguments, folder.name)).exists():
        classes = reader.list_images(reader.source_at(folder, Hints()).train).classes
        examples = labelled.as_examples(classes, [*classes], Decoding(448))
        embeddings = features.embedded(examples, arguments.int8)
        features.save(path, embeddings.reshape(len(classes), -1, embeddings.shape[1]))
    return np.load(path).astype(np.float32)


def figures(arguments: argparse.Namespace, seed: int) -> Figures:
    """Yields those of one draw."""
    train = features.cifar(arguments, "train")
    if arguments.test:
        yield from test(train, features.cifar(arguments, "test"), seed)
        if not seed:  # The order of the tasks makes no difference, so this has one draw.
            whole = [flattened(features.all_of_cifar(arguments, own)) for own in ("train", "test")]
            for name in ("default", "cosine"):
                yield "all of CIFAR-100", name, accuracy(_HEADS[name], *whole)
        return
    sizes = "3", "10", "40", "3-400", "400"
    yield from validation("lookalikes", features.lookalikes(arguments), sizes, seed)
    yield from validation("CIFAR-100", train, ("5", "40"), seed)
    for folder in arguments.folders:
        yield from validation(folder.name, of_folder(folder, arguments), ("25",), seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    features.add_arguments(parser)
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("--test", action="store_true")
    parser.add_argument("--out", type=Path, help="a JSON file for every draw's figures")
    given = parser.parse_args()
    table: dict[str, dict[str, list[float]]] = collections.defaultdict(dict)
    for draw in range(_DRAWS):
        for row, column, figure in figures(given, draw):
            table[row].setdefault(column, []).append(round(float(figure), 2))
    for row, cells in table.items():
        print(row, *(f"{column}: {np.mean(own):.1f}" for column, own in cells.items()), sep=" | ")
    if given.out:
        given.out.write_text(json.dumps(table, separators=(",", ":")) + "\n")
