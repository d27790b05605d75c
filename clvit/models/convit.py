"""ConViT as DyTox uses it: gated positional self-attention blocks, then class attention.

The residual stream, the norms and every softmax are float32; `dtype` is that of the products.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any, ClassVar

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from clvit.models import layers
from clvit.models.layers import ClassAttention, Features, Images, Seeds, Tokens, small_normal
from clvit.models.products import in_float32, unfused

LayerNorm = functools.partial(nn.LayerNorm, epsilon=1e-5)

_ClassTokens = Float[Array, "count width"]
_ToAll = Float[Array, "batch count heads keys"]  # Key 0 is the token itself; patches follow.
_ByHead = Float[Array, "width heads head_width"]


@dataclasses.dataclass(frozen=True)
class Spec:
    """A ConViT's size. `depth` counts the GPSA blocks; the class-attention block is one more."""

    patch_size: int
    width: int
    heads: int
    depth: int
    mlp_ratio: int
    drop_path: float
    stem: str
    dtype: DTypeLike = jnp.float32
    remat: bool = False

    # Its blocks are not the ViT's, so neither adapters nor another attention routine fit them.
    blocks: ClassVar[tuple[str, ...]] = ()
    adapters: ClassVar[tuple[()]] = ()
    prefix_tokens: ClassVar[int] = 1


def patch_offsets(side: int) -> Float[np.ndarray, "queries keys 3"]:
    """Returns (δx, δy, δx² + δy²) from each patch of a square grid to each other."""
    row, column = np.divmod(np.arange(side * side), side)
    dx, dy = column[None, :] - column[:, None], row[None, :] - row[:, None]
    return np.stack([dx, dy, dx**2 + dy**2], axis=-1).astype(np.float32)


def _local_init(
    key: Array, shape: tuple[int, int], dtype: DTypeLike = jnp.float32
) -> Float[Array, "3 heads"]:
    """Initialises k² heads to attend like a k-by-k convolution. The other heads stay random."""
    side = math.isqrt(shape[1])
    cells = np.stack(np.divmod(np.arange(side * side), side)) - (side - 1) / 2
    local = np.concatenate([2 * cells, -np.ones((1, side * side))])
    return small_normal(key, shape, dtype).at[:, : side * side].set(local.astype(np.float32))


def _identity_init(
    key: Array, shape: tuple[int, int], dtype: DTypeLike = jnp.float32
) -> Float[Array, "width width"]:
    return jnp.eye(*shape, dtype=dtype)


class GatedPositionalAttention(nn.Module):
    """Each head blends attention by content with attention by position, through a learned gate."""

    spec: Spec

    @nn.compact
    def __call__(self, x: Float[Array, "rows width"], batch: int) -> Float[Array, "rows width"]:
        spec = self.spec
        dense = functools.partial(nn.Dense, spec.width, kernel_init=small_normal, dtype=spec.dtype)
        tokens = len(x) // batch
        apart = unfused if tokens.bit_count() > 1 else lambda rows: rows
        q, k, v = (
            einops.rearrange(
                apart(dense(use_bias=False, kernel_init=init, name=name)(x)),
                "(b n) (h d) -> b h n d",
                b=batch,
                h=spec.heads,
            )
            for name, init in (
                ("query", small_normal),
                ("key", small_normal),
                ("value", _identity_init),
            )
        )
        scores = in_float32("bhqd,bhkd->bhqk", q / math.sqrt(q.shape[-1]), k)
        # The same for every image, so it is computed once a step. Squared distances run to the
        # hundreds, where an accelerator's default precision would blur neighbours.
        position = nn.Dense(
            spec.heads, kernel_init=_local_init, precision="highest", name="position"
        )
        by_position = position(patch_offsets(math.isqrt(tokens))).transpose(2, 0, 1)
        gate = nn.sigmoid(self.param("gate", nn.initializers.ones, (spec.heads,)))[:, None, None]
        by_content = (1 - gate[None]) * layers.softmax(scores)
        attention = by_content + (gate * nn.softmax(by_position))[None]
        self.sow("intermediates", "attention", attention)
        mixed = jnp.einsum("bhqk,bhkd->bhqd", attention.astype(v.dtype), v)
        return dense(name="out")(apart(einops.rearrange(mixed, "b h n d -> (b n) (h d)")))


def _pool_first(
    attention: _ToAll, class_tokens: _ClassTokens, patches: Tokens, w_value: _ByHead
) -> Float[Array, "rows width"]:
    weights = unfused(einops.rearrange(attention[..., 1:], "b t h n -> b (t h) n"))
    pooled = unfused(weights @ patches).reshape(*attention.shape[:3], -1)
    pooled += attention[..., :1] * class_tokens[None, :, None]
    # As one einsum this transposes the last axis, which on a CPU costs more than the product.
    by_head = einops.rearrange(pooled, "b t h w -> h (b t) w") @ w_value.swapaxes(0, 1)
    return einops.rearrange(by_head, "h rows d -> rows (h d)")


def _project_first(
    attention: _ToAll, class_tokens: _ClassTokens, patches: Tokens, w_value: _ByHead
) -> Float[Array, "rows width"]:
    values, own = (jnp.tensordot(x, w_value, 1) for x in (patches, class_tokens))
    mixed = jnp.einsum("bthn,bnhd->bthd", attention[..., 1:], values)
    return einops.rearrange(mixed + attention[..., :1] * own[None], "b t h d -> (b t) (h d)")


class FoldedAttention(nn.Module):
    """Each class token attends to itself and to the patches, but to no other class token.

    The queries do not depend on the image, so they are folded into the key matrix. The value
    matrix is applied after pooling, unless there are more class tokens than patches.
    """

    spec: Spec

    @nn.compact
    def __call__(
        self, class_tokens: _ClassTokens, patches: Tokens
    ) -> tuple[Float[Array, "rows width"], ClassAttention]:
        spec = self.spec
        w_query, w_key, w_value = (
            einops.rearrange(
                jnp.asarray(self.param(name, small_normal, (spec.width, spec.width)), spec.dtype),
                "w (h d) -> w h d",
                h=spec.heads,
            )
            for name in ("query", "key", "value")
        )
        class_tokens, patches = class_tokens.astype(spec.dtype), patches.astype(spec.dtype)
        query = jnp.einsum("tw,whd->thd", class_tokens, w_query) / math.sqrt(w_query.shape[-1])
        folded = jnp.einsum("thd,whd->thw", query, w_key)
        rows, columns = patches.reshape(-1, spec.width), folded.reshape(-1, spec.width)
        to_patches = einops.rearrange(
            unfused(in_float32("rw,cw->rc", rows, unfused(columns))),
            "(b n) (t h) -> b t h n",
            b=len(patches),
            h=spec.heads,
        )
        to_self = in_float32("tw,thw->th", class_tokens, folded)
        to_self = einops.repeat(to_self, "t h -> b t h 1", b=len(patches))
        attention = nn.softmax(jnp.concatenate([to_self, to_patches], axis=-1))
        self.sow("intermediates", "attention", attention)

        mix = _pool_first if len(class_tokens) <= patches.shape[1] else _project_first
        mixed = mix(attention.astype(spec.dtype), class_tokens, patches, w_value)
        out = nn.Dense(spec.width, kernel_init=small_normal, dtype=spec.dtype, name="out")
        # Equal to dropping the token's own column and renormalising, without the 0/0 when that
        # column takes all the attention.
        return out(unfused(mixed)), nn.softmax(to_patches)


class GpsaBlock(nn.Module):
    """A pre-norm Transformer block around `GatedPositionalAttention`."""

    spec: Spec
    drop_rate: float

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows width"], batch: int, noise: Float[Array, "batch 2"] | None
    ) -> Float[Array, "rows width"]:
        first, second = (None, None) if noise is None else noise.T
        attend = GatedPositionalAttention(self.spec, name="attend")
        x += layers.drop_path(attend(LayerNorm(name="norm1")(x), batch), first, self.drop_rate)
        mlp = layers.Mlp(self.spec.mlp_ratio * self.spec.width, self.spec.dtype, name="mlp")
        return x + layers.drop_path(mlp(LayerNorm(name="norm2")(x)), second, self.drop_rate)


class ClassAttentionBlock(nn.Module):
    """Reads the patches once for each class token, all in one pass."""

    spec: Spec

    @nn.compact
    def __call__(
        self, class_tokens: _ClassTokens, patches: Tokens, seeds: Seeds = None
    ) -> tuple[Float[Array, "batch count width"], ClassAttention]:
        spec = self.spec
        noise = layers.uniform_noise(seeds if spec.drop_path else None, 1, (len(class_tokens), 2))
        first, second = (None, None) if noise is None else noise.reshape(-1, 2).T
        norm = LayerNorm(name="norm1")
        mixed, attention = FoldedAttention(spec, name="attend")(norm(class_tokens), norm(patches))
        x = jnp.tile(class_tokens, (len(patches), 1))
        x += layers.drop_path(mixed, first, spec.drop_path)
        mlp = layers.Mlp(spec.mlp_ratio * spec.width, spec.dtype, name="mlp")
        x += layers.drop_path(mlp(LayerNorm(name="norm2")(x)), second, spec.drop_path)
        return x.reshape(len(patches), -1, spec.width), attention


def _as_product(
    x: Float[Array, "batch side side channels"],
    kernel: Float[Array, "3 3 channels width"],
    *arguments: Any,
    **options: Any,
) -> Float[Array, "batch half half width"]:
    """Convolves at stride 2 with "SAME" padding, as one matrix product of the unfolded windows.

    On a CPU that is faster than XLA's convolution, whose gradient is 25 times slower in a loop.
    """
    side, padded = x.shape[1], jnp.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0)))
    starts = itertools.product(range(3), repeat=2)
    windows = [
        jax.lax.slice(
            padded, (0, i, j, 0), (len(x), i + side - 1, j + side - 1, x.shape[3]), (1, 2, 2, 1)
        )
        for i, j in starts
    ]
    rows = jnp.concatenate(windows, axis=-1).reshape(-1, 9 * x.shape[3])
    return (rows @ kernel.reshape(rows.shape[1], -1)).reshape(len(x), side // 2, side // 2, -1)


class ConvolutionalStem(nn.Module):
    """Embeds patches by 3-by-3 convolutions, each of which halves the side and doubles the width.

    It is not part of ConViT. A small model on a short schedule learns much faster with it.
    """

    spec: Spec

    @nn.compact
    def __call__(self, images: Images) -> Float[Array, "rows width"]:
        spec, x = self.spec, images
        for halvings_left in reversed(range(spec.patch_size.bit_length() - 1)):
            width = math.ceil(spec.width / 2**halvings_left)
            init = nn.initializers.he_normal()
            convolve = nn.Conv(
                width,
                (3, 3),
                2,
                kernel_init=init,
                dtype=spec.dtype,
                conv_general_dilated=_as_product,
            )
            x = nn.relu(convolve(x))
        return LayerNorm(name="norm")(x.reshape(-1, spec.width))


class Encoder(nn.Module):
    """Everything below the last block: the patch map, the positions and the GPSA blocks."""

    spec: Spec

    @nn.compact
    def __call__(self, images: Images, seeds: Seeds = None) -> Tokens:
        spec, batch = self.spec, len(images)
        if spec.stem == "convolutional":
            x = ConvolutionalStem(spec, name="embed")(images)
        else:
            patches = layers.to_patches(images, spec.patch_size)
            init = layers.fan_in_uniform(patches.shape[-1])
            x = nn.Dense(
                spec.width, kernel_init=init, bias_init=init, dtype=spec.dtype, name="embed"
            )(patches)
        positions = self.param("positions", small_normal, (len(x) // batch, spec.width))
        x = x.astype(jnp.float32) + jnp.tile(positions, (batch, 1))
        noise = layers.uniform_noise(seeds if spec.drop_path else None, 0, (spec.depth, 2))
        kind = nn.remat(GpsaBlock, static_argnums=(2,)) if spec.remat else GpsaBlock
        for index in range(spec.depth):
            block = kind(spec, spec.drop_path * index / spec.depth, name=f"block{index}")
            x = block(x, batch, None if noise is None else noise[:, index])
        return x.reshape(batch, -1, spec.width)


class Readout(nn.Module):
    """The last block without DyTox's task tokens: a single class token, and a final norm."""

    spec: Spec

    @nn.compact
    def __call__(self, patches: Tokens, seeds: Seeds = None) -> tuple[Features, ClassAttention]:
        token = self.param("token", small_normal, (1, self.spec.width))
        embeddings, attention = ClassAttentionBlock(self.spec, name="block")(token, patches, seeds)
        return LayerNorm(name="norm")(embeddings[:, 0]), attention
