"""Losses between a student's and a teacher's attention (equations 1-6 and 9-11).

Attention is the class token's, over patches alone, and each row sums to 1, as `query_attention`
gives it. Everything is computed in float32, and no gradient reaches a teacher.

A model with several class tokens, such as DyTox, adds an axis for them after the batch. Weights may
then have that axis too.
"""

import functools
import math
import warnings

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Bool, Float, Real

from ._mass import checks_mass

Attention = Float[ArrayLike, "batch *tokens heads patches"]
Weight = Real[ArrayLike, " batch"] | Real[ArrayLike, "batch _"]
Coefficient = Real[ArrayLike, ""]
Scalar = Float[jax.Array, ""]
_Rows = Float[jax.Array, "batch *tokens heads patches"]

_EPSILON = 1e-8
# A prefix whose exact sum is `mass` can fall a few float32 steps short of it.
_ROUNDING = 5e-7


@checks_mass
@jax.jit
def top_mass_mask(
    attention: Float[ArrayLike, "*rows patches"], mass: Coefficient
) -> Bool[jax.Array, "*rows patches"]:
    """Marks the fewest patches that together hold `mass` of each row (equations 1 and 2).

    Of patches that tie, the lower index is taken first.

    >>> top_mass_mask(jnp.array([[[0.2, 0.5, 0.2, 0.1]]]), 0.6).tolist()
    [[[True, True, False, False]]]
    """
    attention = jnp.asarray(attention, jnp.float32)
    descending = -jnp.sort(-attention, axis=-1, stable=False)
    too_small = jnp.cumsum(descending, axis=-1)[..., :-1] < mass - _ROUNDING
    count = 1 + too_small.sum(axis=-1, keepdims=True)
    least = jnp.take_along_axis(descending, count - 1, axis=-1)
    above, tied = attention > least, attention == least
    places_left = count - above.sum(axis=-1, keepdims=True)
    return above | (tied & (jnp.cumsum(tied, axis=-1) <= places_left))


def introspection_terms(
    student: Attention,
    snapshot: Attention,
    *,
    mass: Coefficient,
    alpha: Coefficient,
    beta: Coefficient,
    gamma: Coefficient,
    weight: Weight | None,
) -> dict[str, Scalar]:
    """Returns the three unweighted parts of `introspection_loss`, and the loss itself."""
    ours, theirs = _pair(student, snapshot)
    in_core = top_mass_mask(theirs, mass)
    outside = _restrict(ours, ~in_core)
    core = mean_over_batch(jnp.where(in_core, ours, 0).sum(-1), weight)
    uniformity = mean_over_batch((outside * _log(outside)).sum(-1), weight)
    cosine = mean_over_batch(1 - (_unit(ours) * _unit(theirs)).sum(-1), weight)
    return {
        "core": core,
        "uniformity": uniformity,
        "cosine": cosine,
        "introspection": alpha * core + beta * uniformity + gamma * cosine,
    }


@checks_mass
@jax.jit
def introspection_loss(
    student: Attention,
    snapshot: Attention,
    *,
    mass: Coefficient = 0.8,
    alpha: Coefficient = 1e-3,
    beta: Coefficient = 1e-2,
    gamma: Coefficient = 0.1,
    weight: Weight | None = None,
) -> Scalar:
    """Steers the student off the snapshot's peaks, but not off its direction (equations 3-6).

    Args:
        student: The attention being trained.
        snapshot: The attention of the model as it was before this task.
        mass: The share of the snapshot's attention that makes up its core (the paper's q).
        alpha: Weight of the student's mass on that core.
        beta: Weight of the student's negative entropy outside it.
        gamma: Weight of the cosine distance between the two.
        weight: Weight of each example in the mean. Padding takes 0.
    """
    return introspection_terms(
        student, snapshot, mass=mass, alpha=alpha, beta=beta, gamma=gamma, weight=weight
    )["introspection"]


@jax.jit
def positive_loss(
    student: Attention, snapshot: Attention, *, weight: Weight | None = None
) -> Scalar:
    """KL(snapshot ‖ student), averaged over examples and heads (equation 9)."""
    ours, theirs = _pair(student, snapshot)
    return mean_over_batch((theirs * (_log(theirs) - _log(ours))).sum(-1), weight)


@checks_mass
@functools.partial(jax.jit, static_argnames="per_head")
def asymmetric_loss(
    student: Attention,
    hippocampal: Attention,
    *,
    mass: Coefficient = 0.8,
    per_head: bool = True,
    weight: Weight | None = None,
) -> Scalar:
    """Penalises the student only where it under-attends the teacher's anchor (equations 10, 11).

    Args:
        student: The attention being trained.
        hippocampal: The attention of the model that Phase I produced.
        mass: The share of the teacher's attention that makes up its anchor (the paper's rho).
        per_head: Whether each head has its own anchor, or all take that of the heads' mean.
        weight: Weight of each example in the mean. Padding takes 0.
    """
    ours, theirs = _pair(student, hippocampal)
    anchor = top_mass_mask(theirs if per_head else theirs.mean(axis=-2, keepdims=True), mass)
    ours, theirs = _restrict(ours, anchor), _restrict(theirs, anchor)
    shortfall = jnp.where(ours < theirs, theirs * (_log(theirs) - _log(ours)), 0)
    return mean_over_batch(shortfall.sum(-1), weight)


def mean_over_batch(values: Float[jax.Array, "..."], weight: Weight | None) -> Scalar:
    """Averages over all axes, with `weight` on the leading ones. Padding alone gives 0."""
    if weight is None or values.ndim == 0:
        return values.mean()
    weight = jnp.asarray(weight, jnp.float32)
    means = values.reshape(*weight.shape, -1).mean(-1)
    return (means * weight).sum() / jnp.where(weight.any(), weight.sum(), 1)


def _pair(student: ArrayLike, teacher: ArrayLike) -> tuple[_Rows, _Rows]:
    student, teacher = jnp.asarray(student, jnp.float32), jnp.asarray(teacher, jnp.float32)
    if student.ndim not in (3, 4) or student.shape != teacher.shape:
        raise ValueError(
            "Attention must be [batch, heads, patches] for student and teacher alike; "
            f"got {student.shape} and {teacher.shape}."
        )
    heads, patches = student.shape[-2:]
    # Several class tokens have four axes too, but their patches are most often a square's.
    if student.ndim == 4 and heads == patches and math.isqrt(patches) ** 2 != patches:
        warnings.warn(
            f"Attention of shape {student.shape} is read as [batch, class tokens, heads, patches]. "
            "From whole maps, take the class token's row with hc2d_jax.query_attention.",
            stacklevel=2,
        )
    return student, jax.lax.stop_gradient(teacher)


def _restrict(rows: _Rows, mask: Bool[jax.Array, "batch *tokens #heads patches"]) -> _Rows:
    kept = jnp.where(mask, rows, 0)
    return kept / (kept.sum(-1, keepdims=True) + _EPSILON)


def _unit(rows: _Rows) -> _Rows:
    return rows * jax.lax.rsqrt(jnp.square(rows).sum(-1, keepdims=True) + _EPSILON**2)


def _log(rows: _Rows) -> _Rows:
    return jnp.log(rows + _EPSILON)
