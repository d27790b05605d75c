"""A task's own parameters train in a "slot" beside the model's, and are then copied in.

That way the earlier tasks' columns and tokens never meet the optimiser, and no shape changes.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import PyTree

from clvit.models.classifier import Count
from clvit.training.phase import State

PARAMETERS = "slot/*"


class Place(NamedTuple):
    """Where a leaf of the slot belongs: in the model's leaf at `path`, from `start` on.

    Without `columns` it takes the next rows. With it, it takes that many columns of the last axis,
    since a slot may have more columns than its task has classes.
    """

    path: str
    start: Count
    columns: Count | None = None


def opened(state: State, slot: PyTree) -> State:
    """Puts a task's fresh parameters beside the model's."""
    return state | {"params": state["params"] | {"slot": slot}}


def filled_in(params: PyTree, places: Mapping[str, Place]) -> PyTree:
    """Returns `params` with the slot's leaves, named by their paths in it, in their places."""
    flat = traverse_util.flatten_dict(params, sep="/")
    for name, (path, start, columns) in places.items():
        whole, own = jnp.asarray(flat[path]), flat[f"slot/{name}"]
        if columns is None:
            flat[path] = jax.lax.dynamic_update_slice_in_dim(whole, own, start, axis=0)
        else:
            steps = jnp.arange(own.shape[-1])
            indices = jnp.where(steps < columns, start + steps, whole.shape[-1])
            flat[path] = whole.at[..., indices].set(own, mode="drop")
    return traverse_util.unflatten_dict(flat, sep="/")


def closed(state: State, places: Mapping[str, Place]) -> State:
    """Copies the slot into the model for good, and removes it."""
    return state | {"params": jax.device_get(without(filled_in(state["params"], places)))}


def without(params: PyTree) -> PyTree:
    """Returns the model's own parameters."""
    return {name: part for name, part in params.items() if name != "slot"}


def head_columns(prefix: str, first: Count, count: Count) -> dict[str, Place]:
    """Returns the places of a linear layer at `prefix` in the slot, among the head's columns."""
    return {
        prefix + name: Place(f"head/linear/{name}", first, count) for name in ("kernel", "bias")
    }
