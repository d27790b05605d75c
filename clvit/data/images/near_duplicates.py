"""Finds the images that are copies of one another: re-saved, resized, mirrored or turned.

A fingerprint is a thumbnail's product with 16 fixed random patterns, each in the 8 ways that a
square can be turned and mirrored. Such products keep the distances between thumbnails (Johnson and
Lindenstrauss), and turning the picture only reorders them. Their sum over the 8 ways does not
change at all, so hashing those sums finds the few pairs that are worth comparing.
"""

import functools
import hashlib

import numpy as np
from jaxtyping import Bool, Float, Int
from PIL import Image
from scipy import fft, sparse

from clvit.data.examples import Pixels

_SIDE, _PATTERNS, _WAYS = 24, 16, 8
# The products, and then the mean of red, green and blue. Models store these: never change them.
WIDTH = _PATTERNS * _WAYS + 3

Fingerprints = Float[np.ndarray, "images width"]
Pairs = Int[np.ndarray, "pairs 2"]

_TOLERANCE = 0.2  # How far a copy may lie, as a share of the detail in the picture.
_COLOUR_TOLERANCE = 6  # Of each mean, in levels.
_LEAST_DETAIL = 0.2  # A flat picture is nobody's copy.
_SORTS, _NEIGHBOURS = 24, 2
_PAIRS_AT_ONCE = 20_000


def fingerprint(pixels: Pixels) -> Float[np.ndarray, " width"]:
    """Returns what `pairs` compares. It is far too short to redraw a photograph from."""
    small = Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.LANCZOS)
    thumbnail = np.asarray(small, np.float32)
    return np.append(_patterns() @ thumbnail.ravel(), thumbnail.mean(axis=(0, 1))).astype(
        np.float16
    )


def are_flat(prints: Fingerprints) -> Bool[np.ndarray, " images"]:
    """Whether each picture has no detail."""
    return _size(_products(prints)) <= _LEAST_DETAIL


def pairs(prints: Fingerprints) -> Pairs:
    """Returns the places of images that are copies, the lower first, in O(n log n) time.

    Not every pair of a large group is there, but enough of them to join it.
    """
    detailed = np.flatnonzero(~are_flat(prints))
    found = detailed[_candidates(_keys(prints[detailed]))]
    pieces = np.split(found, range(_PAIRS_AT_ONCE, len(found), _PAIRS_AT_ONCE))
    return found[np.concatenate([_match(prints[own[:, 0]], prints[own[:, 1]]) for own in pieces])]


def groups(prints: Fingerprints) -> Int[np.ndarray, " images"]:
    """Returns, for each image, the first place among it, its copies and their copies."""
    return components(pairs(prints), np.arange(len(prints)))


def components(joined: Pairs, order: Int[np.ndarray, " images"]) -> Int[np.ndarray, " images"]:
    """Returns, for each image, the one of its connected component that comes first in `order`."""
    links = sparse.coo_array((np.ones(len(joined), bool), tuple(joined.T)), (len(order),) * 2)
    _, group = sparse.csgraph.connected_components(links, directed=False)
    return order[np.unique(group[order], return_index=True)[1]][group]


def _ways(square: np.ndarray) -> list[np.ndarray]:
    return [np.rot90(side, turns) for side in (square, square[::-1]) for turns in range(4)]


@functools.cache
def _patterns() -> Float[np.ndarray, "products values"]:
    # A hash gives the same signs under every version of numpy, which its generators need not.
    noise = hashlib.shake_256(b"clvit").digest(_SIDE * _SIDE * 3 * _PATTERNS)
    signs = np.frombuffer(noise, np.uint8).reshape(_SIDE, _SIDE, 3, _PATTERNS) % 2 * 2.0 - 1
    # Different pictures often share their broad shapes, and compression spoils the finest ones and
    # most of the colour. What lies between tells copies best.
    frequency = np.hypot(*np.indices((_SIDE, _SIDE)))
    brightness = frequency / 8 * np.exp(-((frequency / 14) ** 2))
    colour = frequency / 8 * np.exp(-((frequency / 4) ** 2))
    weights = np.stack([brightness, colour, colour], axis=-1)[..., None]
    spectra = fft.idctn(signs * weights, axes=(0, 1), norm="ortho")
    to_ycbcr = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])
    patterns = np.einsum("hwcp,cr->hwrp", spectra, to_ycbcr) / _SIDE
    turned = np.einsum("thwrp->pthwr", _ways(patterns))
    return turned.reshape(_PATTERNS * _WAYS, -1).astype(np.float32)


@functools.cache
def _reorderings() -> Int[np.ndarray, "ways ways"]:
    """Returns where each way of turning a picture moves the 8 products of a pattern."""
    ways = _ways(np.arange(4).reshape(2, 2))
    places = {way.tobytes(): place for place, way in enumerate(ways)}
    return np.array([[places[_ways(way)[turn].tobytes()] for way in ways] for turn in range(_WAYS)])


def _products(prints: Fingerprints) -> Float[np.ndarray, "images patterns ways"]:
    return prints[:, :-3].astype(np.float32).reshape(-1, _PATTERNS, _WAYS)


def _size(products: Float[np.ndarray, "images patterns ways"]) -> Float[np.ndarray, " images"]:
    return np.sqrt(np.square(products).mean(axis=(1, 2)))


def _candidates(keys: Float[np.ndarray, "images patterns"]) -> Pairs:
    """Sorts the keys by their sides of random planes (Charikar, 2002), and pairs neighbours."""
    rng, found = np.random.default_rng(0), []
    for _ in range(_SORTS):
        sides = keys @ rng.standard_normal((_PATTERNS, 64), np.float32) > 0
        order = np.argsort(np.packbits(sides, axis=1).view(">u8")[:, 0], kind="stable")
        in_order = keys[order]
        for step in range(1, _NEIGHBOURS + 1):
            is_close = np.linalg.norm(in_order[step:] - in_order[:-step], axis=1) < 2 * _TOLERANCE
            found.append(np.stack([order[step:][is_close], order[:-step][is_close]], axis=1))
    codes = np.unique(np.sort(np.concatenate(found), axis=1) @ [len(keys), 1])
    return np.stack(np.divmod(codes, len(keys) or 1), axis=1)


def _keys(prints: Fingerprints) -> Float[np.ndarray, "images patterns"]:
    sums = _products(prints).sum(axis=2)
    # An even slope sums to nothing, and then only the rounding would be left to point the key.
    floor = _size(_products(prints))[:, None] * 4
    return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), floor)


def _match(first: Fingerprints, second: Fingerprints) -> np.ndarray:
    ours, theirs = _products(first), _products(second)
    gap = np.min([_size(ours - theirs[..., order]) for order in _reorderings()], axis=0)
    tint = np.abs(first[:, -3:] - second[:, -3:]).max(axis=1)
    return (gap < _TOLERANCE * np.minimum(_size(ours), _size(theirs))) & (tint < _COLOUR_TOLERANCE)
