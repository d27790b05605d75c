"""Groups unlabelled images by their features, and keeps the groups that are of no known class.

One image of a new class often passes for a known one, and some known images seem unknown. So all
are grouped, and a group is judged by how many of its images seem unknown.
"""

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform
from sklearn.metrics import silhouette_score

from clvit.heads.statistics import Features, Labels
from clvit.review.left_out import Mask, pieces, unit

NONE = -1
FEWEST = 3  # Unknown images in a group.
MOST_LINKED = 4000  # Linking takes their number squared. Any others join the nearest group.

_LEAST_SHARE = 1 / 3
_CUTS = 24


def candidates(inputs: Features, is_unknown: Mask, count: int | None = None) -> Labels:
    """Returns each image's group, the largest as 0, or `NONE`. `count` says how many to make."""
    directions = unit(inputs)
    groups = _grouped(directions, is_unknown)
    unknown = np.bincount(groups, is_unknown)
    is_new = ((unknown >= FEWEST) & (unknown >= _LEAST_SHARE * np.bincount(groups)))[groups]
    if count:
        is_new = is_new if is_new.any() else is_unknown
        if is_new.any():
            groups[is_new] = _grouped(directions[is_new], is_unknown[is_new], count)
    ranks = np.argsort(np.argsort(-np.bincount(groups, is_new), kind="stable"))
    return np.where(is_new, ranks[groups], NONE)


def _grouped(directions: Features, is_unknown: Mask, count: int | None = None) -> Labels:
    if len(directions) <= MOST_LINKED:
        return _linked(directions, count)
    # A new class may be rare, so half of the sample is of unknown images, if there are so many.
    order = np.random.default_rng(0).permutation(len(directions))
    first = order[is_unknown[order]][: MOST_LINKED // 2]
    sample = np.concatenate([first, order[~np.isin(order, first)]])[:MOST_LINKED]
    groups = _linked(directions[sample], count)
    sums = np.zeros((groups.max() + 1, directions.shape[1]), directions.dtype)
    np.add.at(sums, groups, directions[sample])
    centres = unit(sums).T
    return np.concatenate(
        [(directions[rows] @ centres).argmax(axis=1) for rows in pieces(len(directions))]
    )


def _linked(directions: Features, count: int | None) -> Labels:
    """Cuts a tree of cosine distances into `count` groups, or where the silhouette is best."""
    if len(directions) < (2 if count else 2 * FEWEST):
        return np.zeros(len(directions), int)
    between = squareform((1 - directions @ directions.T).clip(0), checks=False)
    if count:  # Average linkage would spend some of the groups on single strays.
        return hierarchy.fcluster(hierarchy.ward(np.sqrt(between)), count, "maxclust") - 1
    tree, distances = hierarchy.average(between), squareform(between)
    counts = np.unique(np.geomspace(2, len(directions) // FEWEST, _CUTS).round())
    return max(
        (hierarchy.fcluster(tree, one, "maxclust") - 1 for one in counts),
        key=lambda cut: silhouette_score(distances, cut, metric="precomputed") if cut.any() else 0,
    )
