"""Where a map turns from background to peak (equation 10)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.signal import fftconvolve
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from ._attention import check_choice

_FIXED_FRACTION = 0.2
# The released rule's constants.
_GRID_POINTS, _SIGMA, _OFFSET = 10_000, 20, 0.001
# A map sums to at most 1, so in a long sequence the offset would exceed most values and mask every
# token. Past this many patches it shrinks as the values do.
_OFFSET_PATCHES = 256

_Sorted = Float[Array, " patches"]  # The first `count` are the map's, and the rest are infinite.
_Count = Int[Array, ""]
_Scalar = Float[Array, ""]


@functools.partial(jax.jit, static_argnames="rule")
def threshold(
    maps: Float[ArrayLike, "*maps patches"],
    *,
    rule: str = "released",
    valid: Shaped[ArrayLike, "*#maps patches"] | None = None,
) -> Float[Array, "*maps"]:
    """Returns each map's threshold τ.

    Args:
        maps: What `rollout` returns.
        rule: "paper" takes the sorted value with the least second difference. "released" takes the
            value where the smoothed rank, as a function of value, bends down most, less 0.001, or
            less 0.256 / patches if that is smaller. "knee" takes that value itself. "fixed" takes
            the least of the top 20%. Gradient passes below τ, and under the two rules that find
            a bend in the rank, at τ too.
        valid: Is false for padding, which does not count. It broadcasts against `maps`. A map with
            fewer than 3 other values gets -∞, so all of them are protected.
    """
    check_choice("rule", rule, _RULES)
    maps = jnp.asarray(maps, jnp.float32)
    if maps.shape[-1] < 3:
        raise ValueError(f"A threshold needs 3 patches or more; got {maps.shape[-1]}.")
    is_valid = jnp.ones_like(maps, bool) & (True if valid is None else jnp.asarray(valid, bool))
    values, count = jnp.sort(jnp.where(is_valid, maps, jnp.inf), axis=-1), is_valid.sum(axis=-1)
    found = jnp.vectorize(_RULES[rule], signature="(n),()->()")(values, count)
    return jnp.where(count < 3, -jnp.inf, found)


def _fixed(values: _Sorted, count: _Count) -> _Scalar:
    return values[count - jnp.maximum(1, jnp.round(_FIXED_FRACTION * count).astype(count.dtype))]


def _paper(values: _Sorted, count: _Count) -> _Scalar:
    bends = jnp.diff(values, n=2)
    return values[1 + jnp.argmin(jnp.where(jnp.arange(len(bends)) < count - 2, bends, jnp.inf))]


def _released(values: _Sorted, count: _Count) -> _Scalar:
    return _knee(values, count) - _OFFSET * jnp.minimum(1, _OFFSET_PATCHES / count)


def _knee(values: _Sorted, count: _Count) -> _Scalar:
    span = values[count - 1] - values[0]
    knots = (values - values[0]) / jnp.where(span > 0, span, 1)
    grid = jnp.linspace(0, 1, _GRID_POINTS)
    below = _last_at_most(knots, grid, count - 2)
    gap = knots[below + 1] - knots[below]
    fraction = jnp.where(gap > 0, (grid - knots[below]) / gap, 1)

    # The rank is `below + fraction`. Differencing it before smoothing gives the same curve, and
    # keeps the digits that float32 would lose to a rank in the hundreds.
    rises = jnp.diff(below).astype(jnp.float32) + jnp.diff(fraction)
    radius, zero = 4 * _SIGMA, jnp.zeros(1)
    reflected = jnp.concatenate(
        [-rises[: radius - 1][::-1], zero, rises, zero, -rises[:-radius:-1]]
    )
    gaussian = np.exp(-0.5 * (np.arange(-radius, radius + 1) / _SIGMA) ** 2, dtype=np.float32)
    smooth = fftconvolve(reflected, gaussian, mode="valid")
    slope = jnp.concatenate([smooth[:1], (smooth[:-1] + smooth[1:]) / 2, smooth[-1:]])
    is_bend = jnp.arange(_GRID_POINTS) == jnp.argmin(jnp.asarray(jnp.gradient(slope)))
    # An Explicit mesh refuses to index the replicated grid by a sharded position.
    return values[0] + span * jnp.where(is_bend, grid, 0).max()


def _last_at_most(knots: _Sorted, grid: Array, limit: _Count) -> Array:
    """A binary search. In JAX 0.10, `jnp.searchsorted` fails under vmap on an Explicit mesh."""
    found = jnp.zeros(len(grid), limit.dtype)
    for bit in reversed(range(len(knots).bit_length())):
        tried = jnp.minimum(found + 2**bit, limit)
        found = jnp.where(knots[tried] <= grid, tried, found)
    return found


_RULES = {"released": _released, "knee": _knee, "paper": _paper, "fixed": _fixed}
