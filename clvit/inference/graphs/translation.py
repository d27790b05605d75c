"""Traces a JAX function, and translates the traced operations into ONNX operators."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval
from jaxtyping import Array, Float, PyTree

from clvit import hardware
from clvit.inference.graphs import fusions, nodes, primitives
from clvit.inference.graphs.nodes import Node, Untranslatable

# The primitives that only call a function, each with the parameter that holds it.
_CALLS = {
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}


def translate(
    function: Callable[..., PyTree], weights: Mapping[str, np.ndarray], *inputs: Node
) -> PyTree:
    """Returns `function(weights, *inputs)`, a function of one image, with a `Node` for each array.

    Raises:
        Untranslatable: If its results need a primitive that has no rule.
    """
    narrowed = (
        np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in weights.values()
    )
    arguments = (dict(zip(weights, map(nodes.weight, weights, narrowed), strict=True)), *inputs)
    kinds = jax.tree.map(lambda node: jax.ShapeDtypeStruct(node.shape, node.dtype), arguments)
    # Trace for a CPU, because GPU code has optimisation barriers that ONNX lacks.
    with nn.intercept_methods(_with_whole_norms), hardware.assuming("cpu"):
        traced, results = jax.make_jaxpr(function, return_shape=True)(*kinds)
    needed, _ = partial_eval.dce_jaxpr(
        traced.jaxpr, [True] * len(traced.out_avals), instantiate=True
    )
    outputs = _evaluate(needed, traced.consts, jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _evaluate(jaxpr: core.Jaxpr, consts: Sequence[Any], inputs: Sequence[Node]) -> list[Node]:
    given = [*map(nodes.constant, consts), *inputs]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(var: Any) -> Node:
        is_literal = isinstance(var, core.Literal)
        return nodes.constant(var.val, var.aval.dtype) if is_literal else known[var]

    for step in jaxpr.eqns:
        results = _step(step, [*map(read, step.invars)])
        for var, node in zip(step.outvars, results, strict=True):
            kind: Any = var.aval
            known[var] = primitives.cast(nodes.reshape(fusions.fused(node), kind.shape), kind.dtype)
    return [*map(read, jaxpr.outvars)]


def _step(step: core.JaxprEqn, operands: list[Node]) -> Sequence[Node]:
    name, params = step.primitive.name, step.params
    # Under `vmap` a norm may have a stack of scales, which the operator cannot take.
    if name == "jit" and params["name"] == "_layer_norm" and len(operands[1].shape) == 1:
        x, scale, bias, epsilon = operands
        number = float(epsilon.attributes["value"])
        return [nodes.apply("LayerNormalization", x, scale, bias, shape=x.shape, epsilon=number)]
    if name in _CALLS:
        called = params[_CALLS[name]]
        return _evaluate(getattr(called, "jaxpr", called), getattr(called, "consts", ()), operands)
    if name not in primitives.RULES:
        raise Untranslatable(f"JAX's {name}")
    kind: Any = step.outvars[0].aval
    results = primitives.RULES[name](kind.shape, *operands, **params)
    return [results] if isinstance(results, Node) else results


def _with_whole_norms(
    call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], context: Any
) -> Any:
    """Keeps each plain `LayerNorm` one step of the trace. Runtimes have a fast kernel for it."""
    norm = context.module
    is_norm = type(norm) is nn.LayerNorm and context.method_name == "__call__" and not kwargs
    if not (is_norm and norm.use_scale and norm.use_bias and norm.reduction_axes == -1):
        return call(*args, **kwargs)
    scale, bias = map(functools.partial(norm.get_variable, "params"), ("scale", "bias"))
    return _layer_norm(*args, scale, bias, norm.epsilon)


@jax.jit
def _layer_norm(
    x: Float[Array, "*rows width"],
    scale: Float[Array, " width"],
    bias: Float[Array, " width"],
    epsilon: float,
) -> Float[Array, "*rows width"]:
    with jax.numpy_rank_promotion("allow"):
        return jax.nn.standardize(x, epsilon=epsilon) * scale + bias
