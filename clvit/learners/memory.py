"""The class-balanced replay memory.

The state's "memory" entry stores the exemplars' pixels, so it does not need their files. Within a
shard, each class's exemplars are in herding order, so a smaller quota keeps the first ones.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int

import hc2d_jax
from clvit.data.examples import Examples, Indices, rank_in_class
from clvit.data.shared_images import SharedImages
from clvit.data.streams import Pool

Stored = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Memory:
    """A memory of `size` images in all, in `shards` parts that are each chosen on their own.

    With `per_class` it grows instead, by that many images for each class.
    """

    size: int
    shards: int
    per_class: int = 0

    def __bool__(self) -> bool:
        return bool(self.size or self.per_class)

    def quota(self, num_classes: int) -> int:
        """Returns how many exemplars a class may have in one shard."""
        return (self.per_class or self.size // num_classes) // self.shards

    def shard_size(self, class_sizes: Sequence[int]) -> int:
        """Returns how many exemplars one shard holds once it has seen classes of these sizes."""
        return sum(min(size, self.quota(len(class_sizes))) for size in class_sizes)

    def update(
        self,
        stored: Stored | None,
        new: Examples,
        features: Callable[[int], Float[np.ndarray, "examples features"]],
        tasks: int = 1,
    ) -> Stored:
        """Shrinks old classes' quotas, and adds exemplars of `new` by herding `features(shard)`.

        If a class already has exemplars, its new images get 1 / `tasks` of its quota.
        """
        everything = new if stored is None else Examples.joined([new, examples_of(stored)])
        quota = self.quota(len(np.unique(everything.labels)))
        shards = []
        for shard in range(self.shards):
            kept = {}
            if stored is not None:
                old = len(new) + stored["shards"][shard]
                labels = everything.labels[old]
                kept = {label: old[labels == label][:quota] for label in np.unique(labels)}
            rows = features(shard)
            for label in np.unique(new.labels):
                members = np.flatnonzero(new.labels == label)
                herded = members[hc2d_jax.herd(rows[members], quota)]
                kept[label] = _shared(kept.get(label, herded[:0]), herded, quota, tasks)
            shards.append(np.concatenate([*kept.values()]))
        return _store(everything, np.stack(shards))


def examples_of(stored: Stored) -> Examples:
    """Returns the stored images. An image that several shards chose appears once."""
    ends = np.cumsum(stored["shapes"].prod(axis=1))
    images = [
        flat.reshape(shape)
        for flat, shape in zip(np.split(stored["pixels"], ends[:-1]), stored["shapes"], strict=True)
    ]
    return Examples(SharedImages(images), stored["labels"])


def without(stored: Stored, labels: Int[np.ndarray, " classes"]) -> tuple[Stored | None, Examples]:
    """Takes the exemplars of some classes out. Returns the rest, if any, and those exemplars."""
    everything, shards = examples_of(stored), stored["shards"]
    is_taken = np.isin(everything.labels, labels)
    rest = shards[~is_taken[shards]].reshape(len(shards), -1)
    return _store(everything, rest) if rest.size else None, everything.take(
        np.flatnonzero(is_taken)
    )


def by_merit(stored: Stored) -> Stored:
    """Sorts each shard by rank within class, so a merged class keeps the best of each part."""
    shards = stored["shards"]
    ranks = [rank_in_class(stored["labels"][shard]) for shard in shards]
    return stored | {"shards": np.take_along_axis(shards, np.argsort(ranks, kind="stable"), 1)}


def mixed_pool(new: Examples, stored: Stored | None) -> Pool:
    """Returns a pool in which each shard has all of `new` and its own exemplars."""
    if stored is None:
        return Pool.of(new)
    shared = np.tile(np.arange(len(new)), (len(stored["shards"]), 1))
    return Pool(
        Examples.joined([new, examples_of(stored)]),
        np.hstack([shared, len(new) + stored["shards"]]),
    )


def balanced_pool(stored: Stored) -> Pool:
    """Returns the exemplars of all shards as one."""
    return Pool(examples_of(stored), stored["shards"].reshape(1, -1))


def pool_by_class(stored: Stored) -> Pool:
    """Returns the exemplars of all shards sorted by class, with the newest class last."""
    return Pool(examples_of(stored), stored["shards"].T.reshape(1, -1))


def _shared(old: Indices, new: Indices, quota: int, tasks: int) -> Indices:
    """Interleaves two rankings into one quota, so that every prefix has both in proportion."""
    new = new[: max(round(quota / tasks), quota - len(old))]
    old = old[: quota - len(new)]
    places = [(np.arange(len(part)) + 0.5) / max(len(part), 1) for part in (old, new)]
    return np.concatenate([old, new])[np.argsort(np.concatenate(places), kind="stable")]


def _store(examples: Examples, shards: Int[np.ndarray, "shards size"]) -> Stored:
    positions, places = np.unique(shards, return_inverse=True)
    images = [examples.read(position) for position in positions.tolist()]
    return {
        "pixels": np.concatenate([image.ravel() for image in images]),
        "shapes": np.array([image.shape for image in images]),
        "labels": examples.labels[positions],
        "shards": places.reshape(shards.shape),
    }
