"""The moments of the tokens that enter a ViT's dense layers, over all images of a task."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import Array, Float, PyTree

from clvit.data.examples import Examples
from clvit.data.streams import Batch, Seeds
from clvit.inference.evaluator import Evaluator
from clvit.models.classifier import Classifier
from clvit.training import devices

QKV, MLP = "qkv_kernel", "mlp/up/kernel"
_NORM_BEFORE = {QKV: "norm1", MLP: "norm2"}


class Moments(NamedTuple):
    """The means of x and of xxᵀ."""

    first: Float[np.ndarray, " width"]
    second: Float[np.ndarray, "width width"]

    @property
    def covariance(self) -> Float[np.ndarray, "width width"]:
        return self.second - np.outer(self.first, self.first)


def moments(
    evaluator: Evaluator,
    params: PyTree,
    examples: Examples,
    kernels: tuple[str, ...],
    seeds: Seeds | None = None,
) -> dict[str, Moments]:
    """Returns the input moments of each block's `kernels`, by path. `seeds` enable augmentation."""
    backbone = {name: params[name] for name in ("encoder", "readout")}
    totals: dict[str, np.ndarray] = {}
    summed, augment = _Sums(evaluator.model, kernels), seeds is not None
    for sums in evaluator.in_batches(summed, (backbone,), examples, seeds, augment):
        totals = {path: totals.get(path, 0) + own[0].astype(float) for path, own in sums.items()}
    means = {path: total / total[0, 0] for path, total in totals.items()}
    return {path: Moments(mean[0, 1:], mean[1:, 1:]) for path, mean in means.items()}


@dataclasses.dataclass(frozen=True)
class _Sums:
    """Sums [1 x][1 x]ᵀ over a batch on the devices, since one matrix per image would not fit.

    Equal instances share one compiled program.
    """

    model: Classifier
    kernels: tuple[str, ...]

    def __call__(self, params: PyTree, batch: Batch) -> dict[str, Array]:
        def summed(tokens: Array) -> Array:
            by_image = tokens.astype(jnp.float32).reshape(len(weight), -1, tokens.shape[-1])
            rows = jnp.pad(by_image, ((0, 0), (0, 0), (1, 0)), constant_values=1)
            return jnp.einsum("bni,bnj->ij", rows * weight, rows, precision="highest")

        weight = batch["weight"][:, None, None]
        _, captured = self.model.apply(
            {"params": params},
            batch["image"],
            method="features",
            capture_intermediates=lambda module, _: module.name in _NORM_BEFORE.values(),
        )
        outputs = traverse_util.flatten_dict(captured["intermediates"], sep="/")
        sums = {
            f"{block}/{kernel}": summed(outputs[f"{block}/{_NORM_BEFORE[kernel]}/__call__"][0])
            for block in self.model.encoder.spec.blocks
            for kernel in self.kernels
        }
        return jax.tree.map(lambda total: total[None], devices.total(sums))
