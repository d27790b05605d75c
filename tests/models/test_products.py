import jax
import jax.numpy as jnp
import numpy as np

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
