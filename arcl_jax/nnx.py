"""ARCL for any model built on `flax.nnx.MultiHeadAttention`, with no change to it.

The layers are those whose queries and keys are equally many, in the order in which they first run.
A layer under `nnx.scan` counts once for each iteration.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float, PyTree

from . import _adapter
from ._adapter import PROJECTIONS, Extras, Hook, Masks

__all__ = ["attention_maps", "paired_value_and_grad"]

_Where = Callable[[str], bool] | None
_LENT = "arcl_extras"


def attention_maps(
    apply_fn: Callable[..., PyTree],
    model: nnx.Module,
    *args: Any,
    where: _Where = None,
    **kwargs: Any,
) -> Float[Array, "batch layers heads tokens tokens"]:
    """Returns the attention probabilities in `apply_fn(model, *args, **kwargs)`. Call it under jit.

    The arguments are as in `arcl_jax.linen.attention_maps`, with the model for its parameters.
    """
    host = _Host(lambda model: apply_fn(model, *args, **kwargs), model, where, wrt=nnx.Nothing())
    return _adapter.attention_maps(host)


def paired_value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    axis: str = "query",
    has_aux: bool = False,
    where: _Where = None,
    wrt: Any = nnx.Param,
) -> Callable[..., tuple[Any, PyTree, PyTree]]:
    """Like `nnx.value_and_grad`, but gives the masked gradient too, in the same backward pass.

    It is `arcl_jax.linen.paired_value_and_grad` with the model for its parameters. `wrt` filters
    what is differentiated; give `nnx.Optimizer` the same.
    """

    def paired(
        model: nnx.Module, masks: Masks | None, *args: Any, **kwargs: Any
    ) -> tuple[Any, PyTree, PyTree]:
        host = _Host(lambda model: loss_fn(model, *args, **kwargs), model, where, wrt)
        value, grads, by_layer = _adapter.paired_gradients(host, masks, axis, has_aux)
        kernels = {
            (*host.paths[number], name, "kernel"): extras[name]
            for number, extras in by_layer.items()
            for name in PROJECTIONS
        }

        def mirror(path: tuple[Any, ...], grad: Any) -> Any:
            return jax.tree.map(lambda _: kernels[path], grad) if path in kernels else None

        return value, grads, nnx.map_state(mirror, grads)

    return paired


class _Host:
    def __init__(self, function: Callable[[Any], Any], model: nnx.Module, where: _Where, wrt: Any):
        self._function, self._model, self._wrt = function, model, wrt
        layers = {
            path: node
            for path, node in nnx.iter_graph(model)
            if isinstance(node, nnx.MultiHeadAttention)
            and (where is None or where("/".join(map(str, path))))
        }
        self.paths = list(layers)
        self.kernels = [
            {name: getattr(layer, name).kernel[...] for name in PROJECTIONS}
            for layer in layers.values()
        ]

    def trace(self, hook: Hook) -> None:
        extras: dict[int, Extras] = {number: {} for number in range(len(self.paths))}
        # A copy with its own variables, so that random streams and batch statistics do not move.
        jax.eval_shape(lambda: self._function(self._lend(nnx.clone(self._model), hook, extras)))

    def differentiate(
        self, hook: Hook, extras: dict[int, Extras], finish: Callable[[Any], tuple[Any, Any]]
    ) -> tuple[tuple[Any, Any], PyTree, dict[int, Extras]]:
        model = self._lend(nnx.clone(self._model, variables=False), hook, extras)
        lent = nnx.PathContains(_LENT)
        value, all_grads = nnx.value_and_grad(
            lambda model: finish(self._function(model)),
            argnums=nnx.DiffState(0, nnx.Any(lent, self._wrt)),
            has_aux=True,
        )(model)
        lent_grads, grads = nnx.split_state(all_grads, lent, ...)
        flat = dict(nnx.to_flat_state(lent_grads))
        extra_grads = {
            number: {name: flat[*self.paths[number], _LENT, name][...] for name in arrays}
            for number, arrays in extras.items()
        }
        return value, grads, extra_grads

    def _lend(self, model: nnx.Module, hook: Hook, extras: dict[int, Extras]) -> nnx.Module:
        nodes = dict(nnx.iter_graph(model))
        for number, arrays in extras.items():
            layer = nodes[self.paths[number]]
            setattr(
                layer, _LENT, nnx.Dict({name: nnx.Param(array) for name, array in arrays.items()})
            )
            layer.arcl_hook = functools.partial(_call_hooked, number, hook)
            layer.__class__ = _hooked_class(layer.__class__)
        return model


@functools.cache
def _hooked_class(cls: type) -> type:
    class Hooked(nnx.MultiHeadAttention):
        def __call__(self: Any, *args: Any, **kwargs: Any) -> Array:
            return self.arcl_hook(self, *args, **kwargs)

    # Last but one in the order, so that a user's subclass still prepares the call.
    return Hooked if cls is nnx.MultiHeadAttention else type(cls.__name__, (cls, Hooked), {})


def _call_hooked(number: int, hook: Hook, layer: Any, *args: Any, **kwargs: Any) -> Array:
    call = _adapter.Call(
        layer=number,
        inputs=_adapter.resolve_inputs(*args, **kwargs),
        extras={name: variable[...] for name, variable in getattr(layer, _LENT).items()},
        is_standard=layer.attention_fn is nnx.dot_product_attention,
        normalizes_qk=layer.normalize_qk,
    )
    view = copy.copy(layer)  # The layer itself may belong to an outer trace, and cannot change.
    vars(view)["attention_fn"] = _adapter.hooked(layer.attention_fn, hook, call)
    return nnx.MultiHeadAttention.__call__(view, *args, **kwargs)
