"""Finds flipped labels, beside cleanlab: python -m benchmarks.wrong_labels FEATURES_DIR

Of 40 CIFAR-100 images a class, 5% get another label. The score is the share of flips among as many
top suspects. The audit's settings were chosen on each class's first 15 images, which are not used.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
from cleanlab import rank
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from benchmarks import features
from clvit.heads.statistics import Features, Labels
from clvit.review import suspects
from clvit.review.left_out import unit

_VALIDATION, _TEST, _FLIPPED = slice(0, 15), slice(15, 55), 0.05
_MEASURES = ("self_confidence", "normalized_margin", "confidence_weighted_entropy")
_CLASSIFIERS = {
    **{f"logistic regression, C={c}": LogisticRegression(C=c, max_iter=300) for c in (1, 10, 100)},
    "discriminant": LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5),
}

_Doubts = dict[str, np.ndarray]


def ours(inputs: Features, labels: Labels) -> _Doubts:
    """Returns each label's doubt, as `audit` has it."""
    found = suspects.judge(inputs, labels)
    return {"clvit audit": np.where(found.is_mislabelled, found.odds, -np.inf)}


def cleanlab(classifier: str) -> Callable[[Features, Labels], _Doubts]:
    """Returns its rankings from that classifier's probabilities, cross-validated in five folds."""

    def doubts(inputs: Features, labels: Labels) -> _Doubts:
        model = _CLASSIFIERS[classifier]
        shares = cross_val_predict(
            model, unit(inputs).astype(float), labels, method="predict_proba"
        )
        return {
            f"cleanlab, {classifier}, {name}": -rank.get_label_quality_scores(
                labels, shares, method=name
            )
            for name in _MEASURES
        }

    return doubts


def precisions(
    method: Callable[[Features, Labels], _Doubts], images: features.ByClass, seeds: int
) -> dict[str, list[float]]:
    """Returns each ranking's score for each draw of the flips."""
    classes, per_class, width = images.shape
    truth, found = np.repeat(np.arange(classes), per_class), dict[str, list[float]]()
    for rng in map(np.random.default_rng, range(seeds)):
        flips, labels = rng.choice(len(truth), round(_FLIPPED * len(truth)), False), truth.copy()
        labels[flips] = (truth[flips] + rng.integers(1, classes, len(flips))) % classes
        for name, doubts in method(images.reshape(-1, width), labels).items():
            top = np.argsort(-doubts, kind="stable")[: len(flips)]
            found.setdefault(name, []).append(100 * np.isin(top, flips).mean())
    return found


def main() -> None:
    """Prints the scores of the audit, and of cleanlab's best classifier on the first 15 images."""
    parser = argparse.ArgumentParser(description=__doc__)
    features.add_arguments(parser)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    images = features.cifar(arguments, "train")
    tried = {
        name: max(map(np.mean, precisions(cleanlab(name), images[:, _VALIDATION], 2).values()))
        for name in _CLASSIFIERS
    }
    print("On validation:", "; ".join(f"{name} {score:.1f}" for name, score in tried.items()))
    for method in (ours, cleanlab(max(tried, key=tried.__getitem__))):
        start, found = time.process_time(), precisions(method, images[:, _TEST], arguments.seeds)
        seconds = (time.process_time() - start) / arguments.seeds
        for name, own in found.items():
            print(f"{name}: {np.mean(own):.1f} ± {np.std(own, ddof=1):.1f}, {seconds:.1f} CPU s")


if __name__ == "__main__":
    main()
