"""A standard Vision Transformer, for pretrained weights.

The residual stream, the norms and the softmax are float32; `dtype` is that of the products.
"""

import dataclasses
import functools
from collections.abc import Callable

import einops
import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from clvit.models import layers, self_attention
from clvit.models.layers import ClassAttention, Features, Images, Seeds, Tokens, small_normal

# Takes the arguments of `self_attention.plain`.
AttentionFn = Callable[..., Array]

ACTIVATIONS = {
    "gelu": layers.exact_gelu,
    "gelu_new": nn.gelu,
    "gelu_pytorch_tanh": nn.gelu,
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "relu": nn.relu,
    "silu": nn.silu,
}


@dataclasses.dataclass(frozen=True)
class Spec:
    """A ViT's size and parts. `depth` counts all blocks. From `dtype` on, it is how to compute."""

    patch_size: int
    width: int
    heads: int
    depth: int
    hidden: int
    activation: str
    epsilon: float
    layer_scale: bool
    dtype: DTypeLike = jnp.float32
    attention: AttentionFn = self_attention.plain
    fused_attention: bool = False
    remat: bool = False


class Block(nn.Module):
    """A pre-norm block. In the last one, only the class token attends and goes on."""

    spec: Spec
    layer: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows width"], batch: int
    ) -> tuple[Float[Array, "kept_rows width"], ClassAttention]:
        spec = self.spec
        norm = functools.partial(nn.LayerNorm, epsilon=spec.epsilon, dtype=spec.dtype)
        kernel = self.param("qkv_kernel", small_normal, (spec.width, 3 * spec.width))
        bias = self.param("qkv_bias", nn.initializers.zeros, (3 * spec.width,))
        normed = norm(name="norm1")(x).reshape(batch, -1, spec.width)
        inputs = normed, kernel.astype(spec.dtype), bias.astype(spec.dtype)
        queries = 1 if self.layer == spec.depth - 1 else None
        attend = self_attention.fused if spec.fused_attention and not queries else None
        mixed = spec.attention(
            self.layer, *inputs, num_heads=spec.heads, queries=queries, attend=attend
        )

        # The routine keeps its probabilities to itself. XLA drops these lines unless their results
        # are used, and then shares the projection with it.
        q, k, _ = self_attention.project(*inputs, spec.heads, queries)
        over_patches = nn.softmax(self_attention.scores(q[:, :1], k[:, 1:])).swapaxes(1, 2)
        if self.is_mutable_collection("intermediates"):
            q = self_attention.project(*inputs, spec.heads, None)[0]
            self.sow("intermediates", "attention", nn.softmax(self_attention.scores(q, k)))

        if queries:
            x = x.reshape(normed.shape)[:, 0]
        out = layers.dense(spec.width, dtype=spec.dtype, name="out")
        x += self._scaled("scale1", out(mixed.reshape(x.shape)))
        mlp = layers.Mlp(spec.hidden, spec.dtype, ACTIVATIONS[spec.activation], name="mlp")
        return x + self._scaled("scale2", mlp(norm(name="norm2")(x))), over_patches

    def _scaled(self, name: str, branch: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
        if not self.spec.layer_scale:
            return branch
        return branch * self.param(name, nn.initializers.ones, (self.spec.width,))[None]


class Encoder(nn.Module):
    """Everything below the last block. It has no drop-path, so it ignores `seeds`."""

    spec: Spec

    @nn.compact
    def __call__(self, images: Images, seeds: Seeds = None) -> Tokens:
        spec, batch = self.spec, len(images)
        embed = nn.Dense(spec.width, dtype=spec.dtype, name="embed")
        patches = embed(layers.to_patches(images, spec.patch_size)).reshape(batch, -1, spec.width)
        class_token = self.param("class_token", small_normal, (spec.width,))
        x = jnp.concatenate([einops.repeat(class_token, "w -> b 1 w", b=batch), patches], axis=1)
        x = (x + self.param("positions", small_normal, x.shape[1:])[None]).reshape(-1, spec.width)
        block = nn.remat(Block, static_argnums=(2,)) if spec.remat else Block
        for layer in range(spec.depth - 1):
            x, _ = block(spec, layer, name=f"block{layer}")(x, batch)
        return x.reshape(batch, -1, spec.width)


class Readout(nn.Module):
    """The last block and the final norm."""

    spec: Spec

    @nn.compact
    def __call__(self, tokens: Tokens, seeds: Seeds = None) -> tuple[Features, ClassAttention]:
        block = Block(self.spec, self.spec.depth - 1, name="block")
        class_token, attention = block(tokens.reshape(-1, self.spec.width), len(tokens))
        return nn.LayerNorm(epsilon=self.spec.epsilon, name="norm")(class_token), attention
