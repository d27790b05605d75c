"""Classification losses over the classes seen so far."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from clvit.models.classifier import Logits
from clvit.training.phase import Scalar


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    """Each example's cross-entropy. Classes whose logit is -inf take no part in the smoothing."""

    smoothing: float = 0.0
    temperature: float = 1.0

    def __call__(self, logits: Logits, labels: Int[Array, " batch"]) -> Float[Array, " batch"]:
        log_probabilities = jax.nn.log_softmax(logits.astype(jnp.float32) / self.temperature)
        of_label = jnp.take_along_axis(log_probabilities, labels[:, None], axis=-1)[:, 0]
        of_any = log_probabilities.mean(-1, where=logits != -jnp.inf)
        return -(1 - self.smoothing) * of_label - self.smoothing * of_any


def batch_mean(values: Float[Array, " batch"], weight: Float[Array, " batch"]) -> Scalar:
    """Averages over the real examples. A device that holds only padding gives 0."""
    return (values * weight).sum() / jnp.where(weight.any(), weight.sum(), 1)
