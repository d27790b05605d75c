"""Cross-validation in which every class weighs the same: its folds, and its comparisons."""

import numpy as np
from jaxtyping import Bool, Float, Int

from clvit.data.examples import rank_in_class
from clvit.heads.statistics import Counts, Labels

_FOLDS, FEWEST_OF_A_CLASS = 5, 4
_MOST_OF_A_CLASS, _MOST_IN_ALL = 200, 4096


def per_class(classes: int) -> int:
    """Returns how many images to hold out of each of so many classes."""
    return int(np.clip(_MOST_IN_ALL // classes, FEWEST_OF_A_CLASS, _MOST_OF_A_CLASS))


def assign(
    labels: Labels, groups: Int[np.ndarray, " examples"], counts: Counts
) -> Int[np.ndarray, " examples"]:
    """Deals each class's groups to the folds in turn, and returns each image's fold.

    Args:
        labels: The images' classes.
        groups: For each image, the position of the first one of its group, which stays together.
        counts: How many images each class has in all. If a fold would empty a class, those images
            are in no fold, and get -1.
    """
    leaders, group = np.unique(groups, return_inverse=True)
    # A class starts at its first image's position. Its column depends on the order of learning.
    _, start, own = np.unique(labels[leaders], return_index=True, return_inverse=True)
    fold_of = ((rank_in_class(labels[leaders]) + start[own]) % _FOLDS)[group]
    cells = labels * _FOLDS + fold_of
    return np.where(np.bincount(cells)[cells] < counts[labels], fold_of, -1)


def of_first_images(labels: Labels, counts: Counts) -> list[Int[np.ndarray, " rows"]]:
    """Returns the rows of each fold, from each class's first images, none of which are grouped."""
    rows = np.flatnonzero(rank_in_class(labels) < per_class(int((counts > 0).sum())))
    fold_of = assign(labels[rows], np.arange(len(rows)), counts)
    return [rows[fold_of == fold] for fold in np.unique(fold_of[fold_of >= 0])]


def balanced_weights(labels: Labels) -> Float[np.ndarray, " examples"]:
    """Returns weights of mean 1 under which each class that has images weighs the same."""
    counts = np.bincount(labels)
    return len(labels) / np.count_nonzero(counts) / counts[labels]


def is_clear_gain(
    after: Bool[np.ndarray, " examples"],
    before: Bool[np.ndarray, " examples"],
    weights: Float[np.ndarray, " examples"],
) -> bool:
    """Whether the gain in right answers passes its standard error, were each change a coin toss."""
    changes = weights * (after.astype(int) - before)
    return bool(changes.sum() > np.linalg.norm(changes) + 1e-9)


def has_room_to_gain(
    are_right: Bool[np.ndarray, " examples"], weights: Float[np.ndarray, " examples"]
) -> bool:
    """Whether answering every image rightly would be a clear gain."""
    return is_clear_gain(np.ones_like(are_right), are_right, weights)
