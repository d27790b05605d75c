"""Trains a linear head on samples from class Gaussians, for the `refined` and `aligned` heads.

It is separate from those heads because it imports JAX, which predicting does not need.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from clvit.heads.statistics import Features, Labels, Linear, Means, Square
from clvit.models.layers import keep_first

_REFINE_SAMPLES, _ALIGN_SAMPLES = 128, 256  # For each class in an epoch, and also the batch size.
_REFINE_OPTIMIZER = optax.chain(
    optax.add_decayed_weights(1e-4), optax.sgd(1e-3, momentum=0.9, nesterov=True)
)
_ALIGN_LEARNING_RATE = 0.01
_ALIGN_OPTIMIZER = optax.chain(optax.add_decayed_weights(5e-4), optax.trace(0.9))

_Carry = tuple[Linear, optax.OptState]  # The last axis of every leaf is the class axis.


def refine(
    head: Linear,
    means: Means,
    factors: Mapping[int, Square],
    epochs: int,
    temperature: float,
    seed: int,
    group: int = 0,
) -> Linear:
    """Returns `head` after training it on samples from the class Gaussians.

    An epoch takes one step per class and each step updates every column, so the cost is quadratic
    in the number of classes. With more than `group` classes, each epoch splits them at random into
    groups of at most that size and trains each group alone, which makes the cost linear.
    """
    rng, classes = np.random.default_rng(seed), np.array([*factors], np.int32)

    def epoch(carry: _Carry, members: Labels, columns: Labels, seen: int) -> _Carry:
        features = draw(rng, means, factors, members.tolist(), _REFINE_SAMPLES)
        labels = columns.repeat(_REFINE_SAMPLES)
        for batch in rng.permutation(len(labels)).reshape(-1, _REFINE_SAMPLES):
            carry = _refine_step(carry, features[batch], labels[batch], seen, temperature)
        return carry

    carry = head, _REFINE_OPTIMIZER.init(head)
    if not 0 < group < len(classes):
        for _ in range(epochs):
            carry = epoch(carry, classes, classes, len(means))
        return jax.device_get(carry[0])

    carry = jax.tree.map(np.array, carry)
    for _ in range(epochs):
        for members in np.array_split(rng.permutation(classes), math.ceil(len(classes) / group)):
            count, padded = len(members), np.resize(members, group)  # Pad to compile only once.
            own = jax.tree.map(functools.partial(np.take, indices=padded, axis=-1), carry)
            own = epoch(own, members, np.arange(count, dtype=np.int32), count)
            for whole, part in zip(jax.tree.leaves(carry), jax.tree.leaves(own), strict=True):
                whole[..., members] = np.asarray(part)[..., :count]
    return carry[0]


def draw(
    rng: np.random.Generator,
    means: Means,
    factors: Mapping[int, Square],
    classes: Sequence[int],
    count: int,
) -> Features:
    """Returns `count` samples of each class's Gaussian, class by class."""
    samples = np.empty((len(classes), count, means.shape[1]), np.float32)
    for own, label in zip(samples, classes, strict=True):
        own[:] = means[label] + rng.standard_normal(own.shape, np.float32) @ factors[label].T
    return samples.reshape(-1, means.shape[1])


@jax.jit
def _refine_step(
    carry: _Carry,
    features: Float[Array, "batch width"],
    labels: Int[Array, " batch"],
    seen: int,
    temperature: float,
) -> _Carry:
    def loss(head: Linear) -> Float[Array, ""]:
        logits = (
            jnp.dot(features, head["kernel"], precision="highest") + head["bias"][None]
        ) / temperature
        return optax.softmax_cross_entropy_with_integer_labels(
            keep_first(logits, seen), labels
        ).mean()

    head, state = carry
    updates, state = _REFINE_OPTIMIZER.update(jax.grad(loss)(head), state, head)
    return optax.apply_updates(head, updates), state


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
    labels = np.repeat(np.array([*factors], np.int32), _ALIGN_SAMPLES)
    carry = head, _ALIGN_OPTIMIZER.init(head)
    for epoch in range(epochs):
        learning_rate = np.float32(_ALIGN_LEARNING_RATE * (1 + np.cos(np.pi * epoch / epochs)) / 2)
        features = draw(rng, means, factors, [*factors], _ALIGN_SAMPLES)
        for batch in rng.permutation(len(labels)).reshape(-1, _ALIGN_SAMPLES):
            inputs = features[batch], labels[batch], members
            carry = _align_step(carry, learning_rate, inputs, temperature, normalises)
    return jax.device_get(carry[0])


def alignment_loss(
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
def _align_step(
    carry: _Carry,
    learning_rate: float,
    inputs: tuple[Array, Array, Membership],
    temperature: float,
    normalises: bool,
) -> _Carry:
    head, state = carry
    grads = jax.grad(alignment_loss)(head, *inputs, temperature, normalises)
    direction, state = _ALIGN_OPTIMIZER.update(grads, state, head)
    return optax.tree.add_scale(head, -learning_rate, direction), state
