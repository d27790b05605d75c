"""ARCL on an unmodified NNX model. It needs only `arcl_jax`, and not the rest of clvit.

The model learns the digits 0-4, then 5-9: once freely, and once with the first task's masks.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from sklearn.datasets import load_digits

import arcl_jax
from arcl_jax import nnx as arcl


class Block(nnx.Module):
    """An ordinary Transformer block."""

    def __init__(self, rngs: nnx.Rngs):
        self.norm1, self.norm2 = nnx.LayerNorm(32, rngs=rngs), nnx.LayerNorm(32, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 32, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(32, 64, rngs=rngs), nnx.Linear(64, 32, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norm1(x))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class ViT(nnx.Module):
    """An ordinary small ViT."""

    def __init__(self, rngs: nnx.Rngs):
        self.embed = nnx.Conv(1, 32, (2, 2), strides=2, rngs=rngs)
        self.positions = nnx.Param(0.01 * rngs.normal((1, 17, 32)))
        self.blocks = nnx.Sequential(Block(rngs), Block(rngs))
        self.norm, self.head = nnx.LayerNorm(32, rngs=rngs), nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.embed(images[..., None]).reshape(len(images), 16, 32)
        x = jnp.pad(x, ((0, 0), (1, 0), (0, 0))) + self.positions  # With the class token's place.
        return self.head(self.norm(self.blocks(x)[:, 0]))


def loss_fn(model: ViT, images: jax.Array, labels: jax.Array) -> jax.Array:
    """Any loss will do."""
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


@nnx.jit
def attention(model: ViT, images: jax.Array) -> jax.Array:
    """Returns [batch, layers, heads, tokens, tokens]."""
    return arcl.attention_maps(ViT.__call__, model, images)


def train(
    model: ViT,
    learning_rate: float,
    wrt: Any,
    masks: jax.Array | None,
    images: jax.Array,
    labels: jax.Array,
) -> None:
    """An ordinary training loop, except for the wrapped optimiser and the paired gradients."""
    tx = arcl_jax.paired_optimizer(optax.adam(learning_rate))

    @nnx.jit
    def step(model: ViT, optimizer: nnx.Optimizer) -> None:
        _, grads = arcl.paired_value_and_grad(loss_fn, wrt=wrt)(model, masks, images, labels)
        optimizer.update(model, grads)

    optimizer = nnx.Optimizer(model, tx, wrt=wrt)
    for _ in range(40):
        step(model, optimizer)


def is_trained(path: tuple[Any, ...], _: Any) -> bool:
    """ARCL protects Wq, Wk and Wv, so nothing else below the head may move."""
    return "head" in path or path[-2:] in (
        ("query", "kernel"),
        ("key", "kernel"),
        ("value", "kernel"),
    )


if __name__ == "__main__":
    pixels, labels = (jnp.asarray(array[:256]) for array in load_digits(return_X_y=True))
    images, old = pixels.reshape(-1, 8, 8) / 16, labels < 5
    model = ViT(nnx.Rngs(0))
    train(model, 1e-2, nnx.Param, None, images[old], labels[old])

    before = attention(model, images[old])
    mean = arcl_jax.update_mask_mean(None, arcl_jax.image_masks(before))

    for name, masks in (("unmasked", None), ("masked", mean.mask)):
        student = nnx.clone(model)
        train(student, 1e-3, is_trained, masks, images[~old], labels[~old])
        after = attention(student, images[old])
        drift = arcl_jax.attention_drift(
            arcl_jax.rollout(after)[:, -1], arcl_jax.rollout(before)[:, -1]
        )
        print(f"{name}: attention on the old images drifts by {drift:.1f}%")
