"""Puts the novelty of small and large classes on one scale, so that one threshold suits them all.

The mean of a small class is noisy, and the pooled covariance fits it less well. So its images
have lower cosines, and a common threshold would reject them far more often than those of a large
class. The classes are therefore put into bands by size. Each band's cosines are shifted and scaled
until its held-out images score as the other bands' do.
"""

import numpy as np
from jaxtyping import Float, Int

from clvit.heads.statistics import Counts, Labels

Bands = Int[np.ndarray, " classes"]
ByBand = Float[np.ndarray, "examples bands"]
PerBand = Float[np.ndarray, " bands"]

_SIZE_RATIO = 2  # Of the largest class in a band to its smallest.
_OWN_BAND = 100  # A class with so many held-out images is measured on its own.
_SPREAD_PRIOR = 20  # At so many held-out images, a band's own spread counts as the common one does.
_ROUNDS = 3


def of_classes(sizes: Counts, truth: Labels) -> Bands:
    """Numbers each class's band from 0, given the classes of the held-out images.

    A class with none of those joins the band of the nearest size.
    """
    held_out = np.bincount(truth, minlength=len(sizes))
    is_alone = held_out >= _OWN_BAND
    starts: list[int] = []
    for size in np.unique(sizes[(held_out > 0) & ~is_alone]).tolist():
        if not starts or size > _SIZE_RATIO * starts[-1]:
            starts.append(size)
    bands = (np.searchsorted(starts, sizes, side="right") - 1).clip(0)
    bands[is_alone] = len(starts) + np.arange(is_alone.sum())
    return bands


def greatest(cosines: Float[np.ndarray, "examples classes"], bands: Bands) -> ByBand:
    """Returns each image's greatest cosine with any class of each band."""
    return np.stack([cosines[:, bands == band].max(axis=1) for band in np.unique(bands)], axis=1)


def alignment(
    cosines: ByBand, own: Int[np.ndarray, " examples"], weights: Float[np.ndarray, " examples"]
) -> tuple[PerBand, PerBand]:
    """Returns each band's scale and offset, from held-out images and their `own` classes' bands."""
    counts, totals = np.bincount(own), np.bincount(own, weights)
    scales, offsets = np.ones(len(counts)), np.zeros(len(counts))
    for _ in range(_ROUNDS):  # An image's nearest class may be in another band, which moves too.
        best = (cosines * scales + offsets).max(axis=1)
        means = np.bincount(own, weights * best) / totals
        variances = np.bincount(own, weights * np.square(best - means[own])) / totals
        mean, variance = (np.average(values, weights=totals) for values in (means, variances))
        if not variance:
            break
        trust = counts / (counts + _SPREAD_PRIOR)
        rescaled = np.sqrt(variance / (trust * variances / scales**2 + (1 - trust) * variance))
        scales, offsets = rescaled, mean - rescaled / scales * (means - offsets)
    return scales, offsets
