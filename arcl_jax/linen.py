"""ARCL for any model built on `flax.linen.MultiHeadDotProductAttention`, with no change to it.

The layers are those whose parameters are in `params` and whose queries and keys are equally many,
in the order in which they first run. A layer under `nn.scan` counts once for each iteration.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array, Float, PyTree

from . import _adapter
from ._adapter import PROJECTIONS, Extras, Hook, Masks

__all__ = ["attention_maps", "paired_value_and_grad"]

_Where = Callable[[str], bool] | None
_LENT = "arcl_"  # With a layer's number, the name of its extras among its parameters.


def attention_maps(
    apply_fn: Callable[..., PyTree], params: PyTree, *args: Any, where: _Where = None, **kwargs: Any
) -> Float[Array, "batch layers heads tokens tokens"]:
    """Returns the attention probabilities in `apply_fn(params, *args, **kwargs)`. Use under jit.

    Args:
        apply_fn: Runs the model in evaluation mode and returns its logits or features. A layer
            that these do not depend on differentiably gives NaN.
        params: Its first argument.
        *args: The others.
        where: Admits a layer by its path in `params`, such as "encoder/block0/attention".
        **kwargs: More for `apply_fn`.
    """
    return _adapter.attention_maps(
        _Host(lambda params: apply_fn(params, *args, **kwargs), params, where)
    )


def paired_value_and_grad(
    loss_fn: Callable[..., Any], *, axis: str = "query", has_aux: bool = False, where: _Where = None
) -> Callable[..., tuple[Any, PyTree, PyTree]]:
    """Like `jax.value_and_grad`, but gives the masked gradient too, in the same backward pass.

    Args:
        loss_fn: Maps (params, *args, **kwargs) to a scalar, or to (scalar, aux) if `has_aux`.
        axis: See `arcl_jax.paired_attention`.
        has_aux: As in `jax.value_and_grad`.
        where: As in `attention_maps`. Give both the same.

    Returns:
        A function from (params, masks, *args, **kwargs) to (value, grads, masked). `masks` is
        `MaskMean.mask`, or None in the first task. `masked` mirrors `grads`, with None for all but
        the Q, K and V kernels, as `scale_by_gradient_ratio` takes it.
    """

    def paired(
        params: PyTree, masks: Masks | None, *args: Any, **kwargs: Any
    ) -> tuple[Any, PyTree, PyTree]:
        host = _Host(lambda params: loss_fn(params, *args, **kwargs), params, where)
        value, grads, by_layer = _adapter.paired_gradients(host, masks, axis, has_aux)

        def mirror(number: int, layer: Any) -> Any:
            def pick(path: jax.tree_util.KeyPath, _: Array) -> Array | None:
                name, leaf = (getattr(key, "key", None) for key in path[:2])
                return by_layer[number][name] if name in PROJECTIONS and leaf == "kernel" else None

            return jax.tree.map_with_path(pick, layer) if number in by_layer else None

        return value, grads, host.map_layers(grads, mirror, others=lambda node: None)

    return paired


class _Host:
    def __init__(self, function: Callable[[PyTree], Any], params: PyTree, where: _Where):
        self._function, self._params = function, params
        layers = {
            path: node
            for path, node in jax.tree.leaves_with_path(params, _is_layer)
            if _is_layer(node)
            and (where is None or where(jax.tree_util.keystr(path, simple=True, separator="/")))
        }
        self._numbers = {path: number for number, path in enumerate(layers)}
        self.kernels = [
            {name: nn.unbox(node[name]["kernel"]) for name in PROJECTIONS}
            for node in layers.values()
        ]

    def map_layers(
        self,
        tree: PyTree,
        change: Callable[[int, Any], Any],
        others: Callable[[Any], Any] = lambda node: node,
    ) -> PyTree:
        def visit(path: jax.tree_util.KeyPath, node: Any) -> Any:
            return change(self._numbers[path], node) if path in self._numbers else others(node)

        return jax.tree.map_with_path(visit, tree, is_leaf=_is_layer)

    def trace(self, hook: Hook) -> None:
        # Each layer is lent an array that it has, only so that it can be recognised.
        extras = dict(enumerate(self.kernels))
        jax.eval_shape(lambda: self._run(hook, self._params, extras))

    def differentiate(
        self, hook: Hook, extras: dict[int, Extras], finish: Callable[[Any], tuple[Any, Any]]
    ) -> tuple[tuple[Any, Any], PyTree, dict[int, Extras]]:
        value, (grads, extra_grads) = jax.value_and_grad(
            lambda params, extras: finish(self._run(hook, params, extras)), (0, 1), has_aux=True
        )(self._params, extras)
        return value, grads, extra_grads

    def _run(self, hook: Hook, params: PyTree, extras: dict[int, Extras]) -> Any:
        def lend(number: int, layer: Any) -> Any:
            return (
                type(layer)({**layer, f"{_LENT}{number}": extras[number]})
                if number in extras
                else layer
            )

        def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            layer = context.module
            if (
                not isinstance(layer, nn.MultiHeadDotProductAttention)
                or context.method_name != "__call__"
            ):
                return method(*args, **kwargs)
            params, original = layer.variables.get("params", {}), layer.attention_fn
            lent = next((name for name in params if name.startswith(_LENT)), None)
            # `nn.SelfAttention` and `nn.remat` come through here twice. The inner call counts.
            if lent is None or context.orig_method.func is not _LAYER_CALL:
                return method(*args, **kwargs)
            call = _adapter.Call(
                layer=int(lent.removeprefix(_LENT)),
                inputs=_adapter.resolve_inputs(*args, **kwargs),
                extras=dict(params[lent]),
                is_standard=original is nn.dot_product_attention,
                normalizes_qk=layer.normalize_qk,
            )
            object.__setattr__(layer, "attention_fn", _adapter.hooked(original, hook, call))
            try:
                return method(*args, **kwargs)
            finally:
                object.__setattr__(layer, "attention_fn", original)

        with nn.intercept_methods(intercept):
            return self._function(self.map_layers(params, lend))


_LAYER_CALL = inspect.unwrap(nn.MultiHeadDotProductAttention.__call__)


def _is_layer(node: Any) -> bool:
    return isinstance(node, Mapping) and all(
        isinstance(node.get(name), Mapping) and "kernel" in node[name] for name in PROJECTIONS
    )
