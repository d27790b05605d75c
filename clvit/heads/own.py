"""A config's own head in a saved model, which never imports the file that defines that head."""

from collections.abc import Mapping
from typing import ClassVar, get_args

import numpy as np

from clvit.errors import UserError
from clvit.heads.base import Head, HeadParams, LinearHead, Operation, State


class SavedOwnHead(LinearHead):
    """Predicts with the linear layer that the config's own head ended as."""

    name = "own"
    cannot: ClassVar[Mapping[Operation, str]] = dict.fromkeys(
        get_args(Operation), "was defined in a config file, which a saved model does not run"
    )

    def fitted(self, state: State) -> HeadParams:
        if self.name not in state.get("heads", {}):
            raise UserError(
                f"This model's head, {self.config.head}, is not a linear layer, and its code is in "
                "a config file, which a saved model does not run. Its scores are in results.json.\n"
                "To get a model too, name a shipped head in `head` and yours in `other_heads`."
            )
        return state["heads"][self.name]


def is_head_class(value: object) -> bool:
    """Whether a config's value is a head itself, and not the name of one."""
    return isinstance(value, type) and issubclass(value, Head)


def with_linear_copy(head: Head, state: State) -> State:
    """Adds the arrays that `SavedOwnHead` reads, if `head` is a linear layer."""
    if type(head).logits is not LinearHead.logits:
        return state
    fitted = head.fitted(state)
    served = head.served(fitted, range(len(fitted["bias"])), 1)
    copy = {name: leaf.astype(np.float32) for name, leaf in served.items()}
    return state | {"heads": state.get("heads", {}) | {SavedOwnHead.name: copy}}
