"""The layers and array types that all backbones use."""

import functools
import math
from collections.abc import Callable

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int, UInt32

from clvit.models.products import product

Images = Float[Array, "batch side side 3"]
Tokens = Float[Array, "batch tokens width"]
# All tokens of a batch as one matrix, on which dense layers are fastest.
Rows = Float[Array, "rows width"]
Features = Float[Array, "batch features"]
# From each class token to the patches alone, in the last block. Only DyTox has several.
ClassAttention = Float[Array, "batch class_tokens heads patches"]
# Each example's drop-path seed, so its mask does not depend on the device. None turns it off.
Seeds = UInt32[Array, " batch"] | None

small_normal = nn.initializers.normal(0.02)
dense = functools.partial(nn.Dense, kernel_init=small_normal, dot_general=product)


def fan_in_uniform(fan_in: int) -> nn.initializers.Initializer:
    """U(±1/√fan_in), which is PyTorch's default for a linear layer's weights and biases."""
    bound = 1 / math.sqrt(fan_in)
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(
        key, shape, dtype, -bound, bound
    )


def exact_gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """GELU through erf. `jax.nn.gelu` goes through erfc, which is much slower on a CPU."""
    # In bfloat16 a CPU would round after each operation, which takes longer than the operations.
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return (wide * (1 + jax.lax.erf(wide * math.sqrt(0.5))) / 2).astype(x.dtype)


@jax.custom_jvp
def softmax(scores: Array) -> Array:
    """A softmax that saves only its output for the backward pass, and not the exponentials."""
    return jax.nn.softmax(scores)


@softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    weights, (tangent,) = softmax(*primals), tangents
    return weights, weights * (tangent - (weights * tangent).sum(-1, keepdims=True))


def to_patches(images: Images, patch_size: int) -> Float[Array, "batch_patches pixels"]:
    """Cuts images into flat patches, one a row. Dense layers are fastest on a single matrix."""
    return einops.rearrange(
        images, "b (h p) (w q) c -> (b h w) (p q c)", p=patch_size, q=patch_size
    )


def uniform_noise(seeds: Seeds, stream: int, shape: tuple[int, ...]) -> Float[Array, "..."] | None:
    """Draws [batch, *shape] numbers in [0, 1). Each `stream` is independent of the others."""
    if seeds is None:
        return None
    root = jax.random.key(stream)
    return jax.vmap(lambda seed: jax.random.uniform(jax.random.fold_in(root, seed), shape))(seeds)


def drop_path(
    branch: Float[Array, "rows width"], noise: Float[Array, " groups"] | None, rate: float
) -> Float[Array, "rows width"]:
    """Zeroes each group of consecutive rows whose noise is under `rate`, and rescales the rest."""
    if noise is None or rate == 0:
        return branch
    scale = (noise >= rate).astype(branch.dtype) / (1 - rate)
    return branch * jnp.repeat(scale, len(branch) // len(noise))[:, None]


def keep_first(
    logits: Float[Array, "batch classes"], count: Int[ArrayLike, ""]
) -> Float[Array, "batch classes"]:
    """Sets all but the first `count` classes' logits to -inf."""
    return jnp.where(jnp.arange(logits.shape[1])[None] < count, logits, -jnp.inf)


class Mlp(nn.Module):
    """The two dense layers of a Transformer block."""

    hidden: int
    dtype: DTypeLike
    activation: Callable[[Array], Array] = exact_gelu

    @nn.compact
    def __call__(self, x: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
        hidden = dense(self.hidden, dtype=self.dtype, name="up")(x)
        down = dense(x.shape[-1], dtype=self.dtype, name="down")
        # The backward pass computes the activation again, which is cheaper than keeping its parts.
        return down(jax.checkpoint(self.activation)(hidden))
