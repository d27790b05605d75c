"""Chooses each step's examples and their seeds under `augment.on_device`.

It uses only stateless integer arithmetic, so JAX on a device and NumPy on the host agree.
"""

from typing import Any, NamedTuple

import numpy as np

from clvit.data.streams import Pool, Sampling

# A NumPy or JAX uint32 array: a scalar in an `Order`, and elsewhere one value for each batch row.
Words = Any

_ROUNDS = 24  # Two positions stay together through a shuffle with probability 2**-24.


class Order(NamedTuple):
    """A phase's `Sampling` as scalars, so that one compiled program serves every phase.

    Attributes:
        seed: The phase's seed.
        steps_per_epoch: As in `Sampling`.
        batch_size: As in `Sampling`.
        examples: The real examples in a batch. Fewer than `batch_size` only if the epoch is.
        repeats: As in `Sampling`.
        shuffle: 1 or 0.
        num_shards: The number of shards in the pool.
        shard_size: The number of examples in each shard.
    """

    seed: Words
    steps_per_epoch: Words
    batch_size: Words
    examples: Words
    repeats: Words
    shuffle: Words
    num_shards: Words
    shard_size: Words

    @classmethod
    def of(cls, sampling: Sampling, pool: Pool, seed: int) -> "Order":
        examples = min(sampling.batch_size, sampling.epoch_size)
        own = sampling.steps_per_epoch, sampling.batch_size, examples, sampling.repeats
        return cls(*map(np.uint32, (seed % 2**32, *own, sampling.shuffle, *pool.shards.shape)))


def draw(order: Order, steps: Words, rows: Words) -> tuple[Words, Words, Words]:
    """Returns the shard, the index in the shard and the seed for each (step, row) pair."""
    epochs, steps_in_epoch = divmod(steps, order.steps_per_epoch)
    places = steps_in_epoch * order.batch_size + rows
    indices = places // order.repeats % order.shard_size
    moved = shuffled(indices, order.shard_size, _hash(_hash(epochs) ^ order.seed))
    indices = order.shuffle * moved + (1 - order.shuffle) * indices
    seeds = _hash(_hash(_hash(steps) ^ ~order.seed) ^ rows)
    return places % order.num_shards, indices, seeds


def partners(order: Order, rows: Words) -> Words:
    """Returns each row's mixup partner. A shard's rows are paired with the same rows reversed."""
    shard = rows % order.num_shards
    last = shard + (order.examples - 1 - shard) // order.num_shards * order.num_shards
    return last + shard - rows


def shuffled(indices: Words, size: Words, keys: Words) -> Words:
    """Returns each index's image under a random permutation of `range(size)`, in O(1) memory.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012).
    """
    for _ in range(_ROUNDS):
        keys = _hash(keys)
        others = (keys % size + size - indices) % size
        swaps = _hash(keys ^ indices.clip(min=others)) & 1
        indices = swaps * others + (1 - swaps) * indices
    return indices


def _hash(words: Words) -> Words:
    """MurmurHash3's finaliser, after an increment that keeps 0 from mapping to itself."""
    words = words + np.uint32(0x9E3779B9)
    words = (words ^ words >> 16) * np.uint32(0x85EBCA6B)
    words = (words ^ words >> 13) * np.uint32(0xC2B2AE35)
    return words ^ words >> 16
