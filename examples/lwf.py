"""A loss of your own: Learning without Forgetting with a sigmoid for each class. It is a config:

python main.py --config=examples/lwf.py

This is the LwF.MC of Rebuffi et al. (2017). The shipped `method=lwf` is Li and Hoiem's (2016).
"""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PyTree
from ml_collections import ConfigDict

from clvit.config import load_config
from clvit.learners import Batch, Distilling, batch_mean

Logits = Float[Array, "batch classes"]


def sigmoid_loss(
    logits: Logits, targets: Logits, counts: Bool[Array, "batch classes"]
) -> Float[Array, " batch"]:
    """Sums over the classes that count. The others may have a logit of -inf."""
    losses = optax.sigmoid_binary_cross_entropy(jnp.where(counts, logits, 0), targets)
    return losses.sum(-1, where=counts)


class LwF(Distilling):
    """The new classes' targets are the labels, and the old classes' are the teacher's answers."""

    def objective(
        self, outputs: Logits, context: PyTree, batch: Batch
    ) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        # A class that a model has not seen has a logit of -inf. The first task has no teacher.
        teacher_logits = batch.get("teacher_logits", jnp.full_like(outputs, -jnp.inf))
        is_seen, is_old = jnp.isfinite(outputs), jnp.isfinite(teacher_logits)
        labels = jax.nn.one_hot(batch["label"], outputs.shape[1])
        own = batch_mean(sigmoid_loss(outputs, labels, is_seen & ~is_old), batch["weight"])
        kept = batch_mean(
            sigmoid_loss(outputs, jax.nn.sigmoid(teacher_logits), is_old), batch["weight"]
        )
        return own + kept, {"distillation": kept}


def get_config() -> ConfigDict:
    """Returns the demo, with LwF in place of HC2D and its memory."""
    config = load_config("demo")
    config.learner = LwF
    return config
