"""ER-ACE: experience replay with an asymmetric cross-entropy (Caccia et al., 2022).

loss = CE(new images, among the new classes) + CE(exemplars, among all classes seen)

Only the second term sets the new classes against the old, so the replay batch must hold both, as
the paper's reservoir does. The paper's new classes are those in the batch. Here they are the
task's, so that the loss does not depend on how devices split a batch.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from clvit.learners import Batch, Replay


class ERACE(Replay):
    """Keeps new images from pushing down the old classes' logits, which only exemplars may do."""

    balances = False
    replay_batches = ("replay",)
    replays_new_classes = True

    def loss(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Float[Array, ""], Any]:
        logits = self.forward(params, context, batch)
        is_new = jnp.arange(logits.shape[1]) >= context["first"]
        # A new image of an old class competes among all classes.
        competes = is_new[None] | (batch["label"] < context["first"])[:, None]
        loss, terms = self.objective(jnp.where(competes, logits, -jnp.inf), context, batch)
        if "replay" not in batch:  # The first task has nothing to replay.
            return loss, terms
        replay, _ = super().loss(params, context, batch["replay"])
        return loss + replay, terms | {"replay": replay}
