"""The network's own last layer: the columns of all tasks, as training left them."""

from collections.abc import Mapping
from typing import ClassVar, get_args

import numpy as np

from clvit.heads.base import HeadParams, LinearHead, Operation, State
from clvit.heads.statistics import Features


class Concatenated(LinearHead):
    """Predicts with the trained last layer, and keeps no statistics."""

    name = "concatenated"
    cannot: ClassVar[Mapping[Operation, str]] = dict.fromkeys(
        get_args(Operation), "keeps no class statistics, and changes only by training"
    )

    def inputs(self, embeddings: Features) -> Features:
        return embeddings

    def fitted(self, state: State) -> HeadParams:
        linear, sizes = state["params"]["head"]["linear"], self.network.task_tokens
        if not sizes:
            return linear
        # Each of DyTox's columns reads its own task's token, and is 0 on the others'.
        is_owner = np.repeat(np.eye(len(sizes)), sizes, axis=1)
        kernel = is_owner[:, None] * linear["kernel"][None]
        return linear | {"kernel": kernel.reshape(-1, sum(sizes))}
