"""ARCL for any model built on `flax.linen.MultiHeadDotProductAttention`, with no change to it.

The layers are those whose queries and keys are equally many, in the order in which they first run.
If `params` holds attention layers, only those count. A layer under `nn.scan` counts once for each
iteration, and its parameters must be stacked on their leading axis. Several layers in one scanned
body are listed one stack after another, which is not the rollout's order, so give `image_masks`
`kind="raw"`.

A loss may loop or scan over `apply` itself, and the whole model may be one `nn.scan`. In those
cases the loss sees one more leaf among each layer's parameters. A sum of squares ignores it, but a
`jax.tree.map` against a saved copy fails. If `params` holds no attention layer, as with LoRA
factors that the loss merges, the layers are told apart by their module paths.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from . import _adapter
from ._adapter import PROJECTIONS, Hook, Inject, Masks, Where
from ._protection import rejoin_all

__all__ = ["attention_maps", "paired_value_and_grad"]

_LAYER_CALL = inspect.unwrap(nn.MultiHeadDotProductAttention.__call__)
_Path = tuple[str, ...]


def attention_maps(
    apply_fn: Callable[..., PyTree], params: PyTree, *args: Any, where: Where = None, **kwargs: Any
) -> Float[Array, "batch layers heads tokens tokens"]:
    """Returns the attention probabilities in `apply_fn(params, *args, **kwargs)`. Use under jit.

    They carry gradients, so a loss may use them, inside `paired_value_and_grad` too.

    Args:
        apply_fn: Runs the model in evaluation mode and returns its logits or features. A layer
            that these do not depend on differentiably gives NaN.
        params: Its first argument.
        *args: The others.
        where: Admits a layer by its path in `params`, such as "encoder/block0/attention".
        **kwargs: More for `apply_fn`.
    """
    runs = _runs(lambda params: apply_fn(params, *args, **kwargs), where)
    return _adapter.attention_maps(runs, params)[0]


def paired_value_and_grad(
    loss_fn: Callable[..., Any], *, axis: str = "query", has_aux: bool = False, where: Where = None
) -> Callable[..., tuple[Any, PyTree]]:
    """Like `jax.value_and_grad`, but gives the masked gradient too, in the same backward pass.

    Args:
        loss_fn: Maps (params, *args, **kwargs) to a scalar, or to (scalar, aux) if `has_aux`.
        axis: See `arcl_jax.protected_attention`. "key" needs Flax's own `attention_fn`.
        has_aux: As in `jax.value_and_grad`.
        where: As in `attention_maps`. Give both the same.

    Returns:
        A function from (params, masks, *args, **kwargs) to (value, grads), for `paired_optimizer`.
        `masks` is `MaskMean.mask`, or None in the first task. `grads` mirrors `params`, with a
        `PairedGradient` for what Q, K and V are made from: their kernels, LoRA factors and norms,
        but not their biases.
    """

    def paired(
        params: PyTree, masks: Masks | None, *args: Any, **kwargs: Any
    ) -> tuple[Any, PyTree]:
        runs = _runs(lambda params: loss_fn(params, *args, **kwargs), where)
        return _adapter.paired_gradients(runs, params, masks, axis, has_aux)[:2]

    return paired


def _runs(function: Callable[[PyTree], Any], where: Where) -> list[_adapter.Run]:
    return [functools.partial(_run, function, where, at_apply) for at_apply in (True, False)]


def _run(
    function: Callable[[PyTree], Any],
    where: Where,
    at_apply: bool,
    params: PyTree,
    inject: Inject,
    hook: Hook,
) -> tuple[Any, None]:
    """Injects into the variables that `apply` receives if `at_apply`, and else into `params`."""
    mark = f"arcl{id(hook)}:"  # One adapter may run inside another.

    def injected_key(layer: Mapping[str, Any]) -> str | None:
        return next((key for key in layer if key.startswith(mark)), None)

    def with_injected(tree: PyTree, place: _Path) -> PyTree:
        def visit(path: jax.tree_util.KeyPath, node: Any) -> Any:
            name = "/".join(place + _names(path))
            if not _is_layer(node) or (where and not where(name)):
                return node
            injected = inject(name, _sample(node))
            return node if injected is None else type(node)({**node, mark + name: injected})

        return jax.tree.map_with_path(visit, tree, is_leaf=_is_layer)

    def inject_into_root(root: Any) -> None:
        # A lifted transform has its own root scope, whose variables already hold the array.
        if root.path or any(root is other for other in roots):
            return
        roots.append(root)
        variables = root.variables()
        layers = _layers(variables.get("params"))
        if layers and not any(map(injected_key, layers.values())):
            variables["params"] = with_injected(
                variables["params"], _prefix_in_params(layers, _layers(params))
            )

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is None:
            return method(*args, **kwargs)
        if at_apply:
            inject_into_root(module.scope.root)
        # `nn.SelfAttention` and `nn.remat` come through here twice. The inner call counts.
        if context.orig_method.func is not _LAYER_CALL:
            return method(*args, **kwargs)
        own, original = module.variables.get("params", {}), module.attention_fn
        if (key := injected_key(own)) is None:
            return method(*args, **kwargs)
        is_standard = original is nn.dot_product_attention
        layer = _adapter.Layer(key.removeprefix(mark), own[key], _sample(own), is_standard)
        object.__setattr__(module, "attention_fn", _adapter.hooked(original, hook, layer))
        try:
            return method(*rejoin_all(args), **rejoin_all(kwargs))
        finally:
            object.__setattr__(module, "attention_fn", original)

    roots: list[Any] = []
    with nn.intercept_methods(intercept):
        return function(params if at_apply else with_injected(params, ())), None


def _prefix_in_params(applied: dict[_Path, Any], known: dict[_Path, Any]) -> _Path:
    """Returns where the layers that `apply` received lie in the user's parameters."""
    if not known:  # The layers are computed from the parameters, as from LoRA factors.
        return ()
    shapes = {path: _sample(layer).shape for path, layer in known.items()}
    places = [
        place
        for place in {path[:end] for path in known for end in range(len(path) + 1)}
        if all(shapes.get(place + path) == _sample(one).shape for path, one in applied.items())
    ]
    if len(places) != 1:
        raise ValueError("The applied layers match no unique part of the parameters.")
    return places[0]


def _layers(tree: PyTree) -> dict[_Path, Any]:
    nodes = jax.tree.leaves_with_path(tree, _is_layer)
    return {_names(path): node for path, node in nodes if _is_layer(node)}


def _is_layer(node: Any) -> bool:
    return isinstance(node, Mapping) and all(
        isinstance(node.get(name), Mapping) and "kernel" in node[name] for name in PROJECTIONS
    )


def _sample(layer: Mapping[str, Any]) -> Array:
    return jnp.asarray(jax.tree.leaves(layer["query"]["kernel"])[0])


def _names(path: jax.tree_util.KeyPath) -> _Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
