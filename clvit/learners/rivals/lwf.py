"""LwF: Learning without Forgetting (Li and Hoiem, 2016)."""

import jax.numpy as jnp
from jaxtyping import PyTree

from clvit.data.streams import Batch
from clvit.learners.base import Setup
from clvit.learners.distilling import Distilling
from clvit.learners.finetune import Finetune
from clvit.models.classifier import Logits
from clvit.training.phase import Scalar


class AmongNewClasses(Finetune):
    """Computes the loss over the task's new classes only, so the old columns get no gradient.

    For a new image of an old class, the loss is over all classes.
    """

    def mean_loss(self, outputs: Logits, context: PyTree, batch: Batch) -> Scalar:
        is_new = jnp.arange(outputs.shape[1]) >= context["first"]
        competes = is_new[None] | (batch["label"] < context["first"])[:, None]
        return super().mean_loss(jnp.where(competes, outputs, -jnp.inf), context, batch)


class LwF(Distilling, AmongNewClasses):
    """Distils the previous model's old-class probabilities on the new images."""

    def __init__(self, setup: Setup):
        super().__init__(setup)
        self.temperature = setup.config.lwf.temperature

    def weights(self, context: PyTree) -> tuple[float, float]:
        return 1.0, self.setup.config.lwf.weight
