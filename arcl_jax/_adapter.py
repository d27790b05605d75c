"""The code that the Linen and NNX adapters share.

An adapter injects one extra array into each attention layer's variables, and replaces the layer's
`attention_fn`. Scan, remat and sharding treat that array as they do a parameter, so the model needs
no change. The array brings the mask in, and its gradient brings the attention out.

There are two ways to inject it. The first hides it from the loss, which can then compare or merge
whole parameter trees. The second puts it among the parameters, so that it reaches the layers even
if the loss slices or routes the parameters by hand.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree, Shaped

from . import _lanes
from ._attention import AXES, Attend, check_choice
from ._pairs import is_pair
from ._protection import Sow, probabilities, protect

PROJECTIONS = ("query", "key", "value")
Masks = Shaped[ArrayLike, "layers *mask_heads tokens"]
Where = Callable[[str], bool] | None

# A new value invalidates JAX's caches, so a jitted function is traced again with the current hooks.
_RUN = jax.make_user_context()


class Layer(NamedTuple):
    """An attention layer as it is being called."""

    name: str  # Its path.
    injected: Array
    sample: Array  # One of the layer's parameters. Its shape shows which axes a scan has removed.
    is_standard: bool  # Whether it uses Flax's own `attention_fn`.


# Replaces a layer's attention_fn. Takes (layer, original attention_fn, sow, query, key, value).
Hook = Callable[[Layer, Attend, Sow | None, Array, Array, Array], Array]
# Maps a layer's name and unscanned sample to the array to inject, or to None to skip the layer.
Inject = Callable[[str, Array], Array | None]
# Runs the user's function on some parameters. Returns its output, and the state that it changed.
Run = Callable[[PyTree, Inject, Hook], tuple[Any, PyTree]]


def hooked(attention_fn: Attend, hook: Hook, layer: Layer) -> Attend:
    """Returns an `attention_fn` that calls `hook` with the layer's original `attention_fn`."""

    @functools.wraps(attention_fn)  # Linen reads the signature to choose the options it passes.
    def replacement(query: Array, key: Array, value: Array, **options: Any) -> Array:
        if (module := options.get("module")) is None:
            return hook(layer, functools.partial(attention_fn, **options), None, query, key, value)

        def sow(query: Array, key: Array, value: Array, change: Callable[[Array], Array]) -> None:
            attention_fn(query, key, value, **options | {"module": _Sower(module, change)})

        attend = functools.partial(attention_fn, **options | {"module": None})
        return hook(layer, attend, sow, query, key, value)

    return replacement


def attention_maps(
    runs: Sequence[Run], params: PyTree
) -> tuple[Float[Array, "batch layers heads tokens tokens"], PyTree]:
    """Returns every self-attention layer's probabilities, and the changed state."""
    # Try injecting among the parameters first: that keeps a teacher's attention out of the maps.
    run, found = _find_layers(runs[::-1], params)
    shapes = {query.shape[:-1] for layer in found.values() for query in layer.queries}
    if len(shapes) > 1:
        raise ValueError(
            f"The attention layers' calls differ in [batch, tokens, heads]: {sorted(shapes)}. "
            "Choose layers of one shape with where=, and run them on one batch."
        )

    def hook(layer: Layer, attend: Attend, sow: Sow | None, *qkv: Array) -> Array:
        return _expose_as_gradient(
            _attend_unchanged(attend, sow, *qkv), layer.injected, probabilities(attend, *qkv)
        )

    def sum_of_outputs(taps: dict[str, Array]) -> tuple[Array, PyTree]:
        output, state = run(params, lambda name, _: taps.get(name), hook)
        floats = [
            leaf
            for leaf in jax.tree.leaves(output)
            if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        ]
        return sum((jnp.sum(leaf, dtype=jnp.float32) for leaf in floats), jnp.zeros(())), state

    # A tap's gradient does not depend on the cotangent, so under jit no backward pass remains.
    taps = {name: _tap(layer) for name, layer in found.items()}
    with _RUN(object()):
        by_layer, state = jax.grad(sum_of_outputs, has_aux=True)(taps)
    stacks = ((by_layer[name], len(layer.stack)) for name, layer in found.items())
    maps = jnp.concatenate([stack.reshape(-1, *stack.shape[axes:]) for stack, axes in stacks])
    # A layer that runs several times gives the sum of its maps, so normalising averages them. A
    # layer that no gradient reaches gives zeros, which become NaN and cannot be taken for a map.
    # In any other layer a row of zeros is padding, and stays as it is.
    sums = maps.sum(axis=-1, keepdims=True)
    is_reached = (sums != 0).any(axis=tuple(range(1, sums.ndim)), keepdims=True)
    maps /= jnp.where((sums == 0) & is_reached, 1, sums)
    return einops.rearrange(maps, "l ... h q k -> (...) l h q k"), state


def paired_gradients(
    runs: Sequence[Run], params: PyTree, masks: Masks | None, axis: str, has_aux: bool
) -> tuple[Any, PyTree, PyTree]:
    """Returns the function's value, its gradients and the changed state."""
    check_choice("axis", axis, AXES)
    if hasattr(masks, "mask"):
        raise ValueError("masks must be an array. Pass the running mean's .mask.")
    run, found = _find_layers(runs, params)
    own_masks = {} if masks is None else _split_by_layer(jnp.asarray(masks, jnp.float32), found)

    def inject(name: str, _: Array) -> Array | None:
        # Inject 1 - mask, so that a norm over all leaves is unchanged in the plain lane.
        return _lanes.by_lane(0.0, 1 - own_masks[name]) if name in own_masks else None

    def hook(layer: Layer, attend: Attend, sow: Sow | None, *qkv: Array) -> Array:
        if axis == "key" and not layer.is_standard:
            raise ValueError(
                "With axis='key' the adapter cannot see into a layer with its own attention_fn. "
                "Call arcl_jax.protected_attention in that layer."
            )
        query, key, value = qkv
        mask = 1 - _lanes.of_lane(1, layer.injected)
        return protect(attend, query, key, value, mask, axis, layer.is_standard, sow)

    def loss(params: PyTree) -> tuple[Array, tuple[Any, PyTree]]:
        output, state = run(params, inject, hook)
        return output[0] if has_aux else output, (output, state)

    with _RUN(object()):
        (_, (value, state)), grads = _lanes.paired_value_and_grad(loss, has_aux=True)(params)
    return value, jax.tree.map_with_path(_unless_bias, grads, is_leaf=is_pair), state


def _unless_bias(path: jax.tree_util.KeyPath, grad: Any) -> Any:
    """ARCL trains no biases, so the adapters give them no masked gradient."""
    names = [part.key for part in path if isinstance(part, jax.tree_util.DictKey)]
    is_bias = len(names) > 1 and names[-2] in PROJECTIONS and names[-1] == "bias"
    return grad.plain if is_bias and is_pair(grad) else grad


class _Shapes(NamedTuple):
    stack: tuple[int, ...]  # The leading axes that a scan gives the layer's parameters.
    queries: frozenset[Any]  # The type of the queries in each of its calls.


def _tap(layer: _Shapes) -> Array:
    """Returns zeros of the type of the layer's stacked probabilities, sharding included."""
    query, *_ = layer.queries
    *batch, tokens, heads, _ = query.shape
    *over_batch, over_tokens, over_heads, _ = query.sharding.spec
    spec = jax.P(*[None] * len(layer.stack), *over_batch, over_heads, over_tokens, None)
    zeros = jnp.zeros(
        (*layer.stack, *batch, heads, tokens, tokens),
        out_sharding=query.sharding.update(spec=spec) if any(spec) else None,
    )
    return jax.lax.pcast(zeros, tuple(query.manual_axis_type.varying), to="varying")


def _find_layers(runs: Sequence[Run], params: PyTree) -> tuple[Run, dict[str, _Shapes]]:
    """Returns the first of the two injection modes that works, and the layers that it finds."""
    preferred, other = runs
    try:
        return preferred, _trace(preferred, params)
    except ValueError:
        return other, _trace(other, params)


def _trace(run: Run, params: PyTree) -> dict[str, _Shapes]:
    """Returns the self-attention layers in the order in which they first run."""
    whole_shapes: dict[Any, Any] = {}
    found: dict[Any, Any] = {}

    def inject(name: str, sample: Array) -> Array:
        whole_shapes[name] = sample.shape
        return jnp.zeros_like(sample)

    def hook(layer: Layer, attend: Attend, sow: Sow | None, *qkv: Array) -> Array:
        # A layer with more keys than queries is cross-attention, such as a pooling head.
        if qkv[0].shape[-3] == qkv[1].shape[-3]:
            whole, own = whole_shapes[layer.name], layer.sample.shape
            stack = whole[: len(whole) - len(own)]
            if whole != stack + own or layer.injected.shape != own:
                raise ValueError(
                    f"A layer's parameters must all be stacked on their leading axes; got {whole} "
                    f"for {own} in {layer.name!r}."
                )
            earlier = found[layer.name].queries if layer.name in found else frozenset()
            found[layer.name] = _Shapes(stack, earlier | {jax.typeof(qkv[0])})
        return _attend_unchanged(attend, sow, *qkv)

    with _RUN(object()):
        jax.eval_shape(lambda: run(params, inject, hook))
    if not found:
        raise ValueError(
            "Found no self-attention layer. The adapter sees Flax's multi-head attention layers "
            "that the function runs, and that where= admits. "
            "For attention of your own, call arcl_jax.protected_attention."
        )
    return found


def _split_by_layer(masks: Array, found: dict[str, _Shapes]) -> dict[str, Array]:
    counts = [math.prod(layer.stack) for layer in found.values()]
    if masks.ndim not in (2, 3) or len(masks) != sum(counts):
        raise ValueError(
            f"masks must be [{sum(counts)}, tokens] or [{sum(counts)}, heads, tokens], one for "
            f"each self-attention layer; got {list(masks.shape)}."
        )
    by_layer = {}
    for (name, layer), count in zip(found.items(), counts, strict=True):
        by_layer[name], masks = masks[:count].reshape(layer.stack + masks.shape[1:]), masks[count:]
    return by_layer


def _attend_unchanged(attend: Attend, sow: Sow | None, *qkv: Array) -> Array:
    query, key, value = qkv
    if sow:
        sow(query, key, value, lambda sown: sown)
    return attend(query, key, value)


@dataclasses.dataclass(frozen=True)
class _Sower:
    """A proxy for a module that applies `change` to every value that is sown."""

    module: Any
    change: Callable[[Array], Array]

    def sow(self, collection: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        return self.module.sow(collection, name, jax.tree.map(self.change, value), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


@jax.custom_vjp
def _expose_as_gradient(output: Array, tap: Array, probabilities: Array) -> Array:
    """Returns `output`, and makes `probabilities` the gradient of `tap`."""
    return output


_expose_as_gradient.defvjp(
    lambda output, tap, probabilities: (output, probabilities),
    lambda probabilities, cotangent: (cotangent, probabilities, None),
)
