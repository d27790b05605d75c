"""Batches as pure functions of a seed and a step, so that any step can be made again."""

import contextlib
import dataclasses
import functools
import math
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import grain
import numpy as np
from jaxtyping import Float, Int, UInt32

from clvit.data.augment import canvases
from clvit.data.augment.transforms import Transform
from clvit.data.examples import Batch, Examples, Indices
from clvit.data.threads import cores

Seeds = UInt32[np.ndarray, " examples"]
Shards = Int[np.ndarray, "shards size"]


def seed_for(*parts: int | str) -> int:
    """Derives an independent seed from a path such as (run's seed, task, phase, step)."""
    words = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in parts]
    # SeedSequence pads with zeros, so without the length (1,) and (1, 0) would be one seed.
    return int(np.random.SeedSequence([len(words), *words]).generate_state(1, np.uint64)[0])


def example_seeds(seed: int, count: int) -> Seeds:
    """Returns a seed for each of `count` examples."""
    return np.random.default_rng(seed).integers(2**32, size=count, dtype=np.uint32)


class ExampleArrays(NamedTuple):
    """Arrays that a batch carries for each of its examples, such as stored logits.

    Attributes:
        by_name: The arrays. Examples may share a row, as all those that have only zeros do.
        rows: Each example's row in them.
    """

    by_name: Batch
    rows: Any

    def at(self, positions: Any) -> Batch:
        """Returns the fields of the examples at `positions`, on the host or on a device."""
        return {name: leaf[self.rows[positions]] for name, leaf in self.by_name.items()}


@dataclasses.dataclass(frozen=True)
class Pool:
    """The examples that a training phase samples from.

    Attributes:
        examples: Every example that it may draw.
        shards: Positions in `examples`, one row for each shard. A batch takes its examples from the
            shards in turn, and all shards are shuffled alike. This is DyTox's distributed memory,
            except that the number of shards does not depend on the devices.
        arrays: Further fields of each example.
        replay: The shards of each replay batch, by name. Every step draws that batch too, with as
            many rows as its own and the same augmentation, and holds it under that name.
    """

    examples: Examples
    shards: Shards
    arrays: ExampleArrays | None = None
    replay: Mapping[str, Shards] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, examples: Examples) -> "Pool":
        """Returns a pool with a single shard."""
        return cls(examples, np.arange(len(examples))[None])

    def arrays_at(self, positions: Indices) -> Batch:
        """Returns the `arrays` of the examples at `positions`."""
        return self.arrays.at(positions) if self.arrays else {}


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How a phase samples. Each epoch is shuffled anew, and wraps around to fill its last batch.

    Attributes:
        epochs: The number of epochs.
        epoch_size: The number of examples in one.
        batch_size: The global batch size. A smaller epoch is one short batch.
        repeats: How many times in a row each example is drawn (repeated augmentation). An epoch
            keeps its length, so it sees that many times fewer distinct examples.
        mixup: If not 0, batches are `mixed` with shares drawn from Beta(mixup, mixup).
        shuffle: If false, every epoch reads the pool in its stored order.
    """

    epochs: int
    epoch_size: int
    batch_size: int
    repeats: int = 1
    mixup: float = 0.0
    shuffle: bool = True

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.epoch_size / self.batch_size)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def for_replay(self) -> "Sampling":
        """Returns the sampling of a replay batch: a fresh uniform draw at each of these steps.

        It has the rows of the step's own batch, so both are padded and weighted alike.
        """
        rows = min(self.batch_size, self.epoch_size)
        return Sampling(self.steps, rows, self.batch_size, mixup=self.mixup)

    def positions(self, pool: Pool, seed: int, step: int) -> Indices:
        """Returns the positions in `pool.examples` that make up the batch of `step`."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        num_shards, size = pool.shards.shape
        places = step_in_epoch * self.batch_size + np.arange(min(self.batch_size, self.epoch_size))
        order = np.arange(size)
        if self.shuffle:
            order = _permutation(seed_for(seed, "order", epoch), size)
        return pool.shards[places % num_shards, order[places // self.repeats % size]]


@functools.lru_cache(maxsize=8)  # Replay batches must not evict the epoch's own order.
def _permutation(seed: int, size: int) -> Indices:
    return np.random.default_rng(seed).permutation(size)


@dataclasses.dataclass(frozen=True)
class Share:
    """The rows (`places`) of each batch that one host loads, after padding for the devices."""

    batch_size: int
    places: range

    def rows(self, size: int) -> tuple[Indices, Float[np.ndarray, " examples"]]:
        """Returns the example index and weight of each of this host's rows. Padding weighs 0."""
        places = np.array(self.places)
        return places % size, (places < size).astype(np.float32)


def load_batch(
    examples: Examples, positions: Indices, transform: Transform, seeds: Seeds | None = None
) -> Batch:
    """Reads the examples at `positions`, and augments them if each is given a seed."""
    images = map(examples.read, positions.tolist())
    if seeds is None:
        views = [*map(transform.plain, images)]
    else:
        views = [*map(transform.augmented, images, seeds.tolist())]
    return {"image": np.stack(views), "label": examples.labels[positions]}


def mixup_partners(size: int, shards: int) -> Indices:
    """Returns each row's mixup partner. A shard's rows are paired with the same rows reversed."""
    partners = np.arange(size)
    for shard in range(shards):
        partners[shard::shards] = partners[shard::shards][::-1].copy()
    return partners


def mixed(
    batch: Batch, rows: Indices, partners: Indices, share: Float[np.ndarray, " examples"]
) -> Batch:
    """Mixup: returns `share` * images[`rows`] + (1 - `share`) * images[`partners`]."""
    images, labels, share = batch["image"], batch["label"], share.astype(np.float32)
    own = share[:, None, None, None]
    blend = np.rint(own * images[rows] + (1 - own) * images[partners]).astype(np.uint8)
    others = {name: leaf[rows] for name, leaf in batch.items() if name != "image"}
    return others | {"image": blend, "other_label": labels[partners], "share": share}


def in_order(
    examples: Examples,
    transform: Transform,
    share: Share,
    seeds: Seeds | None = None,
    augment: bool = False,
) -> Iterator[Batch]:
    """Yields this host's rows of each batch, in one pass over the examples.

    If the devices are to augment, a batch holds canvases, for `on_device.Augment`.
    """

    def load(start: int) -> Batch:
        rows, weight = share.rows(min(share.batch_size, len(examples) - start))
        own = None if seeds is None else seeds[start + rows]
        if augment and transform.on_device:
            batch = canvases.load(examples, start + rows, transform.size) | {"view_seed": own}
        else:
            batch = load_batch(examples, start + rows, transform, own if augment else None)
        return batch | {"weight": weight} | ({} if own is None else {"seed": own})

    return prefetched(load, range(0, len(examples), share.batch_size))


def prefetched(
    load: Callable[[int], Batch], keys: range, workers: int = 0, shared_memory: bool = True
) -> Iterator[Batch]:
    """Yields `load(key)` in order, made ahead by threads or by `workers` processes."""
    # Pillow frees the GIL only for part of its work, so many threads just get in each other's way.
    threads = 1 if workers else min(8, max(1, cores() // 4))
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads + 3)
    batches = grain.MapDataset.source(keys).map(load).to_iter_dataset(options)
    if not shared_memory:
        pipes = grain.experimental.DatasetOptions(min_shm_size=sys.maxsize)
        batches = grain.experimental.WithOptionsIterDataset(batches, pipes)
    if workers:
        batches = batches.mp_prefetch(
            grain.MultiprocessingOptions(num_workers=workers), _leave_the_process_group
        )
    with contextlib.closing(iter(batches)) as iterator:
        yield from iterator


def _leave_the_process_group(index: int, count: int) -> None:
    """Ctrl-C goes to the whole group, and the run needs its workers until it has saved."""
    os.setpgrp()
