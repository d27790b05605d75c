"""Recognises chains of optax transforms that would train without protection, and in silence.

A transform's arguments do not say what surrounds it, so this reads the states and the objects that
optax's own frames hold on the call stack. That happens while tracing. It changes no result: if
optax renames those variables, only the errors are lost.
"""

import traceback
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

_READY_MADE = "Or use arcl_jax.paired_optimizer(optimizer, every=...), which has the right order."


def check_place(state: optax.OptState) -> None:
    """Raises if the ratio, whose state this is, stands before the optimiser or with MultiSteps."""
    before, after = neighbours(state)
    if _is_inside_multi_steps() or _holds(before, optax.MultiStepsState):
        raise ValueError(
            "optax.MultiSteps averages only the plain gradient, so ARCL's ratio would be the last "
            f"micro-batch's. Use arcl_jax.accumulate_paired_gradients instead. {_READY_MADE}"
        )
    if _has_moments(after) and not _has_moments(before):
        raise ValueError(
            "scale_by_gradient_ratio stands before the optimiser, whose moments would undo the "
            f"mask. Put it last: optax.chain(optimizer, scale_by_gradient_ratio()). {_READY_MADE}"
        )


def neighbours(state: optax.OptState) -> tuple[list[Any], list[Any]]:
    """Returns the states of what runs before and after a transform, in all the chains around it."""
    before: list[Any] = []
    after: list[Any] = []
    for variables in _optax_frames():
        chain = variables.get("state")
        for index, link in enumerate(chain if type(chain) is tuple else ()):
            if any(node is state for node in jax.tree.leaves(link, lambda node: node is state)):
                before += chain[:index]
                after += chain[index + 1 :]
    return before, after


def _optax_frames() -> Iterator[Any]:
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("optax."):
            yield frame.f_locals


def _is_inside_multi_steps() -> bool:
    """MultiSteps of one step accumulates nothing, and is harmless."""
    return any(
        isinstance(variables.get("self"), optax.MultiSteps)
        and not (isinstance(steps := variables.get("k_steps", 1), int) and steps == 1)
        for variables in _optax_frames()
    )


def _has_moments(states: list[Any]) -> bool:
    """A mean or a sum of the finished updates is no optimiser, and nor is a step count."""
    harmless = (optax.EmaState, optax.ApplyEvery)
    leaves = jax.tree.leaves(states, lambda node: isinstance(node, harmless))
    return any(not isinstance(leaf, harmless) and jnp.ndim(leaf) for leaf in leaves)


def _holds(states: list[Any], kind: type) -> bool:
    nodes = jax.tree.leaves(states, lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)
