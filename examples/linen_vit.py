"""ARCL on an unmodified Linen model. It needs only `arcl_jax`, and not the rest of clvit.

The model learns the digits 0-4, then 5-9: once freely, and once with the first task's masks.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

import arcl_jax
from arcl_jax import linen as arcl


class ViT(nn.Module):
    """An ordinary small ViT."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(32, (2, 2), strides=2)(images[..., None]).reshape(len(images), 16, 32)
        x = jnp.pad(x, ((0, 0), (1, 0), (0, 0)))  # The class token's place.
        x += self.param("positions", nn.initializers.normal(), (1, 17, 32))
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(num_heads=2)(nn.LayerNorm()(x))
            x += nn.Dense(32)(nn.gelu(nn.Dense(64)(nn.LayerNorm()(x))))
        return nn.Dense(10, name="head")(nn.LayerNorm()(x[:, 0]))


model = ViT()


def loss_fn(params: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
    """Any loss will do."""
    return optax.softmax_cross_entropy_with_integer_labels(
        model.apply(params, images), labels
    ).mean()


@jax.jit
def attention(params: Any, images: jax.Array) -> jax.Array:
    """Returns [batch, layers, heads, tokens, tokens]."""
    return arcl.attention_maps(model.apply, params, images)


def train(
    params: Any, optimizer: Any, masks: jax.Array | None, images: jax.Array, labels: jax.Array
) -> Any:
    """An ordinary training loop, except for the wrapped optimiser and the paired gradients."""
    tx = arcl_jax.paired_optimizer(optimizer)

    @jax.jit
    def step(params: Any, state: Any) -> tuple[Any, Any]:
        _, grads = arcl.paired_value_and_grad(loss_fn)(params, masks, images, labels)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(40):
        params, state = step(params, state)
    return params


def is_frozen(path: Any, _: jax.Array) -> bool:
    """ARCL protects Wq, Wk and Wv, so nothing else below the head may move."""
    names = [key.key for key in path]
    is_qkv = names[-2:] in (["query", "kernel"], ["key", "kernel"], ["value", "kernel"])
    return not (is_qkv or "head" in names)


if __name__ == "__main__":
    pixels, labels = (jnp.asarray(array[:256]) for array in load_digits(return_X_y=True))
    images, old = pixels.reshape(-1, 8, 8) / 16, labels < 5
    params = jax.jit(model.init)(jax.random.key(0), images)
    params = train(params, optax.adam(1e-2), None, images[old], labels[old])

    before = attention(params, images[old])
    mean = arcl_jax.update_mask_mean(None, arcl_jax.image_masks(before))

    optimizer = optax.selective_transform(
        optax.adam(1e-3), freeze_mask=jax.tree.map_with_path(is_frozen, params)
    )
    for name, masks in (("unmasked", None), ("masked", mean.mask)):
        after = attention(train(params, optimizer, masks, images[~old], labels[~old]), images[old])
        drift = arcl_jax.attention_drift(
            arcl_jax.rollout(after)[:, -1], arcl_jax.rollout(before)[:, -1]
        )
        print(f"{name}: attention on the old images drifts by {drift:.1f}%")
