"""ARCL protects LoRA factors in an Equinox model. It needs only `arcl_jax` and Equinox.

Factors on Q and V learn to fit random targets: freely, with half of the tokens masked, and with
all of them. Attention of your own, in any framework, is protected in the same way.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import arcl_jax

WIDTH, TOKENS, HEADS, RANK = 16, 6, 2, 2


class LoRA(eqx.Module):
    """A low-rank addition that starts at zero."""

    down: jax.Array
    up: jax.Array

    def __init__(self, key: jax.Array):
        self.down, self.up = jax.random.normal(key, (WIDTH, RANK)) / 4, jnp.zeros((RANK, WIDTH))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x @ self.down @ self.up


def attend(
    factors: dict[str, LoRA], layer: eqx.nn.MultiheadAttention, mask: jax.Array | None, x: jax.Array
) -> jax.Array:
    """Runs `layer`, with its factors, on one image's tokens."""

    def project(x: jax.Array) -> list[jax.Array]:
        query = jax.vmap(layer.query_proj)(x) + factors["query"](x)
        value = jax.vmap(layer.value_proj)(x) + factors["value"](x)
        return [
            one.reshape(TOKENS, HEADS, -1) for one in (query, jax.vmap(layer.key_proj)(x), value)
        ]

    output, _ = arcl_jax.protected_attention(project, x, mask)
    return jax.vmap(layer.output_proj)(output.reshape(TOKENS, WIDTH))


def loss_fn(
    factors: dict[str, LoRA],
    layer: eqx.nn.MultiheadAttention,
    mask: jax.Array | None,
    batch: jax.Array,
) -> jax.Array:
    """Any loss will do."""
    inputs, targets = batch
    return jnp.square(jax.vmap(lambda x: attend(factors, layer, mask, x))(inputs) - targets).mean()


@eqx.filter_jit
def train(
    factors: dict[str, LoRA],
    layer: eqx.nn.MultiheadAttention,
    mask: jax.Array | None,
    batch: jax.Array,
) -> dict[str, LoRA]:
    """An ordinary training loop, except for the wrapped optimiser and the paired gradients."""
    tx = arcl_jax.paired_optimizer(optax.adam(1e-2))

    def step(_: int, carry: tuple) -> tuple:
        factors, state = carry
        _loss, grads = arcl_jax.paired_value_and_grad(loss_fn)(factors, layer, mask, batch)
        updates, state = tx.update(grads, state, factors)
        return optax.apply_updates(factors, updates), state

    return jax.lax.fori_loop(0, 20, step, (factors, tx.init(factors)))[0]


if __name__ == "__main__":
    keys = jax.random.split(jax.random.key(0), 4)
    layer = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=keys[0])
    factors = {"query": LoRA(keys[1]), "value": LoRA(keys[2])}
    batch = jax.random.normal(keys[3], (2, 8, TOKENS, WIDTH))
    for passing in (6, 3, 0):
        mask = jnp.arange(TOKENS) >= TOKENS - passing
        moved = optax.tree.norm(optax.tree.sub(train(factors, layer, mask, batch), factors))
        print(f"{passing} of {TOKENS} tokens pass gradient: the factors move by {moved:.3f}")
