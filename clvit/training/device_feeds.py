"""A phase's batches under `augment.on_device`: the host decodes, and the devices do the rest.

A pool that fits in device memory is `Resident`: it is uploaded once, and the devices make the
batches of many steps in one call. A `DeviceFeed` streams larger pools. Both give the same batches.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from clvit.data import draws, threads
from clvit.data.augment import canvases, on_device
from clvit.data.augment.transforms import Transform
from clvit.data.draws import Order, Words
from clvit.data.examples import Examples
from clvit.data.streams import Batch
from clvit.training import devices
from clvit.training.feeds import Feed

log = logging.getLogger(__name__)

# A block is the batches of consecutive steps. Its size bounds the augmentation's memory.
_BLOCK_BYTES = 48 * 2**20
_MOST_STEPS_IN_BLOCK = 128


@dataclasses.dataclass(frozen=True)
class DeviceFeed(Feed):
    """Makes this host's part of any step's batch, as decoded images that are not yet augmented."""

    @property
    def order(self) -> Order:
        return Order.of(self.sampling, self.pool, self.seed)

    @property
    def finish(self) -> "Finish":
        return Finish(self.transform, self.sampling.mixup, tuple(self.pool.replay))

    def _draw(self, step: int) -> Batch:
        places = np.array(self.share.places, np.uint32)
        steps = np.full_like(places, step)
        return _drawn(self.order, self.pool.shards, self._rows, steps, places, self.sampling.mixup)

    def on_devices(self, batch: Batch) -> Batch:
        return devices.parallel(self.finish)(devices.shard(batch))

    def _rows(self, positions: Words, seeds: Words) -> Batch:
        examples = self.pool.examples
        if self.table is None:
            rows = canvases.load(examples, positions, self.transform.size)
        else:
            rows = {"label": examples.labels[positions]}
        rows |= self.pool.arrays_at(positions)
        return rows | _of_views(self.table, self.view_seeds, positions, seeds)


@dataclasses.dataclass(frozen=True)
class Finish:
    """The program that augments and mixes a batch. Cached frozen-pass results pass unchanged.

    Equal instances share one compiled program, as do those of `_Sample`.
    """

    transform: Transform
    mixup: float
    replay: tuple[str, ...] = ()  # The names of the replay batches inside a batch.

    def __call__(self, drawn: Batch) -> Batch:
        return self._one(drawn) | {name: self._one(drawn[name]) for name in self.replay}

    def _one(self, drawn: Batch) -> Batch:
        if "canvas" not in drawn:
            return drawn
        augment = on_device.Augment(self.transform)
        batch = augment(drawn)
        if not self.mixup:
            return batch
        keys = jax.vmap(jax.random.key)(~batch.pop("mixup_seed"))
        shares = jax.vmap(lambda key: jax.random.beta(key, self.mixup, self.mixup))(keys)
        partners = augment(batch.pop("partners"))
        return on_device.mixed(batch, partners, shares)


@dataclasses.dataclass(frozen=True)
class _Sample:
    """The program that makes a block from a resident pool."""

    finish: Finish
    length: int

    def __call__(self, pool: PyTree, places: Array, first_step: Array) -> Batch:
        def read(positions: Array, seeds: Array) -> Batch:
            rows = jax.tree.map(lambda leaf: leaf[positions], pool["rows"])
            rows |= pool["arrays"].at(positions) if pool["arrays"] else {}
            return rows | _of_views(pool["table"], pool["view_seeds"], positions, seeds)

        steps = first_step + jnp.arange(self.length, dtype=jnp.uint32).repeat(len(places))
        places = jnp.tile(places, self.length)
        drawn, *replayed = (
            _drawn(order, shards, read, steps, places, self.finish.mixup)
            for order, shards in pool["draws"]
        )
        drawn |= dict(zip(self.finish.replay, replayed, strict=True))
        return jax.tree.map(
            lambda leaf: leaf.reshape(self.length, -1, *leaf.shape[1:]), self.finish(drawn)
        )


@dataclasses.dataclass(frozen=True)
class Resident:
    """A pool on the devices.

    Attributes:
        length: The number of steps in a block.
        nbytes: The pool's size on each device.
    """

    length: int
    nbytes: int
    _sample: Callable[..., Batch]

    def block(self, first_step: int) -> Batch:
        """Returns the batches from that step on, as [devices, length, examples, ...]."""
        return self._sample(devices.replicate(np.uint32(first_step)))


@dataclasses.dataclass
class Uploads:
    """Puts pools on the devices, and keeps the last one's images there for the next phase."""

    most_bytes: float
    _digests: list[bytes] = dataclasses.field(default_factory=list)
    _images: Batch | None = None

    @classmethod
    def within(cls, fraction: float) -> "Uploads":
        """Allows that fraction of a device's memory. All hosts must call it together."""
        megabytes = devices.from_all_hosts(np.array([devices.memory_bytes() >> 20]))
        return cls(fraction * int(megabytes.min()) * 2**20)

    def resident(self, feed: DeviceFeed) -> Resident | None:
        """Returns the feed's pool on the devices, or None if it takes more than `most_bytes`."""
        examples, size = feed.pool.examples, feed.transform.size
        feeds = [feed, *feed.replay_feeds().values()]
        pool: PyTree = {
            "rows": {"label": _padded(examples.labels, axis=0)},
            "draws": [(one.order, _padded(one.pool.shards)) for one in feeds],
            "arrays": jax.tree.map(functools.partial(_padded, axis=0), feed.pool.arrays),
            **jax.tree.map(_padded, {"table": feed.table, "view_seeds": feed.view_seeds}),
        }
        images = self._uploaded(examples, size) if feed.table is None else {}
        if images is None or devices.nbytes([pool["table"], pool["arrays"]]) > self.most_bytes:
            return None
        pool = devices.replicate(pool)
        pool["rows"] |= images
        row_bytes = devices.nbytes(feed.pool.arrays_at(np.zeros(1, int))) + max(
            sum(leaf[0, 0].nbytes for leaf in (feed.table or {}).values()),
            3 * max(size, images["canvas"].shape[2]) ** 2 if images else 0,
        )
        places = devices.shard({"places": np.array(feed.share.places, np.uint32)})["places"]
        step_bytes = len(feeds) * places.shape[1] * row_bytes
        length = int(np.clip(_BLOCK_BYTES // step_bytes, 1, _MOST_STEPS_IN_BLOCK))
        program = devices.parallel(_Sample(feed.finish, length))
        sample = functools.partial(program, pool, places)
        return Resident(length, devices.nbytes(pool) // len(places), sample)

    def _uploaded(self, examples: Examples, size: int) -> Batch | None:
        if self.most_bytes and (digests := examples.digests()) != self._digests:
            self._digests, self._images = digests, None  # Free the previous pool's memory first.
            self._images = devices.replicate(_decoded(examples, size, self.most_bytes))
        return self._images


def _decoded(examples: Examples, size: int, most_bytes: float) -> Batch | None:
    """Returns all images on the smallest canvas that holds each, unless that exceeds the limit."""
    capacity, largest = _capacity(len(examples)), canvases.largest_side(size)
    images, side = [], 0

    def read(position: int) -> np.ndarray:
        return canvases.shrunk(examples.read(position), largest)

    for _, image in threads.ahead(read, range(len(examples)), 4 * threads.cores()):
        images.append(image)
        side = max(side, *image.shape[:2])
        if 3 * capacity * side**2 > most_bytes:
            log.info("The task's images exceed data.device_memory_fraction, so they are streamed.")
            return None
    rows = canvases.stacked(images, side, capacity)
    return {"canvas": rows["canvas"]} if (rows["shape"] == side).all() else rows


def _drawn(
    order: Order,
    shards: Words,
    read: Callable[[Words, Words], Batch],
    steps: Words,
    places: Words,
    mixup: float,
) -> Batch:
    """Draws the examples at those places of those steps, on the host or on a device."""

    def examples(rows: Words) -> Batch:
        shard, index, seeds = draws.draw(order, steps, rows)
        # Drop-path is drawn anew each time that a fixed view comes up.
        return read(shards[shard, index], seeds) | {"seed": seeds}

    rows = places % order.examples
    batch = examples(rows) | {"weight": (places < order.examples).astype(np.float32)}
    if mixup:
        batch["partners"] = examples(draws.partners(order, rows))
        # All rows of a shard use one mixup weight, so they take the seed of the shard's first row.
        batch["mixup_seed"] = draws.draw(order, steps, rows % order.num_shards)[2]
    return batch


def _of_views(table: Batch | None, view_seeds: Words, positions: Words, seeds: Words) -> Batch:
    """Picks a fixed view by each seed. Returns its cached results, or else its "view_seed"."""
    if view_seeds is None:
        return {"view_seed": seeds}
    chosen = seeds % len(view_seeds), positions
    return jax.tree.map(lambda leaf: leaf[chosen], table or {"view_seed": view_seeds})


def _capacity(count: int) -> int:
    """Rounds up by at most a quarter, so that pools of similar sizes share a compiled program."""
    unit = 1 << max(0, count.bit_length() - 3)
    return unit * math.ceil(count / unit)


def _padded(array: np.ndarray, axis: int = 1) -> np.ndarray:
    widths = [(0, _capacity(n) - n if index == axis else 0) for index, n in enumerate(array.shape)]
    return np.pad(array, widths)
