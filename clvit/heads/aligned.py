"""SLCA's classifier alignment: retrains the last layer on samples from class Gaussians."""

import numpy as np

from clvit.heads.base import Fitted, Kept
from clvit.heads.refined import Factors, Refined
from clvit.heads.statistics import Features, Labels, Linear, Means


class Aligned(Refined):
    """Keeps the statistics of `Refined`, and "tasks": the task that introduced each class."""

    name = "aligned"
    keys = ("heads.carry", "heads.align_")

    def add(self, kept: Kept | None, inputs: Features, labels: Labels) -> Kept:
        after, tasks = super().add(kept, inputs, labels), kept["tasks"] if kept else labels[:0]
        new = np.full(len(after["counts"]) - len(tasks), tasks.max(initial=-1) + 1)
        return after | {"tasks": np.append(tasks, new).astype(np.int32)}

    def fit(self, kept: Kept, trained: Linear, task: int) -> Fitted:
        # Predicting needs no JAX, so only fitting imports it.
        from clvit.data.streams import seed_for
        from clvit.heads.gaussian_training import align

        if not kept["tasks"].any():  # A single task's columns were already trained together.
            return dict(trained)
        options = self.config.heads
        return align(
            trained,
            faded(kept["means"], kept["tasks"]),
            Factors(kept["covariances"]),
            kept["tasks"],
            epochs=options.align_epochs,
            temperature=options.align_norm or self.config.train.temperature,
            normalises=options.align_norm > 0,
            seed=seed_for(self.config.seed, task, "alignment"),
        )


def faded(means: Means, tasks: Labels) -> Means:
    """Scales each mean by 0.9 to 1, with the oldest task's shrunk most, as SLCA's code does."""
    return means * (0.9 + 0.1 * (tasks + 1) / (tasks.max() + 1))[:, None]
