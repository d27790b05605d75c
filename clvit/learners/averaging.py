"""Weight averaging: training continues from its own weights, and their average predicts.

Between tasks the state's "params" holds the average, and "unaveraged" the trained parameters as
training left them. Inside a task "params" holds those, and the average waits in "averaged".
"""

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from clvit.training.phase import State
from clvit.training.step import join_params, split_params


def moved_average(average: PyTree, newest: PyTree, count: float, floor: float) -> PyTree:
    """Returns average + (newest - average) * max(floor, 1 / count)."""
    share = np.float32(max(floor, 1 / count))
    return jax.tree.map(lambda old, new: old + share * (new - old), average, newest)


def swap_in_unaveraged(trains: tuple[str, ...], state: State) -> State:
    """Before a task: restores the "unaveraged" weights, and moves the average to "averaged"."""
    state = dict(state)
    average, rest = split_params(state["params"], trains)
    left = traverse_util.flatten_dict(state.pop("unaveraged", {}), sep="/")
    newest = {path: left.get(path, leaf) for path, leaf in average.items()}
    return state | {"params": join_params(newest, rest), "averaged": join_params(average, {})}


def update_average(trains: tuple[str, ...], count: float, floor: float, state: State) -> State:
    """After a task: updates the average, puts it in "params", and keeps "unaveraged" too."""
    state = dict(state)
    newest, rest = split_params(state["params"], trains)
    average = moved_average(split_params(state.pop("averaged"), trains)[0], newest, count, floor)
    return state | {"params": join_params(average, rest), "unaveraged": join_params(newest, {})}


def drop_unaveraged(state: State) -> State:
    """Drops the unaveraged weights, so that training continues from the average."""
    return {name: entry for name, entry in state.items() if name != "unaveraged"}
