"""Edits the parameters between phases: the last layer, and the "slot" that a task trains in.

A task's new parameters train in a temporary slot, and are then copied into the model. The optimiser
therefore never sees earlier tasks' columns or tokens, and no shape changes.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from clvit.models.classifier import Count
from clvit.training.phase import State

PARAMETERS = "slot/*"


class Place(NamedTuple):
    """The destination of a slot's leaf: the model's leaf at `path`, from index `start` on.

    If `columns` is None, the leaf is copied along the first axis. Otherwise its first `columns` are
    copied along the last axis, since a slot may have more columns than its task has classes.
    """

    path: str
    start: Count
    columns: Count | None = None


def opened(state: State, slot: PyTree) -> State:
    """Puts a task's fresh parameters beside the model's."""
    return state | {"params": state["params"] | {"slot": slot}}


def filled_in(params: PyTree, places: Mapping[str, Place]) -> PyTree:
    """Returns `params` with the slot's leaves copied to `places`, which is keyed by slot path."""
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
    """Returns `params` without the slot."""
    return {name: part for name, part in params.items() if name != "slot"}


def head_columns(prefix: str, first: Count, count: Count) -> dict[str, Place]:
    """Returns the places of a linear layer at `prefix` in the slot, among the head's columns."""
    return {
        prefix + name: Place(f"head/linear/{name}", first, count) for name in ("kernel", "bias")
    }


def with_linear(state: State, **leaves: np.ndarray) -> State:
    """Returns the state with a new `kernel`, [width, classes], or `bias` in the last layer."""
    params, head = state["params"], state["params"]["head"]
    linear = head["linear"] | {name: leaf.astype(np.float32) for name, leaf in leaves.items()}
    return state | {"params": params | {"head": head | {"linear": linear}}}


def zeroed(columns: range, state: State) -> State:
    """Sets those classes' weights and biases to zero."""
    linear = {name: np.array(leaf) for name, leaf in state["params"]["head"]["linear"].items()}
    for leaf in linear.values():
        leaf[..., columns] = 0
    return with_linear(state, **linear)
