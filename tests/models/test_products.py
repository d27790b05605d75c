import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from clvit.models.products import product


def test_a_bfloat16_product_and_its_gradients_are_exact_on_small_whole_numbers():
    rng = np.random.default_rng(0)
    rows, kernel, cotangent = (rng.integers(-4, 5, shape) for shape in ((3, 5), (5, 2), (3, 2)))
    result, backward = jax.vjp(product, jnp.bfloat16(rows), jnp.bfloat16(kernel))
    found = result, *backward(jnp.bfloat16(cotangent))
    expected = rows @ kernel, cotangent @ kernel.T, rows.T @ cotangent
    for ours, right in zip(found, expected, strict=True):
        assert ours.dtype == jnp.bfloat16
        np.testing.assert_array_equal(ours.astype(int), right)


def test_the_backward_products_stay_as_narrow_as_the_forward_one():
    def widened(function, *operands):
        program = jax.jit(function).lower(*operands).compile().as_text()
        types = dict(re.findall(r"(%\S+) = (\w+)\[", program))
        return [types[left] == "f32" for left in re.findall(r" dot\((%[^,]+),", program)]

    rows, kernel, cotangent = (
        jnp.ones(shape, jnp.bfloat16) for shape in ((192, 128), (128, 256), (192, 256))
    )
    if widened(product, rows, kernel) == [True]:
        pytest.skip("This processor has no bfloat16 products.")
    backward = jax.vjp(product, rows, kernel)[1]
    assert widened(lambda backward, x: backward(x), backward, cotangent) == [False, False]
