"""Head refinement as in ARCL's released code: training on features drawn from class Gaussians."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import ClassVar

import numpy as np
from ml_collections import ConfigDict

from clvit.errors import UserError
from clvit.heads import carrying, statistics
from clvit.heads.base import HeadParams, HeadStats, LinearHead, Operation, State
from clvit.heads.carrying import AffineMap
from clvit.heads.statistics import Features, Labels, Linear, Square
from clvit.storage.network import Network

_JITTER = 1e-4


@dataclasses.dataclass(frozen=True)
class Factors(Mapping[int, Square]):
    """Maps a label to its `covariance_factor`, unpacking the stored lower triangle on access."""

    triangles: Mapping[str, np.ndarray]

    def __getitem__(self, label: int) -> Square:
        triangle = self.triangles[str(label)]
        width = math.isqrt(2 * len(triangle))
        factor = np.zeros((width, width), triangle.dtype)
        factor[np.tri(width, dtype=bool)] = triangle
        return factor

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(map(int, self.triangles)))

    def __len__(self) -> int:
        return len(self.triangles)


class Refined(LinearHead):
    """Keeps each class's mean, count and `covariance_factor`, and starts from the trained head."""

    name = "refined"
    keys = ("heads.carry", "heads.refine_")
    cannot: ClassVar[Mapping[Operation, str]] = dict.fromkeys(
        ("remove", "merge", "merge_classes", "solve"),
        "starts from columns that were trained on the images",
    )

    def __init__(self, config: ConfigDict, network: Network):
        super().__init__(config, network)
        if network.task_tokens:
            raise UserError(
                "The refined head cannot start from DyTox's heads, which each read a different "
                "token. Choose concatenated, class_mean or discriminant."
            )

    def inputs(self, embeddings: Features) -> Features:
        """Returns the features that the trained last layer reads, since fitting starts from it."""
        return embeddings[:, : self.network.spec["width"]]

    def add(self, stats: HeadStats | None, inputs: Features, labels: Labels) -> HeadStats:
        before: HeadStats = stats or statistics.empty(inputs.shape[1], has_scatter=False)
        factors = dict(before.get("covariances", {}))
        for label in np.unique(labels):
            known = None
            if (key := str(label)) in factors:
                known = (
                    int(before["counts"][label]),
                    before["means"][label],
                    Factors(factors)[label],
                )
            factors[key] = _triangle(covariance_factor(inputs[labels == label], known))
        return statistics.added(before, inputs, labels) | {"covariances": factors}

    def drop(self, stats: HeadStats, label: int) -> HeadStats:
        factors = {key: own for key, own in stats["covariances"].items() if key != str(label)}
        return statistics.dropped(stats, label) | {"covariances": factors}

    def carry(self, stats: HeadStats, move: AffineMap) -> HeadStats:
        factors = {
            str(label): _triangle(mapped_factor(factor, move))
            for label, factor in Factors(stats["covariances"]).items()
        }
        return carrying.carried(stats, move) | {"covariances": factors}

    def start_column(self, state: State, column: int) -> State:
        """Points the column from the other classes' centre to this class's mean, at their scale."""
        stats, head = state["statistics"][self.name], state["params"]["head"]
        others = np.flatnonzero(stats["counts"][:column])
        if not len(others):
            return state
        linear, means = {name: leaf.copy() for name, leaf in head["linear"].items()}, stats["means"]
        logits = means[others] @ linear["kernel"][:, others] + linear["bias"][others]
        centre, own = means[others].mean(axis=0), np.diag(logits).mean()
        rivals = (logits.sum() - np.trace(logits)) / max(logits.size - len(others), 1)
        direction = means[column] - centre
        linear["kernel"][:, column] = (own - rivals) * direction / (direction @ direction or 1)
        linear["bias"][column] = rivals - centre @ linear["kernel"][:, column]
        return state | {"params": state["params"] | {"head": head | {"linear": linear}}}

    def fit(self, stats: HeadStats, trained: Linear, task: int) -> HeadParams:
        # Predicting needs no JAX, so only fitting imports it.
        from clvit.data.streams import seed_for
        from clvit.heads.gaussian_training import refine

        config, factors = self.config, Factors(stats["covariances"])
        epochs, temperature = config.heads.refine_epochs, config.train.temperature
        seed = seed_for(config.seed, task, "refinement")
        return refine(
            trained, stats["means"], factors, epochs, temperature, seed, config.heads.refine_group
        )


def covariance_factor(
    features: Features, before: tuple[int, np.ndarray, Square] | None = None
) -> Square:
    """Returns L such that L·Lᵀ is one class's covariance plus 1e-4·I.

    `before` is the count, the mean and the factor of the class's earlier images.
    """
    jitter, stats = (
        _JITTER * np.eye(features.shape[1]),
        statistics.empty(features.shape[1], has_scatter=True),
    )
    if before:
        count, mean, factor = before
        scatter = (count - 1) * (factor.astype(float) @ factor.T - jitter)
        stats = {"means": mean[None], "counts": np.array([count])}
        stats |= {"scatter": scatter, "degrees": np.array(count - 1)}
    stats = statistics.added(stats, features, np.zeros(len(features), int))
    return np.linalg.cholesky(stats["scatter"] / max(stats["degrees"], 1) + jitter)


def mapped_factor(factor: Square, move: AffineMap) -> Square:
    """Returns the `covariance_factor` that a class's features would have after `move`."""
    jitter = _JITTER * np.eye(len(factor))
    covariance = factor.astype(float) @ factor.T - jitter
    return np.linalg.cholesky(move.matrix.T @ covariance @ move.matrix + jitter)


def _triangle(factor: Square) -> np.ndarray:
    return factor[np.tri(len(factor), dtype=bool)].astype(np.float32)
