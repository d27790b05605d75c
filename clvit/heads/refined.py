"""Head refinement as in ARCL's released code: training on features drawn from class Gaussians."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from clvit.data.streams import seed_for
from clvit.errors import UserError
from clvit.heads import carrying, statistics
from clvit.heads.base import Fitted, Kept, LinearHead, Operation
from clvit.heads.carrying import AffineMap
from clvit.heads.statistics import Features, Labels, Linear, Means, Square
from clvit.models.layers import keep_first
from clvit.models.networks import Network
from clvit.training.phase import State

_JITTER = 1e-4
_SAMPLES_PER_CLASS = _BATCH_SIZE = 128
_OPTIMIZER = optax.chain(
    optax.add_decayed_weights(1e-4), optax.sgd(1e-3, momentum=0.9, nesterov=True)
)


class Refined(LinearHead):
    """Keeps each class's mean, count and `covariance_factor`, and starts from the trained head."""

    name = "refined"
    keys = ("heads.carry", "heads.refine_epochs")
    cannot: ClassVar[Mapping[Operation, str]] = dict.fromkeys(
        ("remove", "merge", "merge_classes"), "starts from columns that were trained on the images"
    )
    is_closed_form = False

    def __init__(self, config: ConfigDict, network: Network):
        super().__init__(config, network)
        if network["task_tokens"]:
            raise UserError(
                "The refined head cannot start from DyTox's, which read a different token for each "
                "task. Choose concatenated, class_mean or discriminant."
            )

    def inputs(self, embeddings: Features) -> Features:
        """Returns what the trained columns read, since it starts from them."""
        return embeddings[:, : self.network["spec"]["width"]]

    def add(self, kept: Kept | None, inputs: Features, labels: Labels) -> Kept:
        before: Kept = kept or statistics.empty(inputs.shape[1], has_scatter=False)
        factors = dict(before.get("covariances", {}))
        for label in np.unique(labels):
            known = None
            if (key := str(label)) in factors:
                known = int(before["counts"][label]), before["means"][label], factors[key]
            factors[key] = covariance_factor(inputs[labels == label], known).astype("f4")
        return statistics.added(before, inputs, labels) | {"covariances": factors}

    def drop(self, kept: Kept, label: int) -> Kept:
        factors = {key: own for key, own in kept["covariances"].items() if key != str(label)}
        return statistics.dropped(kept, label) | {"covariances": factors}

    def carry(self, kept: Kept, move: AffineMap) -> Kept:
        factors = {
            key: carried_factor(factor, move).astype("f4")
            for key, factor in kept["covariances"].items()
        }
        return carrying.carried(kept, move) | {"covariances": factors}

    def start_column(self, state: State, column: int) -> State:
        """Points it from the other classes to this one, whose mean gets the logit of theirs."""
        kept, head = state["statistics"][self.name], state["params"]["head"]
        others = np.flatnonzero(kept["counts"][:column])
        if not len(others):
            return state
        linear, means = {name: leaf.copy() for name, leaf in head["linear"].items()}, kept["means"]
        logits = means[others] @ linear["kernel"][:, others] + linear["bias"][others]
        centre, own = means[others].mean(axis=0), np.diag(logits).mean()
        rivals = (logits.sum() - np.trace(logits)) / max(logits.size - len(others), 1)
        direction = means[column] - centre
        linear["kernel"][:, column] = (own - rivals) * direction / (direction @ direction or 1)
        linear["bias"][column] = rivals - centre @ linear["kernel"][:, column]
        return state | {"params": state["params"] | {"head": head | {"linear": linear}}}

    def fit(self, kept: Kept, trained: Linear, task: int) -> Fitted:
        config, covariances = self.config, kept["covariances"]
        factors = {int(key): covariances[key] for key in sorted(covariances, key=int)}
        epochs, temperature = config.heads.refine_epochs, config.train.temperature
        seed = seed_for(config.seed, task, "refinement")
        return refine(trained, kept["means"], factors, epochs, temperature, seed)


def covariance_factor(
    features: Features, before: tuple[int, np.ndarray, Square] | None = None
) -> Square:
    """Returns L such that L·Lᵀ is one class's covariance plus 1e-4·I.

    `before` is the count, the mean and the factor of the class's earlier images.
    """
    jitter, kept = (
        _JITTER * np.eye(features.shape[1]),
        statistics.empty(features.shape[1], has_scatter=True),
    )
    if before:
        count, mean, factor = before
        scatter = (count - 1) * (factor.astype(float) @ factor.T - jitter)
        kept = {"means": mean[None], "counts": np.array([count])}
        kept |= {"scatter": scatter, "degrees": np.array(count - 1)}
    kept = statistics.added(kept, features, np.zeros(len(features), int))
    return np.linalg.cholesky(kept["scatter"] / max(kept["degrees"], 1) + jitter)


def carried_factor(factor: Square, move: AffineMap) -> Square:
    """Returns the `covariance_factor` that a class's features would have after `move`."""
    jitter = _JITTER * np.eye(len(factor))
    covariance = factor.astype(float) @ factor.T - jitter
    return np.linalg.cholesky(move.matrix.T @ covariance @ move.matrix + jitter)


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
