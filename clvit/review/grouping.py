"""Groups unlabelled images by their features."""

import numpy as np
from scipy.cluster import hierarchy
from sklearn.metrics import silhouette_score

from clvit.heads.statistics import Features, Labels
from clvit.review.left_out import Mask
from clvit.review.neighbours import unit

NONE = -1
FEWEST = 3  # Images in a group.


def candidates(inputs: Features, is_unknown: Mask, count: int | None = None) -> Labels:
    """Returns each image's group, the largest as 0, or `NONE`."""
    found = np.full(len(inputs), NONE)
    if is_unknown.sum() < FEWEST:
        return found
    points = unit(inputs[is_unknown])
    tree = hierarchy.ward(points)
    counts = [count] if count else range(2, max(3, min(len(points) // FEWEST + 1, 50)))
    cuts = [hierarchy.fcluster(tree, k, "maxclust") for k in counts]
    cut = max(cuts, key=lambda one: silhouette_score(points, one) if one.max() > 1 else 0)
    sizes = np.bincount(cut)
    ranks = np.argsort(np.argsort(-sizes, kind="stable"))
    found[is_unknown] = np.where(sizes[cut] >= FEWEST, ranks[cut], NONE)
    return found
