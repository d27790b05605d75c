"""How often small and large classes are rejected: python -m benchmarks.class_sizes FEATURES_DIR

Of 12 CIFAR-100 classes a model learns 10 images each, but 160 of two that are drawn anew each time.
The rest of each class's 200 images are the known images that `--unknown` is asked about.

At a rate of 0.05, it rejects 4.2 ± 0.3% of the small classes' images and 4.2 ± 0.4% of the large
classes'.
"""

import argparse

import numpy as np

from benchmarks import features
from clvit.classifier.predictor import predictor_of

_SIZES = (160,) * 2 + (10,) * 10


def trial(by_class: features.ByClass, rng: np.random.Generator) -> tuple[float, float]:
    """Returns the percentage of the small classes' and of the large classes' images rejected."""
    classes = [rng.permutation(own) for own in rng.permutation(by_class)]
    taught = np.concatenate([own[:size] for own, size in zip(classes, _SIZES, strict=True)])
    predictor = predictor_of(features.learned(taught, np.repeat(np.arange(len(_SIZES)), _SIZES)))
    rejected = [
        100 * np.mean(predictor.novelty(own[size:]) > predictor.threshold())
        for own, size in zip(classes, _SIZES, strict=True)
    ]
    return np.mean(rejected[2:]), np.mean(rejected[:2])


def main() -> None:
    """Prints the means over the draws, with their standard errors."""
    parser = argparse.ArgumentParser(description=__doc__)
    features.add_arguments(parser)
    parser.add_argument("--seeds", type=int, default=30)
    arguments = parser.parse_args()
    by_class = features.twelve_classes(arguments)
    found = np.array([trial(by_class, np.random.default_rng(k)) for k in range(arguments.seeds)])
    for name, own in zip(("small", "large"), found.T, strict=True):
        error = own.std(ddof=1) / np.sqrt(len(own))
        print(f"At a rate of 5%, {own.mean():.1f} ± {error:.1f}% of the {name} classes' images.")


if __name__ == "__main__":
    main()
