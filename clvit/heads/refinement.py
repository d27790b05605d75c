"""Head refinement as in ARCL's released code: training on features drawn from class Gaussians."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from clvit.heads.statistics import Linear, Means
from clvit.models.layers import keep_first

_SAMPLES_PER_CLASS = _BATCH_SIZE = 128
_OPTIMIZER = optax.chain(
    optax.add_decayed_weights(1e-4), optax.sgd(1e-3, momentum=0.9, nesterov=True)
)


def refine(
    head: Linear,
    means: Means,
    factors: Mapping[int, Float[np.ndarray, "width width"]],
    epochs: int,
    temperature: float,
    seed: int,
) -> Linear:
    """Returns `head` after training it to tell apart the classes that have a factor."""
    rng, seen = np.random.default_rng(seed), len(means)
    labels = np.repeat(np.array([*factors], np.int32), _SAMPLES_PER_CLASS)
    carry = head, _OPTIMIZER.init(head)
    for _ in range(epochs):
        noise = rng.standard_normal((len(factors), _SAMPLES_PER_CLASS, means.shape[1]), np.float32)
        features = np.concatenate(
            [means[label] + z @ factors[label].T for label, z in zip(factors, noise, strict=True)],
            dtype=np.float32,
        )
        for batch in rng.permutation(len(labels)).reshape(-1, _BATCH_SIZE):
            carry = _step(carry, features[batch], labels[batch], seen, temperature)
    return jax.device_get(carry[0])


@jax.jit
def _step(
    carry: tuple[Linear, optax.OptState],
    features: Float[Array, "batch width"],
    labels: Int[Array, " batch"],
    seen: int,
    temperature: float,
) -> tuple[Linear, optax.OptState]:
    def loss(head: Linear) -> Float[Array, ""]:
        logits = (
            jnp.dot(features, head["kernel"], precision="highest") + head["bias"][None]
        ) / temperature
        return optax.softmax_cross_entropy_with_integer_labels(
            keep_first(logits, seen), labels
        ).mean()

    head, state = carry
    updates, state = _OPTIMIZER.update(jax.grad(loss)(head), state, head)
    return optax.apply_updates(head, updates), state
