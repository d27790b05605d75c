"""A standard Vision Transformer, for pretrained weights.

The residual stream, the norms and the softmax are float32; `dtype` is that of the products.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import einops
import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from clvit.models import layers
from clvit.models.layers import ClassAttention, Features, Images, Seeds, Tokens, small_normal

Kernel = Float[Array, "width three_width"]
Bias = Float[Array, " three_width"]
# (layer, normalised tokens, kernel, bias, heads) -> self-attention before the output projection.
AttentionFn = Callable[[int, Tokens, Kernel, Bias, int], Tokens]
_ByHead = Float[Array, "batch heads tokens depth"]

ACTIVATIONS = {
    "gelu": layers.exact_gelu,
    "gelu_new": nn.gelu,
    "gelu_pytorch_tanh": nn.gelu,
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "relu": nn.relu,
    "silu": nn.silu,
}


def _project(x: Tokens, kernel: Kernel, bias: Bias, heads: int) -> tuple[_ByHead, _ByHead, _ByHead]:
    rows = x.reshape(-1, x.shape[-1]) @ kernel + bias[None]
    q, k, v = einops.rearrange(rows, "(b n) (t h d) -> t b h n d", b=len(x), t=3, h=heads)
    return q, k, v


def _scores(
    query: Float[Array, "batch heads queries depth"], key: Float[Array, "batch heads keys depth"]
) -> Float[Array, "batch heads queries keys"]:
    query = query / math.sqrt(query.shape[-1])
    return jnp.einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=jnp.float32)


def plain_attention(layer: int, x: Tokens, kernel: Kernel, bias: Bias, heads: int) -> Tokens:
    """Ordinary multi-head self-attention."""
    q, k, v = _project(x, kernel, bias, heads)
    return einops.rearrange(nn.softmax(_scores(q, k)).astype(v.dtype) @ v, "b h n d -> b n (h d)")


@dataclasses.dataclass(frozen=True)
class Spec:
    """A ViT's size and parts. `depth` counts all blocks."""

    patch_size: int
    width: int
    heads: int
    depth: int
    hidden: int
    activation: str
    epsilon: float
    layer_scale: bool
    dtype: DTypeLike = jnp.float32
    attention: AttentionFn = plain_attention


class Block(nn.Module):
    """A pre-norm block. The last one goes on with the class token alone after its attention."""

    spec: Spec
    layer: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows width"], batch: int
    ) -> tuple[Float[Array, "kept_rows width"], ClassAttention]:
        spec = self.spec
        norm = functools.partial(nn.LayerNorm, epsilon=spec.epsilon, dtype=spec.dtype)
        kernel = self.param("qkv_kernel", small_normal, (spec.width, 3 * spec.width)).astype(
            spec.dtype
        )
        bias = self.param("qkv_bias", nn.initializers.zeros, (3 * spec.width,)).astype(spec.dtype)
        normed = norm(name="norm1")(x).reshape(batch, -1, spec.width)
        mixed = spec.attention(self.layer, normed, kernel, bias, spec.heads)

        # The routine keeps its probabilities to itself. XLA drops these lines unless their results
        # are used, and then shares the projection with it.
        q, k, _ = _project(normed, kernel, bias, spec.heads)
        over_patches = nn.softmax(_scores(q[:, :, :1], k[:, :, 1:])).swapaxes(1, 2)
        if self.is_mutable_collection("intermediates"):
            self.sow("intermediates", "attention", nn.softmax(_scores(q, k)))

        if self.layer == spec.depth - 1:
            x, mixed = x.reshape(mixed.shape)[:, 0], mixed[:, 0]
        out = nn.Dense(spec.width, kernel_init=small_normal, dtype=spec.dtype, name="out")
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
        for layer in range(spec.depth - 1):
            x, _ = Block(spec, layer, name=f"block{layer}")(x, batch)
        return x.reshape(batch, -1, spec.width)


class Readout(nn.Module):
    """The last block and the final norm."""

    spec: Spec

    @nn.compact
    def __call__(self, tokens: Tokens, seeds: Seeds = None) -> tuple[Features, ClassAttention]:
        block = Block(self.spec, self.spec.depth - 1, name="block")
        class_token, attention = block(tokens.reshape(-1, self.spec.width), len(tokens))
        return nn.LayerNorm(epsilon=self.spec.epsilon, name="norm")(class_token), attention
