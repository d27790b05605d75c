"""Counts the floating-point operations of a program's matrix products and convolutions.

It reads the traced program, so unlike a time the count is the same on any hardware.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval


def count(function: Callable[..., Any], *arguments: Any, turns: int = 1) -> int:
    """Returns the operations of one call on all devices. A multiply-add counts as two.

    Dead code is not counted. A loop of dynamic length is assumed to run `turns` times.
    """
    traced = jax.make_jaxpr(function)(*arguments).jaxpr
    return _in_program(partial_eval.dce_jaxpr(traced, [True] * len(traced.outvars))[0], turns)


def _in_program(program: core.Jaxpr, turns: int) -> int:
    return sum(_in_equation(equation, turns) for equation in program.eqns)


def _in_equation(equation: Any, turns: int) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (axes, _), _ = params["dimension_numbers"]
        terms = math.prod(equation.invars[0].aval.shape[axis] for axis in axes)
        return 2 * terms * equation.outvars[0].aval.size
    if name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        terms = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        # A strided convolution's gradient spreads its input out, and the zeros cost nothing.
        return 2 * terms * equation.outvars[0].aval.size // math.prod(params["lhs_dilation"])
    if name.startswith("dot_product_attention_"):  # cuDNN's, on [batch, tokens, heads, depth].
        query, key = (variable.aval for variable in equation.invars[:2])
        # Like the plain routine: two products forward, and four backward.
        return (4 if "bwd" in name else 2) * 2 * query.size * key.shape[1]
    inner = [_in_program(program, turns) for program in core.jaxprs_in_params(params)]
    if name == "cond":
        return max(inner)
    if name == "while":
        return turns * sum(inner)
    if name == "shard_map":
        return params["mesh"].size * sum(inner)
    return (params["length"] if name == "scan" else 1) * sum(inner)
