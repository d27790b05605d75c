"""A backbone and a head, cut where the learners need to freeze and share."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int, PyTree, UInt8
from ml_collections import ConfigDict

from clvit.models import convit
from clvit.models.layers import Features, PatchAttention, Seeds, Tokens

PixelBatch = UInt8[ArrayLike, "batch side side 3"]
Logits = Float[Array, "batch classes"]
Count = Int[ArrayLike, ""]


class Classifier(nn.Module):
    """Pixels -> `encoder` -> tokens -> `readout`, the last block -> features -> `head` -> logits.

    The parameters have those three names at the top. The head has a row for every class of the
    run from the start, so shapes never change, and classes not yet seen get a logit of -inf.
    """

    encoder: nn.Module
    readout: nn.Module
    head: nn.Module
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @nn.nowrap
    def using(self, params: PyTree) -> "Classifier":
        """Binds `params`, so that a method can be called: `model.using(params).encode(pixels)`."""
        return self.bind({"params": params})

    def __call__(
        self, pixels: PixelBatch, seen: Count, seeds: Seeds = None
    ) -> tuple[Logits, PatchAttention]:
        return self.decode(self.encode(pixels, seeds), seen, seeds)

    def encode(self, pixels: PixelBatch, seeds: Seeds = None) -> Tokens:
        """Normalises the pixels and runs all blocks but the last."""
        mean, std = (np.array([[[values]]], np.float32) for values in (self.mean, self.std))
        return self.encoder((jnp.asarray(pixels, jnp.float32) / 255 - mean) / std, seeds)

    def decode(
        self, tokens: Tokens, seen: Count, seeds: Seeds = None
    ) -> tuple[Logits, PatchAttention]:
        """Returns logits for the first `seen` classes, and the last block's class attention."""
        features, attention = self.readout(tokens, seeds)
        logits = self.head(features)
        return jnp.where(jnp.arange(logits.shape[-1])[None] < seen, logits, -jnp.inf), attention

    def features(self, pixels: PixelBatch) -> Features:
        """Returns what the head sees."""
        return self.readout(self.encode(pixels))[0]


def build(model: ConfigDict, num_classes: int, dtype: DTypeLike) -> Classifier:
    """Makes the network that a config's `model` subtree describes."""
    spec = convit.Spec(
        model.patch_size,
        model.width,
        model.heads,
        model.depth,
        model.mlp_ratio,
        model.drop_path,
        model.stem,
        dtype,
    )
    parts = convit.Encoder(spec), convit.Readout(spec), convit.Head(num_classes)
    return Classifier(*parts, model.image_size, model.mean, model.std)


def initial_params(model: Classifier, seed: int) -> PyTree:
    """Draws the parameters, and returns them on the host."""
    pixels = np.zeros((1, model.image_size, model.image_size, 3), np.uint8)
    init = jax.jit(
        model.init, compiler_options={"xla_backend_optimization_level": 0}
    )  # It runs once.
    return jax.device_get(init(jax.random.key(seed), pixels, 1)["params"])
