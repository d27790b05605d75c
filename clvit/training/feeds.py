"""A phase's batches: freshly augmented, or drawn from a fixed number of views of each image."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Self

import jax
import numpy as np
from jaxtyping import PyTree, UInt32

from clvit.data import streams
from clvit.data.augment.on_device import Augment
from clvit.data.augment.transforms import Transform
from clvit.data.examples import Examples, Indices
from clvit.data.streams import Batch, Pool, Sampling, Seeds, Share, seed_for
from clvit.training import devices
from clvit.training.phase import FrozenPass

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Feed:
    """Makes this host's share of the batch of any step of a phase.

    Attributes:
        pool: The data.
        sampling: The order.
        share: The rows of a batch that this host loads.
        transform: The augmentation.
        seed: The phase's seed.
        view_seeds: The seed of each fixed view of each example, or None to augment afresh.
        table: The frozen pass's results for every view, as [views, examples, ...]. If it is given,
            batches hold those results and no image is read.
    """

    pool: Pool
    sampling: Sampling
    share: Share
    transform: Transform
    seed: int
    view_seeds: UInt32[np.ndarray, "views examples"] | None = None
    table: Batch | None = None

    def __call__(self, step: int) -> Batch:
        return self._draw(step) | {name: feed(step) for name, feed in self.replay_feeds().items()}

    def replay_feeds(self) -> dict[str, Self]:
        """Returns the feed of each of the pool's replay batches."""
        return {
            name: dataclasses.replace(
                self,
                pool=dataclasses.replace(self.pool, shards=shards, replay={}),
                sampling=self.sampling.for_replay(),
                seed=seed_for(self.seed, "replay", name),
            )
            for name, shards in self.pool.replay.items()
        }

    def on_devices(self, batch: Batch) -> Batch:
        """Splits one of the feed's batches among the devices."""
        return devices.shard(batch)

    def _draw(self, step: int) -> Batch:
        positions = self.sampling.positions(self.pool, self.seed, step)
        seeds = streams.example_seeds(seed_for(self.seed, step), len(positions))
        rows, weight = self.share.rows(len(positions))
        # Drop-path is drawn anew each time that a fixed view comes up.
        own = {"weight": weight, "seed": seeds[rows]}
        if not (mixup := self.sampling.mixup):
            return self._load(positions[rows], seeds[rows]) | own
        shards = len(self.pool.shards)
        shares = np.random.default_rng(seed_for(self.seed, step, "mixup")).beta(
            mixup, mixup, shards
        )
        partners = streams.mixup_partners(len(positions), shards)[rows]
        needed, places = np.unique([rows, partners], return_inverse=True)
        loaded = self._load(positions[needed], seeds[needed])
        return streams.mixed(loaded, places[0], places[1], shares[rows % shards]) | own

    def _load(self, positions: Indices, seeds: Seeds) -> Batch:
        return self._views(positions, seeds) | self.pool.arrays_at(positions)

    def _views(self, positions: Indices, seeds: Seeds) -> Batch:
        examples = self.pool.examples
        if self.view_seeds is None:
            return streams.load_batch(examples, positions, self.transform, seeds)
        chosen = seeds % len(self.view_seeds), positions
        if self.table is None:
            return streams.load_batch(examples, positions, self.transform, self.view_seeds[chosen])
        results = jax.tree.map(lambda leaf: leaf[chosen], self.table)
        return results | {"label": examples.labels[positions]}


def in_order(
    examples: Examples,
    transform: Transform,
    share: Share,
    seeds: Seeds | None = None,
    augment: bool = False,
) -> Iterator[Batch]:
    """Yields every example once, in batches that are on the devices."""
    batches = map(devices.shard, streams.in_order(examples, transform, share, seeds, augment))
    if augment and transform.on_device:
        return map(devices.parallel(Augment(transform)), batches)
    return batches


def tabulate(
    feed: Feed,
    frozen_pass: FrozenPass,
    arguments: tuple[PyTree, PyTree],
    share: Share,
    megabytes: float,
) -> Batch | None:
    """Runs the frozen pass on every view, or returns None if the results exceed `megabytes`."""
    assert feed.view_seeds is not None
    table: Batch = {}
    for view, seeds in enumerate(feed.view_seeds):
        batches = in_order(feed.pool.examples, feed.transform, share, seeds, augment=True)
        for index, result in enumerate(devices.map_batches(frozen_pass.apply, arguments, batches)):
            needed = feed.view_seeds.size * sum(leaf[0].nbytes for leaf in result.values()) / 2**20
            if needed > megabytes:
                log.info(
                    "Keeping the tokens of %d views would take %.0f MB, above "
                    "data.token_cache_mb, so they are computed at each step.",
                    frozen_pass.views,
                    needed,
                )
                return None
            start = index * share.batch_size
            for name, leaf in result.items():
                if name not in table:
                    table[name] = np.empty(feed.view_seeds.shape + leaf.shape[1:], leaf.dtype)
                table[name][view, start : start + len(leaf)] = leaf
    return table
