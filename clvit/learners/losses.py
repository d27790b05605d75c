"""Classification losses over the classes seen so far."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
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


def binary_cross_entropy(logits: Logits, targets: Logits) -> Float[Array, " batch"]:
    """Each example's mean binary cross-entropy, over the classes whose logit is not -inf."""
    is_seen = logits != -jnp.inf
    losses = optax.sigmoid_binary_cross_entropy(jnp.where(is_seen, logits, 0), targets)
    return losses.mean(-1, where=is_seen)


def logit_distillation(student: Logits, teacher: Logits) -> Float[Array, " batch"]:
    """DyTox's KL(teacher ‖ student) over the teacher's classes, divided by their number."""
    is_old = teacher != -jnp.inf
    ours, theirs = (
        jnp.where(is_old, jax.nn.log_softmax(logits, where=is_old), 0)
        for logits in (student, teacher)
    )
    return (jnp.exp(theirs) * (theirs - ours)).mean(-1, where=is_old)


def batch_mean(values: Float[Array, " batch"], weight: Float[Array, " batch"]) -> Scalar:
    """Averages over the real examples. A device that holds only padding gives 0."""
    return (values * weight).sum() / jnp.where(weight.any(), weight.sum(), 1)
