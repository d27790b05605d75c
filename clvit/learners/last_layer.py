"""Changes the network's last layer between phases."""

import numpy as np

from clvit.training.phase import State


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
