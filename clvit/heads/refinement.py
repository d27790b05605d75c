"""The training of the head `refined`."""

import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from clvit.heads.statistics import Features, Labels, Linear, Means, Square
from clvit.models.layers import keep_first

_SAMPLES_PER_CLASS = _BATCH_SIZE = 128
_OPTIMIZER = optax.chain(
    optax.add_decayed_weights(1e-4), optax.sgd(1e-3, momentum=0.9, nesterov=True)
)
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
        features = draw(rng, means, factors, members.tolist(), _SAMPLES_PER_CLASS)
        labels = columns.repeat(_SAMPLES_PER_CLASS)
        for batch in rng.permutation(len(labels)).reshape(-1, _BATCH_SIZE):
            carry = _step(carry, features[batch], labels[batch], seen, temperature)
        return carry

    carry = head, _OPTIMIZER.init(head)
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
def _step(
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
    updates, state = _OPTIMIZER.update(jax.grad(loss)(head), state, head)
    return optax.apply_updates(head, updates), state
