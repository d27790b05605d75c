"""Class statistics, to which images can be added and from which they can be taken, in float64.

Statistics hold each class's "means" and "counts". Some also hold the within-class "scatter" matrix,
pooled over the classes, and its "degrees" of freedom.
"""

from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float, Int

Features = Float[np.ndarray, "examples width"]
Labels = Int[np.ndarray, " examples"]
Means = Float[np.ndarray, "classes width"]
Counts = Int[np.ndarray, " classes"]
Square = Float[np.ndarray, "width width"]
Linear = dict[str, np.ndarray]  # "kernel" [width, classes] and "bias" [classes].
Statistics = dict[str, np.ndarray]
_Rows = TypeVar("_Rows", bound=Any)  # A NumPy or a JAX array.


def empty(width: int, has_scatter: bool) -> Statistics:
    """Returns the statistics of no images."""
    pooled = {"scatter": np.zeros((width, width)), "degrees": np.array(0)} if has_scatter else {}
    return {"means": np.zeros((0, width)), "counts": np.zeros(0, int), **pooled}


def added(before: Statistics, features: Features, labels: Labels, sign: int = 1) -> Statistics:
    """Adds images of new or known classes. A `sign` of -1 removes images that were added before."""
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


def joined(before: Statistics, other: Statistics, labels: Labels) -> Statistics:
    """Adds the statistics `other`, whose class k is class `labels[k]`. Labels must be distinct."""
    after = _pooled(before, labels, other["means"], other["counts"])
    return after | {name: after[name] + other[name] for name in {"scatter", "degrees"} & {*after}}


def dropped(before: Statistics, label: int) -> Statistics:
    """Clears a class's mean and count. Its part of the pooled scatter cannot be separated."""
    is_kept = np.arange(len(before["counts"])) != label
    return before | {
        "means": before["means"] * is_kept[:, None],
        "counts": before["counts"] * is_kept,
    }


def narrowed(before: Statistics, width: int) -> Statistics:
    """Returns the statistics of the features' first `width` values."""
    pooled = {"scatter": before["scatter"][:width, :width]} if "scatter" in before else {}
    return before | {"means": before["means"][:, :width]} | pooled


def in_float32(head: Linear) -> Linear:
    """Casts a head's parameters to float32, in which they are stored."""
    return {name: leaf.astype(np.float32) for name, leaf in head.items()}


def _pooled(before: Statistics, classes: Labels, means: Means, counts: Counts) -> Statistics:
    """Merges group means into their classes. The caller adds the scatter within each group."""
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


def unit_length(rows: _Rows) -> _Rows:
    """Scales each row to length 1. A row of zeros stays as it is."""
    return rows / ((rows * rows).sum(axis=1, keepdims=True) ** 0.5).clip(1e-12)
