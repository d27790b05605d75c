"""Scores `discover` on CIFAR-100: python -m benchmarks.new_classes FEATURES_DIR

A model learns 40 images of each known class. The inbox has 25 test images of every class, known
or new. A new class's score is the F1 of its best group.
"""

import argparse

import numpy as np

from benchmarks import features
from clvit.classifier.predictor import predictor_of
from clvit.review import grouping


def trial(
    train: features.ByClass, inbox: features.ByClass, known: int
) -> tuple[float, float, float, float, float]:
    """Returns the figures that `main` prints. The first classes of `inbox` are the `known`."""
    width = train.shape[-1]
    model = features.learned(train.reshape(-1, width), np.repeat(np.arange(known), train.shape[1]))
    predictor, embeddings = predictor_of(model), inbox.reshape(-1, width)
    truth = np.repeat(np.arange(len(inbox)), inbox.shape[1])
    is_unknown = predictor.novelty(embeddings) > predictor.threshold()
    groups = grouping.candidates(predictor.head.inputs(embeddings), is_unknown)
    is_grouped, is_new = groups != grouping.NONE, truth >= known
    shared = np.zeros((groups.max() + 1, len(inbox)))
    np.add.at(shared, (groups[is_grouped], truth[is_grouped]), 1)
    f1 = 2 * shared / (shared.sum(axis=1, keepdims=True) + inbox.shape[1])
    return (
        groups.max() + 1,
        100 * f1.max(axis=0, initial=0)[known:].mean(),
        100 * is_grouped[is_new].mean(),
        100 * is_grouped[~is_new].mean(),
        100 * is_unknown[is_new].mean(),
    )


def main() -> None:
    """Prints the means over draws of the classes."""
    parser = argparse.ArgumentParser(description=__doc__)
    features.add_arguments(parser)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    train, test = (features.cifar(arguments, split) for split in ("train", "test"))
    line = (
        "{} known and {} new classes: {:.1f} groups, F1 {:.0f}. They hold {:.0f}% of the new "
        "images and {:.1f}% of the known. One at a time, {:.0f}% of the new are called unknown."
    )
    for known, new in ((10, 3), (20, 5), (80, 20)):
        orders = (np.random.default_rng(100 + k).permutation(100) for k in range(arguments.seeds))
        found = [trial(train[one[:known], :40], test[one[: known + new]], known) for one in orders]
        print(line.format(known, new, *np.mean(found, axis=0)))


if __name__ == "__main__":
    main()
