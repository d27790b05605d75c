"""How E²-LoRA's tasks share one layer's ranks, of which there are as many as it has outputs.

A layer's `Ranks` hold "down" [inputs, ranks] and an orthogonal "up" [ranks, outputs], whose product
is all that the tasks added to its kernel. Each rank has an "energy", and an "owner": the place of a
task, from 1, or 0 if it is free. A task's ranks stand in the order of their energy.
"""

import numpy as np
from jaxtyping import Bool, Float

Ranks = dict[str, np.ndarray]
Kernel = Float[np.ndarray, "inputs outputs"]
_STEP = 1e-5  # The share of its energy that every task gives up grows in these steps.


def first(down: Kernel, up: Float[np.ndarray, "outputs outputs"]) -> Ranks:
    """Returns the first task's trained pair, on free ranks."""
    count = len(up)
    notes = {"owner": np.zeros(count, np.int32), "energy": np.zeros(count)}
    return {"down": down @ up, "up": np.eye(count, dtype=np.float32), **notes}


def filled(layer: Ranks, down: Kernel) -> Ranks:
    """Gives the free ranks a later task's trained factor."""
    return layer | {"down": np.where(is_free(layer)[None], down, layer["down"])}


def is_free(layer: Ranks) -> Bool[np.ndarray, " ranks"]:
    """Marks the ranks of the task under way."""
    return layer["owner"] == 0


def by_energy(layer: Ranks, covariance: Float[np.ndarray, "inputs inputs"], place: int) -> Ranks:
    """Turns the free ranks to the principal axes of their output, and gives them to the task.

    They turn within their own span, so their product stays, and `up` stays orthogonal.
    """
    layer, free = {name: leaf.copy() for name, leaf in layer.items()}, is_free(layer)
    variances, axes = np.linalg.eigh(covariance)
    root = (np.sqrt(variances.clip(0))[:, None] * axes.T).astype(np.float32)
    outputs = root @ layer["down"][:, free]
    _, deviations, turn = np.linalg.svd(outputs, full_matrices=len(outputs) < free.sum())
    layer["down"][:, free] = layer["down"][:, free] @ turn.T
    layer["up"][free] = turn @ layer["up"][free]
    layer["energy"][free] = np.pad(deviations.astype(float) ** 2, (0, len(turn) - len(deviations)))
    layer["owner"][free] = place
    return layer


def cut(layer: Ranks, place: int) -> tuple[Ranks, Kernel]:
    """Frees at least one rank in `place`, and returns what that does to the kernel too.

    Every earlier task keeps the fewest leading ranks that hold the same share of its energy.
    """
    owner, tails = layer["owner"], np.zeros(len(layer["owner"]))
    for task in np.unique(owner):
        tail = np.cumsum(layer["energy"][owner == task][::-1])[::-1]
        tails[owner == task] = tail / (tail[0] or 1)  # The share of this rank and all weaker ones.
    # A rank stays while its tail is at least the share that is given up.
    steps, most = np.floor(tails / _STEP), len(owner) * (place - 1) // place
    is_kept = steps > np.sort(steps)[::-1][most]
    change = -layer["down"][:, ~is_kept] @ layer["up"][~is_kept]
    kept = {name: layer[name] * is_kept for name in ("down", "owner", "energy")}
    return layer | kept, change
