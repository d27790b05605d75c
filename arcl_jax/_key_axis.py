"""The queries' gradient under a mask on the keys, from a routine that hides its attention matrix.

With w a weight for each key, the gradient wanted is ∇A·(w ⊙ K). Append w ⊙ K to K, and a block of
zeros to Q. The dot products stay as they were, and that block's gradient is the one wanted.
"""

import math

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array

from ._attention import Attend, call_frozen, masked_tokens, share_gradient

# What makes up for the doubled depth, in a routine that divides by the root of the depth.
DEFAULT_FACTOR = math.sqrt(2)
_FACTORS = (1.0, DEFAULT_FACTOR, 2.0)  # For a scale that is fixed, 1/√depth and 1/depth.
_TOLERANCE = 0.03  # Above bfloat16's rounding, and far below the error of the wrong factor.


def widened(
    query: Array, key: Array, value: Array, probe: Array, weight: Array, factor: float | Array
) -> tuple[Array, Array, Array]:
    """Returns Q, K and V at twice the depth. Attending to them sends ∇A·(w ⊙ K) to `probe`."""
    halves = (
        [query, share_gradient(jnp.zeros_like(query), probe)],
        [key, stop_gradient(masked_tokens(key, weight))],
        [value, jnp.zeros_like(value)],
    )
    query, key, value = (jnp.concatenate(pair, axis=-1) for pair in halves)
    return query * jnp.asarray(factor, query.dtype), key, value


def attend_with_probe(
    attend: Attend,
    query: Array,
    key: Array,
    value: Array,
    probe: Array,
    weight: Array,
    default_scale: bool,
) -> Array:
    """Returns `attend(query, key, value)` with its own gradients, and sends ∇A·(w ⊙ K) to `probe`.

    The widened call gives only the probe's gradient, so it cannot change the output.
    """
    constants = stop_gradient((query, key, value))
    factor = DEFAULT_FACTOR if default_scale else _measured_factor(attend, *constants)
    wide = call_frozen(attend, *widened(*constants, probe, weight, factor))
    return share_gradient(attend(query, key, value), wide[..., : value.shape[-1]])


def _measured_factor(attend: Attend, *qkv: Array) -> Array:
    """Returns the factor on Q with which widening keeps the routine's output, or NaN if none does.

    It tries random inputs, because real attention can be too flat or too peaked to tell by.
    """
    query, key, value = (
        jnp.zeros_like(x) + jnp.broadcast_to(jax.random.normal(own, x.shape[-3:], x.dtype), x.shape)
        for x, own in zip(qkv, jax.random.split(jax.random.key(0), 3), strict=True)
    )
    query *= query.shape[-1] ** -0.25  # The logits are then moderate at any scale from 1/√d to 1.
    expected = attend(query, key, value)
    weight = 2.0 * (jnp.arange(key.shape[-3]) % 2)[:, None, None]  # No one factor can undo these.

    def squares(x: Array) -> Array:
        return jnp.nansum(jnp.square(x.astype(jnp.float32)))  # A row of padding may be NaN.

    def error(factor: float) -> Array:
        wide = attend(*widened(query, key, value, query, weight, factor))
        return squares(wide[..., : value.shape[-1]] - expected)

    errors = jnp.stack([*map(error, _FACTORS)])
    is_best = jnp.arange(len(errors)) == errors.argmin()
    # A small scale makes the logits so flat that any factor comes close, so one must stand out.
    stands_out = 4 * errors.min() <= jnp.where(is_best, jnp.inf, errors).min()
    is_kept = stands_out & (errors.min() <= _TOLERANCE**2 * squares(expected))
    return stop_gradient(jnp.where(is_kept, (is_best * jnp.array(_FACTORS)).sum(), jnp.nan))
