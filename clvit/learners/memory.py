"""The class-balanced replay memory.

The state's "memory" entry stores the exemplars' pixels, so it does not need their files. Within a
shard, each class's exemplars are in herding order, so a smaller quota keeps the first ones. Its
"arrays", if it has any, hold a row for each exemplar, and leave the memory with that exemplar.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

import hc2d_jax
from clvit.data.examples import Examples, Indices, rank_in_class
from clvit.data.shared_images import SharedImages
from clvit.data.streams import Batch, ExampleArrays, Pool, Shards
from clvit.errors import UserError

Stored = dict[str, Any]

# The fields that the feeds and the shipped teachers put in a batch.
_TAKEN_NAMES = {
    *("image", "label", "weight", "seed", "canvas", "shape", "view_seed", "teacher_logits"),
    *("other_label", "share", "partners", "mixup_seed"),
}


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
        features: Callable[[int], Float[np.ndarray, "examples features"]] | None,
        tasks: int = 1,
        arrays: Callable[[Examples], Batch] = lambda exemplars: {},
        seed: int = 0,
    ) -> Stored:
        """Shrinks old classes' quotas, and adds exemplars of `new` by herding `features(shard)`.

        Without `features` they are chosen at random, by `seed`. If a class already has exemplars,
        its new images get 1 / `tasks` of its quota. `arrays` gives the new exemplars' arrays.
        """
        everything = new if stored is None else Examples.joined([new, examples_of(stored)])
        quota = self.quota(len(np.unique(everything.labels)))
        shards, rng = [], np.random.default_rng(seed)
        for shard in range(self.shards):
            kept = {}
            if stored is not None:
                old = len(new) + stored["shards"][shard]
                labels = everything.labels[old]
                kept = {label: old[labels == label][:quota] for label in np.unique(labels)}
            rows = features(shard) if features else None
            for label in np.unique(new.labels):
                members = np.flatnonzero(new.labels == label)
                if rows is None:
                    ranked = rng.permutation(members)[:quota]
                else:
                    ranked = members[hc2d_jax.herd(rows[members], quota)]
                kept[label] = _shared(kept.get(label, ranked[:0]), ranked, quota, tasks)
            shards.append(np.concatenate([*kept.values()]))
        chosen = np.unique(shards)
        added, left = chosen[chosen < len(new)], chosen[chosen >= len(new)] - len(new)
        parts = [arrays(new.take(added))] if len(added) else []
        parts += [_arrays_at(stored, left)] if stored and len(left) else []
        return _store(everything, np.stack(shards), _joined(parts))


def check_names(names: Sequence[str]) -> None:
    """Refuses names of arrays or replay batches that would replace another field of a batch."""
    for name in names:
        if name in _TAKEN_NAMES or names.count(name) > 1 or not name.isidentifier():
            raise UserError(
                f"{name!r} cannot name an exemplar's array or a replay batch. Choose an identifier "
                "that no other field of a batch has."
            )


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
    left = _store(everything, rest, _arrays_at(stored, np.unique(rest))) if rest.size else None
    return left, everything.take(np.flatnonzero(is_taken))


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
        _example_arrays(stored, len(new)),
    )


def replay_pool(new: Examples, stored: Stored | None, names: Sequence[str]) -> Pool:
    """Returns a pool of `new` that also draws a batch of exemplars under each of `names`."""
    if stored is None:
        return Pool.of(new)
    replay = dict.fromkeys(names, len(new) + stored["shards"])
    return dataclasses.replace(mixed_pool(new, stored), shards=Pool.of(new).shards, replay=replay)


def balanced_pool(stored: Stored) -> Pool:
    """Returns the exemplars of all shards as one."""
    return Pool(examples_of(stored), stored["shards"].reshape(1, -1), _example_arrays(stored))


def pool_by_class(stored: Stored) -> Pool:
    """Returns the exemplars of all shards sorted by class, with the newest class last."""
    return Pool(examples_of(stored), stored["shards"].T.reshape(1, -1), _example_arrays(stored))


def _example_arrays(stored: Stored, new: int = 0) -> ExampleArrays | None:
    """Returns the arrays for a pool of `new` images and then the exemplars. The former get 0."""
    if "arrays" not in stored:
        return None
    by_name = {name: np.insert(leaf, 0, 0, axis=0) for name, leaf in stored["arrays"].items()}
    return ExampleArrays(by_name, np.arange(1 - new, 1 + len(stored["labels"])).clip(min=0))


def _arrays_at(stored: Stored, positions: Indices) -> Batch:
    return {name: leaf[positions] for name, leaf in stored.get("arrays", {}).items()}


def _joined(parts: Sequence[Batch]) -> Batch:
    """Concatenates rows. Narrower ones are padded with 0, since `learn` widens the head."""
    if any(part.keys() != parts[0].keys() for part in parts):
        raise UserError(
            f"The stored exemplars have the arrays {sorted(parts[-1])}, but exemplar_arrays now "
            f"returns {sorted(parts[0])}. Return the same names in every task."
        )
    joined = {}
    for name in parts[0]:
        leaves = [part[name] for part in parts]
        widest = np.max([leaf.shape for leaf in leaves], axis=0)
        gaps = [[(0, 0), *((0, gap) for gap in (widest - leaf.shape)[1:])] for leaf in leaves]
        joined[name] = np.concatenate([*map(np.pad, leaves, gaps)])
    return joined


def _shared(old: Indices, new: Indices, quota: int, tasks: int) -> Indices:
    """Interleaves two rankings into one quota, so that every prefix has both in proportion."""
    new = new[: max(round(quota / tasks), quota - len(old))]
    old = old[: quota - len(new)]
    places = [(np.arange(len(part)) + 0.5) / max(len(part), 1) for part in (old, new)]
    return np.concatenate([old, new])[np.argsort(np.concatenate(places), kind="stable")]


def _store(examples: Examples, shards: Shards, arrays: Batch) -> Stored:
    """Keeps the examples that `shards` name. `arrays` has their rows, by ascending position."""
    positions, places = np.unique(shards, return_inverse=True)
    images = [examples.read(position) for position in positions.tolist()]
    return {
        "pixels": np.concatenate([image.ravel() for image in images]),
        "shapes": np.array([image.shape for image in images]),
        "labels": examples.labels[positions],
        "shards": places.reshape(shards.shape),
    } | ({"arrays": arrays} if arrays else {})
