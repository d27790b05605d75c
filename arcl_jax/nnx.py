"""ARCL for any model built on `flax.nnx.MultiHeadAttention`, with no change to it.

The layers are those whose queries and keys are equally many, in the order in which they first run.
A layer under `nnx.scan` counts once for each iteration. The notes on scans in `arcl_jax.linen` hold
here too, and the extra leaf appears under a scan that slices only `nnx.Param`.
"""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PyTree

from . import _adapter
from ._adapter import Hook, Inject, Masks, Where
from ._protection import rejoin_all

__all__ = ["attention_maps", "paired_value_and_grad"]


def attention_maps(
    apply_fn: Callable[..., PyTree],
    model: nnx.Module,
    *args: Any,
    where: Where = None,
    **kwargs: Any,
) -> Float[Array, "batch layers heads tokens tokens"]:
    """Returns the attention probabilities in `apply_fn(model, *args, **kwargs)`. Call it under jit.

    The arguments are as in `arcl_jax.linen.attention_maps`, with the model for its parameters.
    """
    params, runs = _split(lambda model: apply_fn(model, *args, **kwargs), model, where, nnx.Param)
    maps, changed = _adapter.attention_maps(runs, params)
    nnx.update(model, changed)
    return maps


def paired_value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    axis: str = "query",
    has_aux: bool = False,
    where: Where = None,
    wrt: Any = nnx.Param,
) -> Callable[..., tuple[Any, PyTree]]:
    """Like `nnx.value_and_grad`, but gives the masked gradient too, in the same backward pass.

    It is `arcl_jax.linen.paired_value_and_grad` with the model for its parameters. `wrt` filters
    what is differentiated; give `nnx.Optimizer` the same.
    """

    def paired(
        model: nnx.Module, masks: Masks | None, *args: Any, **kwargs: Any
    ) -> tuple[Any, PyTree]:
        params, runs = _split(lambda model: loss_fn(model, *args, **kwargs), model, where, wrt)
        value, grads, changed = _adapter.paired_gradients(runs, params, masks, axis, has_aux)
        nnx.update(model, changed)
        return value, grads

    return paired


class _Injected(nnx.Variable):
    """The injected array. It is no `Param`, so a loss that reads the parameters does not see it."""


def _split(
    function: Callable[[Any], Any], model: nnx.Module, where: Where, wrt: Any
) -> tuple[PyTree, list[_adapter.Run]]:
    """Returns what is differentiated, and the ways to run `function` on a copy of the model."""
    parts: Any = nnx.split(model, wrt, ...)
    graph, params, rest = parts

    def run(kind: type, params: PyTree, inject: Inject, hook: Hook) -> tuple[Any, PyTree]:
        clone = nnx.merge(graph, params, rest, copy=True)
        before = {path: jax.tree.leaves(one) for path, one in nnx.to_flat_state(nnx.state(clone))}
        for path, node in [*nnx.iter_graph(clone)]:
            name = "/".join(map(str, path))
            if isinstance(node, nnx.MultiHeadAttention) and (where is None or where(name)):
                _inject(node, name, kind, inject, hook)
        output = function(clone)
        # The call may have changed state, such as random streams and batch statistics.
        changed = [
            (path, variable)
            for path, variable in nnx.to_flat_state(nnx.state(clone))
            if any(map(operator.is_not, before.get(path, ()), jax.tree.leaves(variable)))
        ]
        return output, nnx.from_flat_state(changed)

    return params, [functools.partial(run, kind) for kind in (_Injected, nnx.Param)]


def _inject(module: Any, name: str, kind: type, inject: Inject, hook: Hook) -> None:
    if (injected := inject(name, _sample(module))) is None:
        return
    hooks = getattr(module, "arcl_hooks", ())  # One adapter may run inside another.
    setattr(module, f"arcl_injected{len(hooks)}", kind(injected))
    module.arcl_hooks = (*hooks, (name, hook))
    if not hooks:
        module.__class__ = _hooked_class(module.__class__)


def _sample(module: Any) -> Array:
    """Returns the largest array of the query's projection, which may be any module."""
    return max(jax.tree.leaves(nnx.state(module.query)), key=jnp.size)


@functools.cache
def _hooked_class(cls: type) -> type:
    class Hooked(nnx.MultiHeadAttention):
        __call__ = _call_hooked

    # `Hooked` comes after a user's subclass in the MRO, so the subclass's `__call__` runs first.
    return Hooked if cls is nnx.MultiHeadAttention else type(cls.__name__, (cls, Hooked), {})


def _call_hooked(module: Any, *args: Any, **kwargs: Any) -> Array:
    attention_fn = module.attention_fn
    is_standard = attention_fn is nnx.dot_product_attention
    for number, (name, hook) in enumerate(module.arcl_hooks):
        injected = getattr(module, f"arcl_injected{number}")[...]
        layer = _adapter.Layer(name, injected, _sample(module), is_standard)
        attention_fn = _adapter.hooked(attention_fn, hook, layer)

    def sowing_on_the_module(*qkv: Array, **options: Any) -> Array:
        sower = {} if options.get("module") is None else {"module": module}
        return attention_fn(*qkv, **options | sower)

    view = copy.copy(module)  # The module itself may belong to an outer trace, and cannot change.
    vars(view)["attention_fn"] = sowing_on_the_module
    kwargs = {
        name: rejoin_all(value) if name.startswith("inputs") else value
        for name, value in kwargs.items()
    }
    return nnx.MultiHeadAttention.__call__(view, *rejoin_all(args), **kwargs)
