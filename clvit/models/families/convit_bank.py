"""DER's network: one ConViT per task, with their features concatenated.

Each parameter of the encoder and the readout has a first axis for the backbones. All exist from the
start, so shapes never change. One that is not in use yet is all zeros, and so are its features.
"""

import dataclasses

import einops
import flax.linen as nn
import jax
import numpy as np
from jaxtyping import ArrayLike, Int, PyTree

from clvit.models import convit
from clvit.models.families.family import Family
from clvit.models.layers import ClassAttention, Features, Images, Seeds, Tokens

_PARTS = ("encoder", "readout")


@dataclasses.dataclass(frozen=True)
class Spec(convit.Spec):
    """The size of each ConViT, and their number."""

    backbones: int = 1


def _stacked(kind: type[nn.Module], spec: Spec, input_axis: int | None) -> nn.Module:
    return nn.vmap(
        kind,
        variable_axes={"params": 0},
        split_rngs={"params": True},
        in_axes=(input_axis, None),
        out_axes=1,
        axis_size=spec.backbones,
    )(spec, name="bank")


class Encoder(nn.Module):
    """Returns each backbone's tokens, one backbone after another."""

    spec: Spec

    @nn.compact
    def __call__(self, images: Images, seeds: Seeds = None) -> Tokens:
        tokens = _stacked(convit.Encoder, self.spec, None)(images, seeds)
        return einops.rearrange(tokens, "b k n w -> b (k n) w")


class Readout(nn.Module):
    """Applies each backbone's last block, and concatenates their features and attention heads."""

    spec: Spec

    @nn.compact
    def __call__(self, patches: Tokens, seeds: Seeds = None) -> tuple[Features, ClassAttention]:
        patches = einops.rearrange(patches, "b (k n) w -> b k n w", k=self.spec.backbones)
        features, attention = _stacked(convit.Readout, self.spec, 1)(patches, seeds)
        features = einops.rearrange(features, "b k w -> b (k w)")
        return features, einops.rearrange(attention, "b k t h n -> b t (k h) n")


def backbone(params: PyTree, index: Int[ArrayLike, ""]) -> PyTree:
    """Returns one backbone's encoder and readout parameters, laid out as in a plain ConViT."""
    return jax.tree.map(lambda leaf: leaf[index], {part: params[part]["bank"] for part in _PARTS})


def with_last(params: PyTree, index: int, last: PyTree) -> PyTree:
    """Puts a plain ConViT's encoder and readout at `index`, and clears the backbones after it."""

    def placed(bank: np.ndarray, leaf: np.ndarray) -> np.ndarray:
        return np.concatenate([bank[:index], leaf[None], np.zeros_like(bank[index + 1 :])])

    banks = {part: jax.tree.map(placed, params[part]["bank"], last[part]) for part in _PARTS}
    return params | {part: {"bank": bank} for part, bank in banks.items()}


def grown(params: PyTree, spec: Spec) -> PyTree:
    """Adds the backbones that `spec` has and `params` lack, and their rows of the head."""

    def padded(leaf: np.ndarray, rows: int = spec.backbones) -> np.ndarray:
        return np.concatenate([leaf, np.zeros((rows - len(leaf), *leaf.shape[1:]), leaf.dtype)])

    linear = params["head"]["linear"]
    linear = linear | {"kernel": padded(linear["kernel"], spec.backbones * spec.width)}
    return {part: jax.tree.map(padded, params[part]) for part in _PARTS} | {
        "head": {"linear": linear}
    }


FAMILY = Family(Spec, Encoder, Readout)
