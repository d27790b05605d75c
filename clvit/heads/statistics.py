"""Class statistics, and the heads that follow from them in closed form. All is float64 NumPy.

Statistics hold each class's "means" and "counts". For the discriminant they also hold the classes'
pooled "scatter" about their means, and its "degrees" of freedom.
"""

import numpy as np
from jaxtyping import Float, Int

Features = Float[np.ndarray, "examples width"]
Labels = Int[np.ndarray, " examples"]
Means = Float[np.ndarray, "classes width"]
Square = Float[np.ndarray, "width width"]
Linear = dict[str, np.ndarray]  # "kernel" [width, classes] and "bias" [classes].
Statistics = dict[str, np.ndarray]

JITTER = 1e-4
_SHRINKAGES = np.geomspace(1e-3, 1, 121)


def empty(width: int, has_scatter: bool) -> Statistics:
    """Returns the statistics of no images."""
    pooled = {"scatter": np.zeros((width, width)), "degrees": np.array(0)} if has_scatter else {}
    return {"means": np.zeros((0, width)), "counts": np.zeros(0, int), **pooled}


def added(before: Statistics, features: Features, labels: Labels, sign: int = 1) -> Statistics:
    """Adds images of new or known classes. A `sign` of -1 takes such images out again, exactly."""
    classes, members, counts = np.unique(labels, return_inverse=True, return_counts=True)
    means = np.zeros((len(classes), features.shape[1]))
    np.add.at(means, members, features)
    means /= counts[:, None]
    after = _pooled(before, classes, means, sign * counts)
    if "scatter" in after:
        deviations = features - means[members]
        after["scatter"] = after["scatter"] + sign * (deviations.T @ deviations)
        after["degrees"] = after["degrees"] + sign * (len(labels) - len(classes))
    return after


def merged(before: Statistics, source: int, target: int) -> Statistics:
    """Returns what the statistics would be had the images of `source` been labelled `target`."""
    moved = before["means"][[source]], before["counts"][[source]]
    return dropped(_pooled(before, np.array([target]), *moved), source)


def dropped(before: Statistics, label: int) -> Statistics:
    """Clears a class's mean and count. Its part of the pooled scatter cannot be told apart."""
    is_kept = np.arange(len(before["counts"])) != label
    return before | {
        "means": before["means"] * is_kept[:, None],
        "counts": before["counts"] * is_kept,
    }


def covariance_factor(
    features: Features, before: tuple[int, np.ndarray, Square] | None = None
) -> Square:
    """Returns L such that L·Lᵀ is one class's covariance plus 1e-4·I.

    `before` is the count, the mean and the factor of the class's earlier images.
    """
    jitter, kept = JITTER * np.eye(features.shape[1]), empty(features.shape[1], has_scatter=True)
    if before:
        count, mean, factor = before
        scatter = (count - 1) * (factor.astype(float) @ factor.T - jitter)
        kept = {"means": mean[None], "counts": np.array([count])}
        kept |= {"scatter": scatter, "degrees": np.array(count - 1)}
    kept = added(kept, features, np.zeros(len(features), int))
    return np.linalg.cholesky(kept["scatter"] / max(kept["degrees"], 1) + jitter)


def nearest_mean(kept: Statistics) -> Linear:
    """Chooses the class whose mean has the greatest cosine with the features."""
    lengths = np.linalg.norm(kept["means"], axis=1)
    return {"kernel": kept["means"].T / np.where(lengths, lengths, 1), "bias": 0 * lengths}


def likeliest_shrinkage(covariance: Square, degrees: int) -> float:
    """Returns the shrinkage under which each image is likeliest, had it been left out.

    As in generalised cross-validation, every image is given the mean leverage. That needs only the
    covariance's eigenvalues, and so no image or feature.
    """
    variances = np.linalg.eigvalsh(covariance).clip(0)
    kept = 1 - _SHRINKAGES
    shrunk = np.outer(kept, variances) + _SHRINKAGES[:, None] * variances.mean()
    distance = (variances / shrunk).sum(axis=1)
    left_out = distance / (1 - kept * distance / degrees)
    return float(_SHRINKAGES[np.argmin(np.log(shrunk).sum(axis=1) + left_out)])


def precision(kept: Statistics, shrinkage: float, fit: bool = False) -> Square:
    """Inverts the pooled covariance, shrunk towards a multiple of I.

    With `fit`, it is shrunk further if there are too few images to bear so little.
    """
    width = len(kept["scatter"])
    if not kept["degrees"] or not np.trace(kept["scatter"]):  # One image a class has no spread.
        return np.eye(width)
    covariance = kept["scatter"] / kept["degrees"]
    if fit:
        shrinkage = max(shrinkage, likeliest_shrinkage(covariance, int(kept["degrees"])))
    sphere = np.trace(covariance) / width * np.eye(width)
    return np.linalg.inv((1 - shrinkage) * covariance + shrinkage * sphere)


def discriminant(kept: Statistics, inverse_covariance: Square) -> Linear:
    """Gaussian classes with equal priors and one covariance."""
    kernel = inverse_covariance @ kept["means"].T
    return {"kernel": kernel, "bias": -0.5 * np.einsum("cw,wc->c", kept["means"], kernel)}


def _pooled(
    before: Statistics, classes: Labels, means: Means, counts: Int[np.ndarray, " classes"]
) -> Statistics:
    """Joins groups of images to their classes, all but the scatter within each group."""
    new = max(classes.max() + 1 - len(before["counts"]), 0)
    all_means, all_counts = (
        np.pad(before["means"], ((0, new), (0, 0))),
        np.pad(before["counts"], (0, new)),
    )
    old, gaps = all_counts[classes], means - all_means[classes]
    total = all_counts[classes] = old + counts
    share = counts / np.where(total, total, np.inf)
    all_means[classes] = (all_means[classes] + share[:, None] * gaps) * (total > 0)[:, None]
    after = before | {"means": all_means, "counts": all_counts}
    if "scatter" in before:
        after["scatter"] = before["scatter"] + (gaps.T * old * share) @ gaps
        after["degrees"] = before["degrees"] + np.sign(counts)[(old > 0) & (total > 0)].sum()
    return after
