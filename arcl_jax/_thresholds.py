"""Where a map's background ends and its attention region begins (equation 10)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.signal import fftconvolve
from jaxtyping import Array, ArrayLike, Float

from ._options import check_choice

RULES = ("released", "paper", "fixed")
_FIXED_SHARE = 0.2
# The released rule's constants. The offset is absolute, so it matters more with more patches.
_GRID_POINTS, _SIGMA, _OFFSET = 10_000, 20, 0.001

_Sorted = Float[Array, " patches"]
_Scalar = Float[Array, ""]


@functools.partial(jax.jit, static_argnames="rule")
def threshold(
    maps: Float[ArrayLike, "*maps patches"], *, rule: str = "released"
) -> Float[Array, "*maps"]:
    """Returns each map's threshold τ.

    Args:
        maps: What `rollout` returns.
        rule: "paper" takes the sorted value with the least second difference. "released" takes the
            value where the smoothed rank, as a function of value, bends down most, less 0.001.
            "fixed" takes the least of the top 20%. Gradient passes below τ; under "released", at
            τ too.
    """
    check_choice("rule", rule, RULES)
    values = jnp.sort(jnp.asarray(maps, jnp.float32), axis=-1)
    if values.shape[-1] < 3:
        raise ValueError(f"A threshold needs 3 patches or more; got {values.shape[-1]}.")
    if rule == "fixed":
        return values[..., -max(1, round(_FIXED_SHARE * values.shape[-1]))]
    return jnp.vectorize(_paper if rule == "paper" else _released, signature="(n)->()")(values)


def _paper(values: _Sorted) -> _Scalar:
    return values[1 + jnp.argmin(jnp.diff(values, n=2))]


def _released(values: _Sorted) -> _Scalar:
    span = values[-1] - values[0]
    knots = (values - values[0]) / jnp.where(span > 0, span, 1)
    grid = jnp.linspace(0, 1, _GRID_POINTS)
    below = jnp.clip(jnp.searchsorted(knots, grid, side="right") - 1, 0, len(knots) - 2)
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
    return values[0] + span * grid[jnp.argmin(jnp.asarray(jnp.gradient(slope)))] - _OFFSET
