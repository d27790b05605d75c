"""SLCA's classifier alignment: retrains the last layer on samples from class Gaussians."""

import numpy as np

from clvit.heads.base import HeadParams, HeadStats
from clvit.heads.refined import Factors, Refined
from clvit.heads.statistics import Features, Labels, Linear, Means


class Aligned(Refined):
    """Keeps the statistics of `Refined`, and "tasks": the task that introduced each class."""

    name = "aligned"
    keys = ("heads.carry", "heads.align_")

    def add(self, stats: HeadStats | None, inputs: Features, labels: Labels) -> HeadStats:
        after, tasks = super().add(stats, inputs, labels), stats["tasks"] if stats else labels[:0]
        new = np.full(len(after["counts"]) - len(tasks), tasks.max(initial=-1) + 1)
        return after | {"tasks": np.append(tasks, new).astype(np.int32)}

    def fit(self, stats: HeadStats, trained: Linear, task: int) -> HeadParams:
        # Predicting needs no JAX, so only fitting imports it.
        from clvit.data.streams import seed_for
        from clvit.heads.gaussian_training import align

        if not stats["tasks"].any():  # A single task's columns were already trained together.
            return dict(trained)
        options = self.config.heads
        return align(
            trained,
            scaled_by_age(stats["means"], stats["tasks"]),
            Factors(stats["covariances"]),
            stats["tasks"],
            epochs=options.align_epochs,
            temperature=options.align_norm or self.config.train.temperature,
            normalises=options.align_norm > 0,
            seed=seed_for(self.config.seed, task, "alignment"),
        )


def scaled_by_age(means: Means, tasks: Labels) -> Means:
    """Scales each mean by 0.9 to 1, with the oldest task's shrunk most, as SLCA's code does."""
    return means * (0.9 + 0.1 * (tasks + 1) / (tasks.max() + 1))[:, None]
