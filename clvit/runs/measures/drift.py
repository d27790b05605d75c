"""Attention drift: how far the attention on the first task's images has moved since that task."""

import dataclasses

import numpy as np
from jaxtyping import Array, Float, PyTree

import arcl_jax
from clvit.data.examples import Examples
from clvit.data.streams import Batch
from clvit.inference.evaluator import Evaluator
from clvit.inference.surveys import PICTURES, with_pictures
from clvit.models.attention_maps import attention_maps
from clvit.training.phase import State

_IMAGES = 32


@dataclasses.dataclass(frozen=True)
class Drift:
    """A stage that measures the drift into the state's "drift" entry, which no learner reads."""

    evaluator: Evaluator
    held_out: Examples  # The first task's test images, of which a few are used.
    keeps_pictures: bool
    name: str = "drift"

    def __call__(self, state: State) -> State:
        measured = self.held_out.spread(_IMAGES)
        maps = self.evaluator.collect(self._maps, (state["params"],), measured)
        before = state.get("drift", {"first_maps": maps, "percent": []})
        percent = float(arcl_jax.attention_drift(maps, before["first_maps"]))
        state = state | {"drift": before | {"percent": np.append(before["percent"], percent)}}
        if not self.keeps_pictures:
            return state

        shown = np.linspace(0, len(measured) - 1, min(PICTURES, len(measured)), dtype=int)
        earlier = state.get("gallery", {}).get("drift", {}).get("by_task", [])
        by_task = {"by_task": np.stack([*earlier, maps[shown]])}
        transform = self.evaluator.transform
        return with_pictures(state, "drift", transform, measured.take(shown), by_task)

    def _maps(self, params: PyTree, batch: Batch) -> Float[Array, "batch patches"]:
        attention = attention_maps(self.evaluator.model, params, batch["image"])
        prefix = self.evaluator.model.prefix_tokens
        return arcl_jax.rollout(attention, order="released", prefix_tokens=prefix)[:, -1]
