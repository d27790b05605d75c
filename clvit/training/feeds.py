"""A phase's batches: freshly augmented, or drawn from a fixed number of views of each image."""

import dataclasses
import logging

import jax
import numpy as np
from jaxtyping import PyTree, UInt32

from clvit.data import streams
from clvit.data.streams import Batch, Pool, Sampling, seed_for
from clvit.data.transforms import Transform
from clvit.training import devices
from clvit.training.phase import FrozenPass

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Feed:
    """Makes the batch of any step of a phase.

    Attributes:
        pool: The data.
        sampling: The order.
        transform: The augmentation.
        seed: The phase's seed.
        view_seeds: The seed of each fixed view of each example, or None to augment afresh.
        table: The frozen pass's results for every view, as [views, examples, ...]. If it is given,
            batches hold those results and no image is read.
    """

    pool: Pool
    sampling: Sampling
    transform: Transform
    seed: int
    view_seeds: UInt32[np.ndarray, "views examples"] | None = None
    table: Batch | None = None

    def __call__(self, step: int) -> Batch:
        if not (mixup := self.sampling.mixup):
            return self._unmixed(step)
        rng = np.random.default_rng(seed_for(self.seed, step, "mixup"))
        return streams.mixed(self._unmixed(step), rng.beta(mixup, mixup, len(self.pool.shards)))

    def _unmixed(self, step: int) -> Batch:
        examples = self.pool.examples
        positions = self.sampling.positions(self.pool, self.seed, step)
        seeds = streams.example_seeds(seed_for(self.seed, step), len(positions))
        if self.view_seeds is None:
            return streams.load_batch(examples, positions, self.transform, seeds)
        chosen = seeds % len(self.view_seeds), positions
        if self.table is None:
            batch = streams.load_batch(examples, positions, self.transform, self.view_seeds[chosen])
        else:
            batch = jax.tree.map(lambda leaf: leaf[chosen], self.table)
            batch |= {"label": examples.labels[positions], "weight": np.ones(len(positions), "f4")}
        return batch | {"seed": seeds}  # Drop-path is drawn anew each time that a view comes up.


def tabulate(
    feed: Feed, frozen_pass: FrozenPass, params: PyTree, context: PyTree, megabytes: float
) -> Batch | None:
    """Runs the frozen pass on every view, or returns None if the results exceed `megabytes`."""
    assert feed.view_seeds is not None
    examples, batch_size = feed.pool.examples, feed.sampling.batch_size
    table: Batch | None = None
    for view, seeds in enumerate(feed.view_seeds):
        batches = streams.in_order(examples, feed.transform, batch_size, seeds, augment=True)
        results = devices.map_batches(frozen_pass.apply, (params, context), batches, batch_size)
        for index, result in enumerate(results):
            if table is None:
                needed = (
                    feed.view_seeds.size * sum(leaf[0].nbytes for leaf in result.values()) / 2**20
                )
                if needed > megabytes:
                    log.info(
                        "Keeping the tokens of %d views would take %.0f MB, above "
                        "data.token_cache_mb, so they are computed at each step.",
                        frozen_pass.views,
                        needed,
                    )
                    return None
                table = {
                    name: np.empty(feed.view_seeds.shape + leaf.shape[1:], leaf.dtype)
                    for name, leaf in result.items()
                }
            for name, leaf in result.items():
                table[name][view, index * batch_size : (index + 1) * batch_size] = leaf
    return table
