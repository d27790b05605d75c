"""A Vision Transformer, with the optional parts that the pretrained families need.

The residual stream, the norms and the softmax are float32; `dtype` is that of the products.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from clvit.models import layers, self_attention
from clvit.models.adapting import Adapter, Prefixes, Prompts
from clvit.models.layers import ClassAttention, Features, Images, Rows, Seeds, Tokens, small_normal
from clvit.models.products import unfused
from clvit.models.self_attention import QKV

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
    """A ViT's architecture. The fields from `dtype` on say only how it is computed.

    Attributes:
        depth: The number of blocks, the last one included.
        hidden: The MLP's width.
        class_token: Whether there is a class token. Without one, the readout pools the tokens.
        registers: The number of learned register tokens after it, which have no position.
        rope_theta: The base of rotary positions. With 0, positions are learned.
        pre_norm: Whether a norm comes before the first block. The patch map then has no bias.
        gated: Whether the MLP multiplies its activation by a second projection, as SwiGLU does.
    """

    patch_size: int
    width: int
    heads: int
    depth: int
    hidden: int
    activation: str
    epsilon: float
    layer_scale: bool
    class_token: bool = True
    registers: int = 0
    rope_theta: float = 0.0
    pre_norm: bool = False
    gated: bool = False
    adapters: tuple[Adapter, ...] = ()
    dtype: DTypeLike = jnp.float32
    attention: AttentionFn = self_attention.plain
    fused_attention: bool = False
    remat: bool = False

    @property
    def prompt_tokens(self) -> int:
        """How many tokens its prompts add. They follow the class token and the registers."""
        return sum(one.num_tokens for one in self.adapters if isinstance(one, Prompts))

    @property
    def prefix_tokens(self) -> int:
        """How many tokens stand before the patches."""
        return self.class_token + self.registers + self.prompt_tokens

    @property
    def blocks(self) -> tuple[str, ...]:
        """The path of each block's parameters."""
        return (*(f"encoder/block{layer}" for layer in range(self.depth - 1)), "readout/block")


def mlp(spec: Spec) -> layers.Mlp:
    """Returns a block's MLP. A gated one has both projections in one matrix, the gate's first."""
    activation = ACTIVATIONS[spec.activation]

    def gated(both: Array) -> Array:
        gate, value = jnp.split(both, 2, axis=-1)
        return activation(gate) * value

    hidden, function = (2 * spec.hidden, gated) if spec.gated else (spec.hidden, activation)
    return layers.Mlp(hidden, spec.dtype, function, name="mlp")


class Block(nn.Module):
    """A pre-norm Transformer block. With `class_only`, it computes only the class token's output.

    `prefixes` are those that prompts chose for the batch's images.
    """

    spec: Spec
    layer: int
    class_only: bool = False

    @nn.compact
    def __call__(
        self, x: Rows, batch: int, prefixes: Sequence[Array] = ()
    ) -> tuple[Float[Array, "kept_rows width"], ClassAttention]:
        spec, adapters = self.spec, self._adapters()
        norm = functools.partial(nn.LayerNorm, epsilon=spec.epsilon, dtype=spec.dtype)
        normed = norm(name="norm1")(x).reshape(batch, -1, spec.width)
        mixed, attention = self._attend(normed, adapters, prefixes)
        if self.class_only:
            x = x.reshape(normed.shape)[:, 0]
        out = layers.dense(spec.width, dtype=spec.dtype, name="out")
        x += self._scaled("scale1", out(unfused(mixed.reshape(x.shape))))
        branch = self._scaled("scale2", mlp(spec)(norm(name="norm2")(x)))
        for adapter, own in adapters:
            branch = adapter.beside_mlp(own, x, branch)
        return x + branch, attention

    def _attend(
        self, normed: Tokens, adapters: list[tuple[Adapter, PyTree]], prefixes: Sequence[Array]
    ) -> tuple[self_attention.Queries, ClassAttention]:
        spec, queries = self.spec, 1 if self.class_only else None
        kernel = self.param("qkv_kernel", small_normal, (spec.width, 3 * spec.width))
        bias = self.param("qkv_bias", nn.initializers.zeros, (3 * spec.width,))
        kernel, bias = kernel.astype(spec.dtype), bias.astype(spec.dtype)

        def project(queries: int | None) -> QKV:
            qkv = self_attention.project(normed, kernel, bias, spec.heads, queries)
            for adapter, own in adapters:
                qkv = adapter.projected(own, normed, qkv)
            return _positioned(qkv, spec)

        attending = project(queries)
        for adapter, own in adapters:
            attending = adapter.extended(own, attending)
        for rows in prefixes:
            attending = self_attention.extended(attending, rows[:, 0], rows[:, 1])

        def reproject(other: Array) -> QKV:
            inputs = jax.lax.stop_gradient(normed), other.astype(spec.dtype), jnp.zeros_like(bias)
            qkv = _positioned(self_attention.project(*inputs, spec.heads, queries), spec)
            return QKV(*map(self_attention.lengthened, qkv, (x.shape[1] for x in attending)))

        attend = self_attention.fused if spec.fused_attention and not self.class_only else None
        mixed = spec.attention(self.layer, attending, reproject, attend)

        # The attention routine does not return its probabilities, so they are computed again here.
        # XLA removes these lines if they are unused, and otherwise reuses the projection.
        q, k, _ = project(queries)
        over_patches = nn.softmax(self_attention.scores(q[:, :1], k[:, spec.prefix_tokens :]))
        if self.is_mutable_collection("intermediates"):
            among_tokens = nn.softmax(self_attention.scores(project(None).query, k))
            self.sow("intermediates", "attention", among_tokens)
        return mixed, over_patches.swapaxes(1, 2)

    def _adapters(self) -> list[tuple[Adapter, PyTree]]:
        """Returns this block's adapters, each with its parameters."""
        if not (here := [one for one in self.spec.adapters if one.is_in(self.layer)]):
            return []

        def draw(key: Array) -> PyTree:
            keys = zip(here, jax.random.split(key, len(here)), strict=True)
            return {adapter.name: adapter.draw(own, self.spec.width) for adapter, own in keys}

        params = self.param("adapters", draw)
        return [(adapter, params[adapter.name]) for adapter in here]

    def _scaled(self, name: str, branch: Rows) -> Rows:
        if not self.spec.layer_scale:
            return branch
        return branch * self.param(name, nn.initializers.ones, (self.spec.width,))[None]


def _positioned(qkv: QKV, spec: Spec) -> QKV:
    if not spec.rope_theta:
        return qkv
    query, key = (self_attention.rotated(x, spec.prefix_tokens, spec.rope_theta) for x in qkv[:2])
    return QKV(query, key, qkv.value)


class Encoder(nn.Module):
    """Everything below the last block. It has no drop-path, so it ignores `seeds`.

    If it has prompts, `query` chooses them.
    """

    spec: Spec

    @nn.compact
    def __call__(
        self, images: Images, seeds: Seeds = None, query: Features | None = None
    ) -> Tokens:
        spec, batch, tokens = self.spec, len(images), self._tokens(images)
        prefixes: list[dict[int, Prefixes]] = []
        for prompts, own in self._prompts():
            assert query is not None
            prefixes.append(prompts.prefixes(own, query))
            if prompts.num_tokens:
                before, after = jnp.split(tokens, [spec.prefix_tokens - spec.prompt_tokens], axis=1)
                tokens = jnp.concatenate([before, prompts.tokens(own, query), after], axis=1)
        x = tokens.reshape(-1, spec.width)
        if spec.pre_norm:
            x = nn.LayerNorm(epsilon=spec.epsilon, name="pre_norm")(x)
        block = nn.remat(Block, static_argnums=(2,)) if spec.remat else Block
        for layer in range(spec.depth - 1):
            here = [by_layer[layer] for by_layer in prefixes if layer in by_layer]
            x, _ = block(spec, layer, name=f"block{layer}")(x, batch, here)
        return x.reshape(batch, -1, spec.width)

    def _prompts(self) -> list[tuple[Prompts, PyTree]]:
        """Returns its prompts, each with its parameters."""
        if not (here := [one for one in self.spec.adapters if isinstance(one, Prompts)]):
            return []

        def draw() -> PyTree:
            return {one.name: one.draw(self.make_rng("params"), self.spec.width) for one in here}

        # `self.param` would check their initial shapes, but they may grow by a row per task.
        params = self.variable("params", "adapters", draw).value
        return [(one, params[one.name]) for one in here]

    def _tokens(self, images: Images) -> Tokens:
        """Returns the class token, the registers and the patches, in that order."""
        spec, batch = self.spec, len(images)
        embed = nn.Dense(spec.width, use_bias=not spec.pre_norm, dtype=spec.dtype, name="embed")
        x = embed(layers.to_patches(images, spec.patch_size)).reshape(batch, -1, spec.width)
        if spec.class_token:
            class_token = self.param("class_token", small_normal, (spec.width,))
            x = jnp.concatenate([einops.repeat(class_token, "w -> b 1 w", b=batch), x], axis=1)
        if not spec.rope_theta:
            x += self.param("positions", small_normal, x.shape[1:])[None]
        if spec.registers:
            registers = self.param("registers", small_normal, (spec.registers, spec.width))
            before, after = jnp.split(x, [int(spec.class_token)], axis=1)
            x = jnp.concatenate([before, jnp.tile(registers[None], (batch, 1, 1)), after], axis=1)
        return x


class Readout(nn.Module):
    """The last block and the final norm. The features are the class token, or the prompts' mean.

    If `joined`, the mean of the patch tokens follows it, and so every token goes through the block.
    """

    spec: Spec

    @nn.compact
    def __call__(
        self, tokens: Tokens, seeds: Seeds = None, joined: bool = False
    ) -> tuple[Features, ClassAttention]:
        spec = self.spec
        reads_prompts = any(isinstance(one, Prompts) and one.is_read for one in spec.adapters)
        class_only = not (joined or reads_prompts)
        block = Block(spec, spec.depth - 1, class_only, name="block")
        rows, attention = block(tokens.reshape(-1, spec.width), len(tokens))
        rows = nn.LayerNorm(epsilon=spec.epsilon, name="norm")(rows)
        if class_only:
            return rows, attention
        leading, patches = jnp.split(rows.reshape(tokens.shape), [spec.prefix_tokens], axis=1)
        features = leading[:, -spec.prompt_tokens :].mean(1) if reads_prompts else leading[:, 0]
        return jnp.hstack([features, patches.mean(axis=1)]) if joined else features, attention
