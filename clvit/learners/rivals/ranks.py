"""Allocates a layer's ranks to E²-LoRA's tasks. A layer has as many ranks as outputs.

A layer's `Ranks` hold "down" [inputs, ranks] and an orthogonal "up" [ranks, outputs]. Their product
is everything that the tasks added to the kernel. Each rank has an "energy" and an "owner", which is
a task's position from 1, or 0 if it is free. A task's ranks are sorted by energy.
"""

import numpy as np
from jaxtyping import Bool, Float

Ranks = dict[str, np.ndarray]
Kernel = Float[np.ndarray, "inputs outputs"]
_STEP = 1e-5  # The fraction of energy that every task releases is a multiple of this.


def from_first_task(down: Kernel, up: Float[np.ndarray, "outputs outputs"]) -> Ranks:
    """Returns a layer's `Ranks` from the first task's trained factors, with all ranks free."""
    count = len(up)
    notes = {"owner": np.zeros(count, np.int32), "energy": np.zeros(count)}
    return {"down": down @ up, "up": np.eye(count, dtype=np.float32), **notes}


def with_trained_down(layer: Ranks, down: Kernel) -> Ranks:
    """Gives the free ranks a later task's trained factor."""
    return layer | {"down": np.where(is_free(layer)[None], down, layer["down"])}


def is_free(layer: Ranks) -> Bool[np.ndarray, " ranks"]:
    """Marks the free ranks, which the current task trains."""
    return layer["owner"] == 0


def by_energy(layer: Ranks, covariance: Float[np.ndarray, "inputs inputs"], position: int) -> Ranks:
    """Rotates the free ranks onto their output's principal axes, and assigns them to the task.

    The rotation stays within their span, so down @ up is unchanged and `up` stays orthogonal.
    """
    layer, free = {name: leaf.copy() for name, leaf in layer.items()}, is_free(layer)
    variances, axes = np.linalg.eigh(covariance)
    root = (np.sqrt(variances.clip(0))[:, None] * axes.T).astype(np.float32)
    outputs = root @ layer["down"][:, free]
    _, deviations, turn = np.linalg.svd(outputs, full_matrices=len(outputs) < free.sum())
    layer["down"][:, free] = layer["down"][:, free] @ turn.T
    layer["up"][free] = turn @ layer["up"][free]
    layer["energy"][free] = np.pad(deviations.astype(float) ** 2, (0, len(turn) - len(deviations)))
    layer["owner"][free] = position
    return layer


def release_ranks(layer: Ranks, position: int) -> tuple[Ranks, Kernel]:
    """Frees at least 1 / `position` of the ranks. Returns the layer and the change to its kernel.

    Every earlier task keeps the fewest leading ranks that hold the same share of its energy.
    """
    owner, tails = layer["owner"], np.zeros(len(layer["owner"]))
    for task in np.unique(owner):
        tail = np.cumsum(layer["energy"][owner == task][::-1])[::-1]
        tails[owner == task] = tail / (tail[0] or 1)  # Energy from this rank on.
    # A rank is kept if its tail holds more than the fraction of energy that is released.
    steps, most = np.floor(tails / _STEP), len(owner) * (position - 1) // position
    is_kept = steps > np.sort(steps)[::-1][most]
    change = -layer["down"][:, ~is_kept] @ layer["up"][~is_kept]
    kept = {name: layer[name] * is_kept for name in ("down", "owner", "energy")}
    return layer | kept, change
