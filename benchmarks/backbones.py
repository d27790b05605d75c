"""Scores the candidates of `best` on all of CIFAR-100: python -m benchmarks.backbones FEATURES_DIR

Each is scored on the test images under the default head, for which the order of the tasks makes no
difference. It also counts how often `learn` would choose each, from samples of the training images.
"""

import argparse
import functools
import json
from pathlib import Path

import numpy as np

from benchmarks import features
from benchmarks.heads import Images, accuracy, default_head, flattened
from clvit.config import load_config
from clvit.data.examples import positions_by_class
from clvit.heads import folds
from clvit.heads.cosine import Cosine
from clvit.learn import backbone_search
from clvit.storage.network import checkpoints_in

_DRAWS = 10


def embedded(arguments: argparse.Namespace, split: str, candidate: str) -> Images:
    """Returns all images of the split. A checkpoint embeds them once for all its candidates."""
    checkpoints = checkpoints_in(candidate)
    parts = [flattened(features.all_of_cifar(arguments, split, one)) for one in checkpoints]
    return Images(backbone_search.concatenated([one.embeddings for one in parts]), parts[0].labels)


def choice(candidates: list[Images], seed: int) -> int:
    """Returns the place of the candidate that wins on a random sample of the size of `learn`'s."""
    rng, by_class = np.random.default_rng(seed), positions_by_class(candidates[0].labels, 100)
    each = backbone_search.MOST_IMAGES // len(by_class)
    rows = np.concatenate([rng.choice(own, each, replace=False) for own in by_class])
    labels = candidates[0].labels[rows]
    fold_of = folds.assign(labels, np.arange(len(rows)), np.bincount(labels))
    head = Cosine(load_config("frozen"), features.network())
    inputs = (one.embeddings[rows].astype(float) for one in candidates)
    return backbone_search.compare(head, inputs, labels, fold_of)[1]


def main() -> None:
    """Prints each candidate's figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    features.add_arguments(parser)
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    arguments, candidates = parser.parse_args(), load_config("best").model.candidates
    trains = [embedded(arguments, "train", candidate) for candidate in candidates]
    choices, table = [choice(trains, seed) for seed in range(_DRAWS)], {}
    for place, (candidate, train) in enumerate(zip(candidates, trains, strict=True)):
        name, test = backbone_search.short_name(candidate), embedded(arguments, "test", candidate)
        score = accuracy(functools.partial(default_head, weights=candidate), train, test)
        table[name] = {"accuracy": round(float(score), 2), "chosen": choices.count(place)}
        print(name, table[name], flush=True)
    if arguments.out:
        arguments.out.write_text(json.dumps(table, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
