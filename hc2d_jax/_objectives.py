"""The objectives of HC2D's two phases (equations 7, 8 and 12)."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

from ._attention import (
    Attention,
    Coefficient,
    Scalar,
    Weight,
    asymmetric_loss,
    introspection_terms,
    mean_over_batch,
    positive_loss,
)
from ._mass import checks_mass, unchecked

ApplyFn = Callable[..., tuple[Any, Attention] | tuple[Any, Attention, PyTree]]
ClassificationLoss = Callable[[Any, Any], Float[Array, " batch"]]


def _cross_entropy(
    logits: Float[Array, "batch classes"], labels: Int[Array, " batch"]
) -> Float[Array, " batch"]:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)


@checks_mass
@functools.partial(jax.jit, static_argnames=("apply_fn", "classification_loss"))
def separation_loss(
    params: PyTree,
    snapshot_params: PyTree,
    batch: Mapping[str, Any],
    *,
    apply_fn: ApplyFn,
    lambda_ind: Coefficient = 40.0,
    mass: Coefficient = 0.8,
    alpha: Coefficient = 1e-3,
    beta: Coefficient = 1e-2,
    gamma: Coefficient = 0.1,
    classification_loss: ClassificationLoss = _cross_entropy,
) -> tuple[Scalar, dict[str, Any]]:
    """Phase I, pattern separation: classification + `lambda_ind` · introspection (equation 8).

    The parameters that this phase ends with are the hippocampal teacher of Phase II.

    Args:
        params: The student's parameters.
        snapshot_params: The model as it was before this task.
        batch: Holds "image" (whatever `apply_fn` takes, such as a frozen encoder's tokens),
            "label" and, optionally, each example's "weight". If it holds "snapshot_attention",
            the snapshot is not run and `snapshot_params` may be None. "snapshot_weight", as
            [batch, tokens], replaces "weight" in that teacher's terms, and so can leave out the
            class tokens that the snapshot lacks. "student_kwargs" and "snapshot_kwargs" are dicts
            of arrays that `apply_fn` gets as keyword arguments in that network's pass alone, such
            as a dropout key or batch statistics.
        apply_fn: Maps (params, inputs) to (logits, attention over patches), and may return
            its new state third. It is static under jit, so pass the same function each time.
        lambda_ind: Weight of the introspection loss. The paper gives no λ. The defaults were
            tuned on a small model, where each term's gradient is of the cross-entropy's order.
        mass: See `introspection_loss`.
        alpha: See `introspection_loss`.
        beta: See `introspection_loss`.
        gamma: See `introspection_loss`.
        classification_loss: Maps (logits, labels) to each example's loss. Static too.

    Returns:
        The loss, and its terms before weighting: "classification", "introspection", and the
        latter's parts "core", "uniformity" and "cosine". The student's new state, if any, is
        among them as "state".
    """
    logits, student, state = _student(params, batch, apply_fn)
    snapshot, weight = _teacher("snapshot", snapshot_params, batch, apply_fn)
    terms = introspection_terms(
        student, snapshot, mass=mass, alpha=alpha, beta=beta, gamma=gamma, weight=weight
    )
    losses = classification_loss(logits, batch["label"])
    terms["classification"] = mean_over_batch(losses, batch.get("weight"))
    return terms["classification"] + lambda_ind * terms["introspection"], terms | state


@checks_mass
@functools.partial(jax.jit, static_argnames=("apply_fn", "classification_loss", "per_head"))
def consolidation_loss(
    params: PyTree,
    snapshot_params: PyTree,
    hippocampal_params: PyTree,
    batch: Mapping[str, Any],
    *,
    apply_fn: ApplyFn,
    lambda_pos: Coefficient = 3.0,
    lambda_neg: Coefficient = 4.0,
    mass: Coefficient = 0.8,
    per_head: bool = True,
    classification_loss: ClassificationLoss = _cross_entropy,
) -> tuple[Scalar, dict[str, Any]]:
    """Phase II, consolidation: classification + both teachers' attention losses (equation 12).

    Args:
        params: The student's parameters. Start them where Phase I started, not where it ended.
        snapshot_params: The model as it was before this task.
        hippocampal_params: The model that Phase I produced.
        batch: As in `separation_loss`. "hippocampal_attention", "hippocampal_weight" and
            "hippocampal_kwargs" do the same for the other teacher.
        apply_fn: As in `separation_loss`.
        lambda_pos: Weight of `positive_loss`, against the snapshot.
        lambda_neg: Weight of `asymmetric_loss`, against the hippocampal teacher.
        mass: See `asymmetric_loss`.
        per_head: See `asymmetric_loss`.
        classification_loss: As in `separation_loss`.

    Returns:
        The loss, and its terms before weighting: "classification", "positive" and "asymmetric".
        "state" is as in `separation_loss`.
    """
    logits, student, state = _student(params, batch, apply_fn)
    losses = classification_loss(logits, batch["label"])
    classification = mean_over_batch(losses, batch.get("weight"))
    snapshot, weight = _teacher("snapshot", snapshot_params, batch, apply_fn)
    positive = positive_loss(student, snapshot, weight=weight)
    hippocampal, weight = _teacher("hippocampal", hippocampal_params, batch, apply_fn)
    asymmetric = unchecked(asymmetric_loss)(
        student, hippocampal, mass=mass, per_head=per_head, weight=weight
    )
    terms = {"classification": classification, "positive": positive, "asymmetric": asymmetric}
    return classification + lambda_pos * positive + lambda_neg * asymmetric, terms | state


def _student(
    params: PyTree, batch: Mapping[str, Any], apply_fn: ApplyFn
) -> tuple[Any, Attention, dict[str, PyTree]]:
    logits, attention, *state = apply_fn(params, batch["image"], **batch.get("student_kwargs", {}))
    return logits, attention, {"state": state[0]} if state else {}


def _teacher(
    name: str, params: PyTree, batch: Mapping[str, Any], apply_fn: ApplyFn
) -> tuple[Attention, Weight | None]:
    attention = batch.get(f"{name}_attention")
    if attention is None:
        options = batch.get(f"{name}_kwargs", {})
        attention = apply_fn(jax.lax.stop_gradient(params), batch["image"], **options)[1]
    return attention, batch.get(f"{name}_weight", batch.get("weight"))
