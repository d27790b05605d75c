"""Matrix products, written so that each kind of device reaches its fast instructions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from clvit import hardware

_Rows = Float[Array, "rows inputs"]
_Kernel = Float[Array, "inputs outputs"]
_Result = Float[Array, "rows outputs"]


def product(rows: _Rows, kernel: _Kernel, *_: Any, **__: Any) -> _Result:
    """Returns `rows @ kernel`. It can be the `dot_general` of a `Dense` that is given a matrix."""
    # XLA uses a CPU's bfloat16 instructions only for a product whose result is float32.
    if rows.dtype == jnp.bfloat16 and hardware.platform() == "cpu":
        return _bfloat16_product(rows, kernel)
    return rows @ kernel


def in_float32(subscripts: str, left: Array, right: Array) -> Array:
    """Returns an einsum in float32. On an accelerator its gradients keep the inputs' precision."""
    if left.dtype == jnp.bfloat16 and hardware.platform() != "cpu":
        return _float32_einsum(subscripts, left, right)
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32)


def unfused(array: Array) -> Array:
    """Keeps XLA from fusing the reshapes on one side of `array` into a product on the other.

    On a GPU, Triton cannot tile a product across two merged axes whose inner length is no power of
    two, such as 10 tokens of 12 heads, and the program then fails to compile.
    """
    return jax.lax.optimization_barrier(array) if hardware.platform() == "gpu" else array


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _float32_einsum(subscripts: str, left: Array, right: Array) -> Array:
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32)


@_float32_einsum.defjvp
def _bfloat16_jvp(
    subscripts: str, inputs: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """JAX's default rule would upcast both inputs, to multiply them by a float32 cotangent."""
    tangent = jax.jvp(functools.partial(jnp.einsum, subscripts), inputs, tangents)[1]
    return _float32_einsum(subscripts, *inputs), tangent.astype(jnp.float32)


def _dot_in_float32(left: Array, right: Array) -> Array:
    return jnp.dot(left, right, preferred_element_type=jnp.float32).astype(left.dtype)


def _transposed(matrix: Array) -> Array:
    """Transposes for real. XLA upcasts a product with a fused transpose, even across a barrier."""
    return jax.lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.T.shape)


def _backward(inputs: tuple[_Rows, _Kernel], cotangent: _Result) -> tuple[_Rows, _Kernel]:
    # JAX's own rule would multiply by a float32 cotangent.
    rows, kernel = map(_transposed, inputs)
    return _dot_in_float32(cotangent, kernel), _dot_in_float32(rows, cotangent)


_bfloat16_product = jax.custom_vjp(_dot_in_float32)
_bfloat16_product.defvjp(lambda *inputs: (_dot_in_float32(*inputs), inputs), _backward)
