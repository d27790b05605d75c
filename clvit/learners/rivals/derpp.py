"""DER++: Dark Experience Replay (Buzzega et al., 2020).

loss = CE(new images) + alpha * MSE(exemplars' logits, their stored logits) + beta * CE(exemplars)

The paper fills a reservoir during training. Here, as for every rival, exemplars are herded at the
end of their task. Their logits are stored then, for the classes seen so far.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from clvit.learners import Batch, Replay, batch_mean


class DERPlusPlus(Replay):
    """Replays two batches at each step: one against its stored logits, one against its labels."""

    balances = False
    replay_batches = ("for_logits", "for_labels")

    def exemplar_arrays(self, params: PyTree, context: PyTree, batch: Batch) -> Batch:
        logits = self.forward(params, context, batch)
        is_seen = jnp.isfinite(logits)
        return {"logits": jnp.where(is_seen, logits, 0), "is_seen": is_seen}

    def loss(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Float[Array, ""], Any]:
        loss, terms = super().loss(params, context, batch)
        if "for_logits" not in batch:  # The memory is empty.
            return loss, terms
        old, options = batch["for_logits"], self.setup.config.derpp
        # The head may have gained columns since the logits were stored.
        logits = self.forward(params, context, old)[:, : old["logits"].shape[1]]
        errors = jnp.where(old["is_seen"], logits - old["logits"], 0)
        matching = batch_mean(jnp.square(errors).mean(-1, where=old["is_seen"]), old["weight"])
        replay, _ = super().loss(params, context, batch["for_labels"])
        total = loss + options.alpha * matching + options.beta * replay
        return total, terms | {"logit_matching": matching, "replay": replay}
