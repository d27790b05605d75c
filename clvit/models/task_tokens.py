"""DyTox's decoder: a token and a head for each task, around one shared class-attention block.

All tasks' tokens and heads exist from the start, so the parameters' shapes never change.
"""

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float, PyTree

from clvit.models import convit, layers
from clvit.models.layers import ClassAttention, Features, Seeds, Tokens


class Readout(nn.Module):
    """Reads the patches with `count` tokens in one pass. Their embeddings are the features."""

    spec: convit.Spec
    count: int

    @nn.compact
    def __call__(self, patches: Tokens, seeds: Seeds = None) -> tuple[Features, ClassAttention]:
        tokens = self.param("tokens", layers.small_normal, (self.count, self.spec.width))
        block = convit.ClassAttentionBlock(self.spec, name="block")
        embeddings, attention = block(tokens, patches, seeds)
        return embeddings.reshape(len(patches), -1), attention


class Heads(nn.Module):
    """Each task's own norm and linear layer, on its own token's embedding.

    Attributes:
        width: The width of one token's embedding.
        task_sizes: How many of the linear layer's columns belong to each task.
    """

    width: int
    task_sizes: tuple[int, ...]

    def setup(self) -> None:
        init = layers.fan_in_uniform(self.width)
        # A group norm with a group for each task is all the tasks' layer norms in one.
        self.norm = nn.GroupNorm(len(self.task_sizes), epsilon=1e-5)
        self.linear = nn.Dense(sum(self.task_sizes), kernel_init=init, bias_init=init)

    def __call__(self, features: Features) -> Float[Array, "batch classes"]:
        tasks = len(self.task_sizes)
        by_token = self.linear(self.norm(features).reshape(-1, self.width))
        is_owner = np.repeat(np.eye(tasks, dtype=bool), self.task_sizes, axis=1)
        return by_token.reshape(len(features), tasks, -1).sum(1, where=is_owner[None])

    def inputs(self, features: Features) -> Float[Array, "batch width"]:
        """Returns the first task's embedding, which is the only one that all classes have had."""
        return self.norm(features)[:, : self.width]


def of_first_tasks(params: PyTree, task_sizes: tuple[int, ...]) -> PyTree:
    """Cuts a model's parameters down to those of a model with just these first tasks."""
    tokens, head = params["readout"]["tokens"][: len(task_sizes)], params["head"]
    return params | {
        "readout": params["readout"] | {"tokens": tokens},
        "head": {
            "norm": {name: leaf[: tokens.size] for name, leaf in head["norm"].items()},
            "linear": {name: leaf[..., : sum(task_sizes)] for name, leaf in head["linear"].items()},
        },
    }
