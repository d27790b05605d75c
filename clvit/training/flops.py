"""Counts the floating-point operations of a program's matrix products and convolutions.

It reads the traced program, so unlike a time the count is the same on any hardware.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core


def count(function: Callable[..., Any], *arguments: Any) -> int:
    """Returns those of one call, on all devices. A multiplication and its addition are two."""
    return _in_program(jax.make_jaxpr(function)(*arguments).jaxpr)


def _in_program(program: core.Jaxpr) -> int:
    return sum(map(_in_equation, program.eqns))


def _in_equation(equation: Any) -> int:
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
    inner = [*map(_in_program, core.jaxprs_in_params(params))]
    if name == "cond":
        return max(inner)
    if name == "shard_map":
        return params["mesh"].size * sum(inner)
    return (params["length"] if name == "scan" else 1) * sum(inner)
