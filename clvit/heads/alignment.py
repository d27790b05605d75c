"""The training of the head `aligned`."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from clvit.heads.refinement import draw
from clvit.heads.statistics import Labels, Linear, Means, Square

_SAMPLES_PER_CLASS = _BATCH_SIZE = 256
_RATE = 0.01
_DIRECTION = optax.chain(optax.add_decayed_weights(5e-4), optax.trace(0.9))
# Marks each task's classes. It is padded to a square, so its shape is the same after every task.
Membership = Bool[np.ndarray | Array, "tasks classes"]


def align(
    head: Linear,
    means: Means,
    factors: Mapping[int, Square],
    tasks: Labels,
    *,
    epochs: int,
    temperature: float,
    normalises: bool,
    seed: int,
) -> Linear:
    """Returns `head` after SLCA's alignment on the classes that have a covariance factor."""
    rng, columns = np.random.default_rng(seed), len(head["bias"])
    members = np.zeros((columns, columns), bool)
    members[tasks[[*factors]], [*factors]] = True
    labels = np.repeat(np.array([*factors], np.int32), _SAMPLES_PER_CLASS)
    carry = head, _DIRECTION.init(head)
    for epoch in range(epochs):
        rate = np.float32(_RATE * (1 + np.cos(np.pi * epoch / epochs)) / 2)
        features = draw(rng, means, factors, [*factors], _SAMPLES_PER_CLASS)
        for batch in rng.permutation(len(labels)).reshape(-1, _BATCH_SIZE):
            inputs = features[batch], labels[batch], members
            carry = _step(carry, rate, inputs, temperature, normalises)
    return jax.device_get(carry[0])


def loss(
    head: Linear,
    features: Float[Array, "batch width"],
    labels: Int[Array, " batch"],
    members: Membership,
    temperature: float,
    normalises: bool,
) -> Float[Array, ""]:
    """Cross-entropy. With `normalises`, logits are first divided by their mean norm per task."""
    logits = jnp.dot(features, head["kernel"], precision="highest") + head["bias"][None]
    if normalises:
        squares = jnp.dot(logits**2, members.T, precision="highest")
        norms = jnp.sqrt(jnp.maximum(squares, 1e-14))
        logits /= norms.mean(axis=1, keepdims=True, where=jnp.any(members, axis=1)[None])
    logits = jnp.where(jnp.any(members, axis=0)[None], logits / temperature, -jnp.inf)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@functools.partial(jax.jit, static_argnames="normalises")
def _step(
    carry: tuple[Linear, optax.OptState],
    rate: float,
    inputs: tuple[Array, Array, Membership],
    temperature: float,
    normalises: bool,
) -> tuple[Linear, optax.OptState]:
    head, state = carry
    grads = jax.grad(loss)(head, *inputs, temperature, normalises)
    direction, state = _DIRECTION.update(grads, state, head)
    return optax.tree.add_scale(head, -rate, direction), state
