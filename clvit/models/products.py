"""Matrix products that reach a CPU's bfloat16 instructions.

XLA uses those only for a product whose result is float32, and widens the inputs of any other.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_Rows = Float[Array, "rows inputs"]
_Kernel = Float[Array, "inputs outputs"]
_Result = Float[Array, "rows outputs"]


def product(rows: _Rows, kernel: _Kernel, *_: Any, **__: Any) -> _Result:
    """Returns `rows @ kernel`. It can be the `dot_general` of a `Dense` that is given a matrix."""
    if rows.dtype == jnp.bfloat16 and jax.default_backend() == "cpu":
        return _narrow_product(rows, kernel)
    return rows @ kernel


def _summed_wide(left: Array, right: Array) -> Array:
    return jnp.dot(left, right, preferred_element_type=jnp.float32).astype(left.dtype)


def _transposed(matrix: Array) -> Array:
    """XLA widens a product into which it folds a transpose, and it sees through a mere barrier."""
    return jax.lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.T.shape)


def _backward(inputs: tuple[_Rows, _Kernel], cotangent: _Result) -> tuple[_Rows, _Kernel]:
    # JAX's own rule would multiply by a float32 cotangent.
    rows, kernel = map(_transposed, inputs)
    return _summed_wide(cotangent, kernel), _summed_wide(rows, cotangent)


_narrow_product = jax.custom_vjp(_summed_wide)
_narrow_product.defvjp(lambda *inputs: (_summed_wide(*inputs), inputs), _backward)
