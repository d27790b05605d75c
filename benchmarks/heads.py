"""Compares closed-form heads and scores of novelty: python -m benchmarks.heads FEATURES [FOLDER...]

The heads and the scores are compared on images held out of CIFAR-100's training split and of each
FOLDER. `--test` then scores the default on CIFAR-100's test images. Each figure is a mean of draws.
"""

import argparse
import collections
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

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
from clvit.heads import HEADS, novelty, whitening
from clvit.heads.base import Head
from clvit.heads.statistics import Features, Labels, unit_length
from clvit.storage.network import Network

_DRAWS, _KNOWN_SHARE, _FIRST_RELEASE = 5, 0.8, "discriminant, class token"
# Each is a head, whether the mean patch token is joined, and whether the features get length 1.
_HEADS = {
    _FIRST_RELEASE: ("discriminant", False, False),
    "discriminant, joined": ("discriminant", True, False),
    "discriminant, joined, unit length": ("discriminant", True, True),
    "ranpac of 5,000 units, joined, unit length": ("ranpac", True, True),
    "cosine, class token": ("cosine", False, False),
    "cosine, joined": ("cosine", True, False),
}

Figures = Iterator[tuple[str, str, float]]  # A row, a column, and one draw's value in percent.


class Images(NamedTuple):
    """Embeddings with their classes."""

    embeddings: Features
    labels: Labels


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
    return taken, flattened(shuffled[:, bounds[-1] :][:, :25])


def head_of(name: str, is_joined: bool) -> Head:
    """Returns the head with the frozen recipe's settings."""
    config = load_config("frozen")
    config.ranpac.units = 5000
    return HEADS[name](config, Network("vit", {"width": 384}, 0, 224, (), (), is_joined=is_joined))


def accuracy(candidate: str, taught: Images, asked: Images) -> float:
    """Fits as `learn` does, where the discriminant's folds correct it for small classes."""
    name, is_joined, is_unit = _HEADS[candidate]
    head, labels = head_of(name, is_joined), taught.labels
    inputs, queries = (
        unit_length(own.embeddings) if is_unit else head.inputs(own.embeddings)
        for own in (taught, asked)
    )
    fold_of = (rank_in_class(labels) + labels) % 5
    folds = [fold_of == fold for fold in np.unique(fold_of)] if name == "discriminant" else []
    fitted, _ = head.cross_validate(head.add(None, inputs, labels), inputs, labels, folds)
    return 100 * np.mean(head.logits(fitted, queries).argmax(axis=1) == asked.labels)


def novelties(taught: Images, queries: Features) -> dict[str, novelty.Novelty]:
    """Returns each score that was considered."""
    head = head_of("cosine", is_joined=True)
    kept = head.add(None, *taught)
    logits = head.logits(head.fit(kept, {}, 0), queries)
    factor = np.linalg.cholesky(whitening.metric(kept, head.config.heads.shrinkage).precision)
    white, means = queries @ factor, kept["means"] @ factor
    nearness = (2 * white @ means.T - (means**2).sum(axis=1)).max(axis=1)
    nearest = (unit_length(queries) @ unit_length(taught.embeddings).T).max(axis=1)
    return {
        "highest probability": np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1),
        "highest logit": novelty.score({}, queries, logits),
        "nearest learned image": -nearest,
        "Mahalanobis distance": (white**2).sum(axis=1) - nearness,
        "whitened cosine": novelty.score(head.detector(kept, range(len(means))), queries, logits),
    }


def known_and_unknown(classes: int, seed: int) -> list[np.ndarray]:
    """Draws which classes are learned, and which are not."""
    return np.split(np.random.default_rng(seed).permutation(classes), [int(_KNOWN_SHARE * classes)])


def validation(name: str, by_class: ByClass, sizes: tuple[str, ...], seed: int) -> Figures:
    """Compares the heads at each size, and the scores at the last."""
    for size in sizes:
        taught, asked = drawn(by_class, size, seed)
        for candidate in _HEADS:
            yield f"accuracy: {candidate}", f"{name} {size}", accuracy(candidate, taught, asked)
    known, unknown = known_and_unknown(len(by_class), seed)
    taught, asked = drawn(by_class[known], sizes[-1], seed)
    queries = np.vstack([asked.embeddings, flattened(by_class[unknown]).embeddings])
    for score, values in novelties(taught, queries).items():
        yield f"AUROC: {score}", name, auroc(*np.split(values, [len(asked.labels)]))


def test(train: ByClass, held: ByClass, seed: int) -> Figures:
    """Scores the default against the first release, and holds its thresholds to their rates."""
    for size in ("2", "5", "40"):
        for candidate in (_FIRST_RELEASE, "cosine, joined"):
            value = accuracy(candidate, drawn(train, size, seed)[0], flattened(held))
            yield f"accuracy: {candidate}", size, value
    yield from rates(train, held, seed)


def rates(train: ByClass, held: ByClass | None, seed: int) -> Figures:
    """Asks about the `held` images of 80 known and 20 unknown classes, or else training images."""
    known, unknown = known_and_unknown(len(train), seed)
    others = flattened((train if held is None else held)[unknown]).embeddings
    for size in ("5", "15", "40"):
        taught, rest = drawn(train[known], size, seed)
        ours, truth = rest if held is None else flattened(held[known])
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


def of_folder(folder: Path, kept_in: Path) -> ByClass:
    """Returns the features of a folder whose classes are of one size, and keeps them."""
    if not (path := kept_in / f"{folder.name}.npy").exists():
        classes = reader.list_images(reader.source_at(folder, Hints()).train).classes
        embeddings = features.embedded(labelled.as_examples(classes, [*classes], Decoding(448)))
        np.save(path, embeddings.reshape(len(classes), -1, embeddings.shape[1]))
    return np.load(path).astype(np.float32)


def figures(arguments: argparse.Namespace, seed: int) -> Figures:
    """Yields those of one draw."""
    train = features.cifar(arguments, "train")
    if arguments.test:
        yield from test(train, features.cifar(arguments, "test"), seed)
        return
    yield from validation("CIFAR-100", train, ("2", "5", "2-40", "40"), seed)
    yield from validation("lookalikes", features.lookalikes(arguments), ("2-475", "475"), seed)
    yield from rates(train, None, seed)
    for folder in arguments.folders:
        yield from validation(folder.name, of_folder(folder, arguments.features), ("5", "25"), seed)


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
