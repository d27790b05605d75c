"""A learner of your own, with HC2D's phases around it. This file is a config:

python main.py --config=examples/own_learner.py
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from clvit.config import default_config
from clvit.learners import HC2D, Replay, Setup


def focal_loss(
    logits: Float[Array, "batch classes"], labels: Int[Array, " batch"]
) -> Float[Array, " batch"]:
    """Cross-entropy that gives less weight to examples that are already classified well."""
    of_label = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)[:, 0]
    return -jnp.square(jnp.expm1(of_label)) * of_label


class FocalReplay(Replay):
    """Replay under the focal loss. HC2D's phases take their classification term from here too."""

    def __init__(self, setup: Setup):
        super().__init__(setup)
        self.classification_loss = focal_loss


def focal_hc2d(setup: Setup) -> HC2D:
    """Wraps the learner. The function's name labels the run in reports."""
    return HC2D(FocalReplay(setup))


def get_config() -> ConfigDict:
    """Returns a few seconds' training on the digits."""
    config = default_config()
    config.update(learner=focal_hc2d, batch_size=32)
    config.data.update(source="digits", num_tasks=2)
    config.augment.update(padding=0, flip=False, policy="none")
    config.model.update(image_size=8, patch_size=4, width=32, heads=2, depth=1, drop_path=0)
    config.train.update(epochs=8, learning_rate=3e-3, schedule="cosine", warmup_epochs=1, repeats=1)
    config.memory.size = 200
    config.hc2d.separate.epochs = config.balance.epochs = 2
    return config
