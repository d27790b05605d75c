"""ARCL on a causal transformer in NNX, with its batches sharded over JAX's default mesh.

The model learns to predict the next byte of English, and then of Python code. Both texts ship with
Python. The second task is learned three times: without masks, with the first task's masks, and with
a constant mask of the same mean, which shows what a smaller step alone does.
"""

import argparse
import inspect
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import arcl_jax
from arcl_jax import nnx as arcl

WIDTH, LENGTH, BATCH, BYTES, START = 32, 32, 16, 128, "\x02"
FIRST, SECOND = (arcl_jax.paired_optimizer(optax.adam(rate)) for rate in (1e-2, 3e-3))


class Block(nnx.Module):
    """A causal block in which four query heads share two key heads."""

    def __init__(self, rngs: nnx.Rngs):
        self.norm1, self.norm2 = nnx.RMSNorm(WIDTH, rngs=rngs), nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, num_kv_heads=2, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 64, rngs=rngs), nnx.Linear(64, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norm1(x), is_causal=True)
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class Transformer(nnx.Module):
    """An ordinary small language model. Padding is on the right, where no token can see it."""

    def __init__(self, rngs: nnx.Rngs):
        self.embed = nnx.Embed(BYTES, WIDTH, rngs=rngs)
        self.positions = nnx.Param(0.1 * rngs.normal((1, LENGTH, WIDTH)))
        self.blocks = nnx.Sequential(Block(rngs), Block(rngs))
        self.norm, self.head = nnx.RMSNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, BYTES, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens, out_sharding=jax.P("data")) + self.positions[:, : tokens.shape[1]]
        return self.head(self.norm(self.blocks(x)))


def lines_of(text: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns training and held-out lines as rows of bytes, padded with zeros."""
    stripped = (line.strip() for line in text.splitlines() if line.isascii())
    lines = sorted({(START + line)[:LENGTH].ljust(LENGTH, "\0") for line in stripped if line})
    rows = np.random.default_rng(0).permutation([[*line.encode()] for line in lines])
    return rows[256:], rows[:256]


def sharded(rows: np.ndarray) -> jax.Array:
    """Splits a batch among the devices."""
    return jax.device_put(rows, jax.P("data"))


def bits_per_byte(model: Transformer, rows: jax.Array) -> jax.Array:
    """The loss, in which padding does not count."""
    targets = jax.nn.one_hot(rows[:, 1:], BYTES)
    losses = optax.softmax_cross_entropy(model(rows[:, :-1]), targets)
    return losses.mean(where=rows[:, 1:] != 0) / jnp.log(2)


@nnx.jit
def step(model: Transformer, optimizer: nnx.Optimizer, masks: Any, rows: jax.Array) -> None:
    """An ordinary step, except for the paired gradients."""
    _, grads = arcl.paired_value_and_grad(bits_per_byte, wrt=optimizer.wrt)(model, masks, rows)
    optimizer.update(model, grads)


@nnx.jit
def mean_of_masks(model: Transformer, rows: jax.Array) -> arcl_jax.MaskMean:
    """Every token predicts, so every token is a query."""
    attention = arcl.attention_maps(Transformer.__call__, model, rows)
    masks = arcl_jax.image_masks(attention, query="all", valid=rows != 0)
    return arcl_jax.update_mask_mean(None, masks)


evaluate = nnx.jit(bits_per_byte)


def is_qkv(path: tuple[Any, ...], _: Any) -> bool:
    """ARCL protects Wq, Wk and Wv, so the second task trains nothing else."""
    return path[-2:] in (("query", "kernel"), ("key", "kernel"), ("value", "kernel"))


def main(seed: int, steps: int) -> None:
    """Prints the held-out loss on both texts after each way of training."""
    english, code = lines_of("\n".join(topics.values())), lines_of(inspect.getsource(argparse))

    def train(name: str, optimizer: Any, model: Any, masks: Any, rows: Any, steps: int) -> None:
        for batch in np.random.default_rng(seed).choice(rows, (steps, BATCH)):
            step(model, optimizer, masks, sharded(batch))
        old, new = (evaluate(model, sharded(held_out)) for _, held_out in (english, code))
        print(f"{name}: {old:.3f} bits per byte on English, and {new:.3f} on Python")

    model = Transformer(nnx.Rngs(seed))
    optimizer = nnx.Optimizer(model, FIRST, wrt=nnx.Param)
    train("first task", optimizer, model, None, english[0], 3 * steps)
    mask = mean_of_masks(model, sharded(english[0][:256])).mask
    constant = jnp.broadcast_to(mask.mean(axis=-1, keepdims=True), mask.shape)
    for name, masks in (("unmasked", None), ("masked", mask), ("constant", constant)):
        student = nnx.clone(model)
        train(name, nnx.Optimizer(student, SECOND, wrt=is_qkv), student, masks, code[0], steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=200, help="of the second task")
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)  # So that a CPU has something to shard over too.
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        for seed in range(arguments.seeds):
            main(seed, arguments.steps)
