"""Compares the ways to take ARCL's two gradients: python -m benchmarks.arcl_gradients

Each way differentiates the same Transformer blocks by Wq, Wk and Wv. The script checks that they
agree, and prints XLA's count of FLOPs and the CPU time, as multiples of an ordinary gradient's.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

import arcl_jax
from arcl_jax._attention import softmax_attention

_DEPTH = 64  # Of each head.
# Maps (the layer's number, the normalised tokens) to the attention's output.
_Attention = Callable[[int, Array], Array]


def _project(kernel: Array, x: Array) -> list[Array]:
    rows = x.reshape(-1, x.shape[-1]) @ kernel
    return [part.reshape(*x.shape[:2], -1, _DEPTH) for part in jnp.split(rows, 3, axis=-1)]


def _loss(attention: _Attention, frozen: PyTree) -> Array:
    x = frozen["x"]
    for layer, (out, up, down) in enumerate(frozen["blocks"]):
        x += attention(layer, jax.nn.standardize(x)).reshape(x.shape) @ out
        x += jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
    return jnp.square(x).mean()


def ordinary(kernels: list[Array], frozen: PyTree) -> PyTree:
    """Returns the plain gradients alone."""

    def loss(kernels: list[Array]) -> Array:
        return _loss(lambda layer, x: softmax_attention(*_project(kernels[layer], x)), frozen)

    return jax.grad(loss)(kernels)


def probes(kernels: list[Array], frozen: PyTree, **options: Any) -> PyTree:
    """Returns the plain and the masked gradients by `paired_attention`."""

    def loss(kernels: list[Array], probes: list[Array]) -> Array:
        def attention(layer: int, x: Array) -> Array:
            query, key, value = _project(kernels[layer], x)
            own = _project(probes[layer], jax.lax.stop_gradient(x))
            return arcl_jax.paired_attention(query, key, value, own, frozen["mask"], **options)

        return _loss(attention, frozen)

    return jax.grad(loss, (0, 1))(kernels, kernels)


def lanes(kernels: list[Array], frozen: PyTree, **options: Any) -> PyTree:
    """Returns the plain and the masked gradients by `protected_attention`, as the adapters do."""

    def loss(kernels: list[Array]) -> Array:
        def attention(layer: int, x: Array) -> Array:
            project = functools.partial(_project, kernels[layer])
            return arcl_jax.protected_attention(project, x, frozen["mask"], **options)[0]

        return _loss(attention, frozen)

    pairs = arcl_jax.paired_value_and_grad(loss)(kernels)[1]
    return [pair.plain for pair in pairs], [pair.masked for pair in pairs]


def inputs(batch: int, tokens: int, width: int, blocks: int) -> tuple[list[Array], PyTree]:
    """Returns random kernels of Q, K and V, and all else that the loss needs."""
    rng = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> np.ndarray:
        return rng.standard_normal((rows * width, columns * width), "f4") / (rows * width) ** 0.5

    frozen = {
        "x": rng.standard_normal((batch, tokens, width), "f4"),
        "mask": rng.random(tokens, "f4"),
        "blocks": [(matrix(1, 1), matrix(1, 4), matrix(4, 1)) for _ in range(blocks)],
    }
    return jax.device_put(([matrix(1, 3) for _ in range(blocks)], frozen))


def compare(ways: dict[str, Callable[..., PyTree]], arguments: Any, rounds: int) -> None:
    """Prints each way's costs over the first way's. A name ends with the axis that it masks."""
    programs = {name: jax.jit(way).lower(*arguments).compile() for name, way in ways.items()}
    expected: dict[str, np.ndarray] = {}
    for name, program in programs.items():
        found = np.asarray(program(*arguments))
        first = expected.setdefault(name.split()[-1], found)
        np.testing.assert_allclose(found, first, atol=1e-3 * np.abs(first).max(), err_msg=name)

    seconds = dict.fromkeys(ways, np.inf)
    for name in [*ways] * rounds:  # They take turns, so that a busy machine slows all alike.
        start = time.process_time()
        jax.block_until_ready(programs[name](*arguments))
        seconds[name] = min(seconds[name], time.process_time() - start)
    costs: dict[str, Any] = {name: program.cost_analysis() for name, program in programs.items()}
    base = next(iter(ways))
    print(f"{base}: {costs[base]['flops'] / 1e9:.1f} GFLOP, {seconds[base]:.3f} s")
    for name in [*ways][1:]:
        flops = costs[name]["flops"] / costs[base]["flops"]
        print(f"{name}: {flops:.2f} of its FLOPs, {seconds[name] / seconds[base]:.2f} of its time")


def main() -> None:
    """Compares both engines on both axes, by default at the width and length of ViT-S/16."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {
        "batch": 2,
        "tokens": 197,
        "width": 384,
        "blocks": 4,
        "rounds": 7,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = vars(parser.parse_args())
    ways: dict[str, Callable[..., PyTree]] = {"ordinary": ordinary}
    for axis in ("query", "key"):
        for engine in (probes, lanes):
            ways[f"{engine.__name__}, {axis}"] = functools.partial(engine, axis=axis)
    rounds = sizes.pop("rounds")
    compare(ways, inputs(**sizes), rounds)


if __name__ == "__main__":
    main()
