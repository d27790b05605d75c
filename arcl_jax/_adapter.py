"""What the Linen and NNX adapters share.

An adapter lends each attention layer a few extra arrays, as if they were its parameters, and swaps
its `attention_fn`. Because they travel as parameters, scan slices them and remat and sharding carry
them, with no change to the model. Results come back out the same way, as those arrays' gradients.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import einops
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, Float, PyTree, Shaped

from ._attention import Attend, paired_attention

PROJECTIONS = ("query", "key", "value")
Extras = dict[str, Array]
Masks = Shaped[ArrayLike, "layers *mask_heads tokens"]


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of an attention layer.

    Attributes:
        layer: Its number among the `Host`'s layers.
        inputs: What it projects to Q, K and V.
        extras: The arrays that it was lent.
        is_standard: Whether it uses Flax's own `attention_fn`.
        normalizes_qk: Whether a norm stands between the projections and the attention.
    """

    layer: int
    inputs: tuple[Array, Array, Array]
    extras: Extras
    is_standard: bool
    normalizes_qk: bool


# Stands in for a layer's attention_fn: (call, the layer's own routine, query, key, value).
Hook = Callable[[Call, Attend, Array, Array, Array], Array]


@runtime_checkable
class Host(Protocol):
    """A user's function of a model, as an adapter presents it."""

    @property
    def kernels(self) -> Sequence[dict[str, Array]]:
        """The projections' kernels of each layer that may be masked, by `PROJECTIONS`."""

    def trace(self, hook: Hook) -> None:
        """Runs the function abstractly, with `hook` in every such layer."""

    def differentiate(
        self, hook: Hook, extras: dict[int, Extras], finish: Callable[[Any], tuple[Any, Any]]
    ) -> tuple[tuple[Any, Any], PyTree, dict[int, Extras]]:
        """Runs it with `hook` in the layers that have `extras`, then `finish`: (scalar, aux).

        Returns those two, the scalar's gradient for the model, and that for the extras.
        """


def resolve_inputs(
    inputs_q: Array, inputs_k: Any = None, inputs_v: Any = None, **options: Any
) -> tuple[Array, Array, Array]:
    """Applies Flax's defaults to the arguments of a call."""
    inputs_k = options.get("inputs_kv") if inputs_k is None else inputs_k
    inputs_k = inputs_q if inputs_k is None else inputs_k
    return inputs_q, inputs_k, inputs_k if inputs_v is None else inputs_v


def hooked(attention_fn: Attend, hook: Hook, call: Call) -> Attend:
    """Returns an `attention_fn` that hands the layer's own to `hook`."""

    @functools.wraps(attention_fn)  # Linen reads the signature to choose the options it passes.
    def replacement(query: Array, key: Array, value: Array, **options: Any) -> Array:
        if options.get("module") is not None:  # Let it sow, once and with its true inputs.
            attention_fn(query, key, value, **options)
            options["module"] = None
        return hook(call, functools.partial(attention_fn, **options), query, key, value)

    return replacement


def attention_maps(host: Host) -> Float[Array, "batch layers heads tokens tokens"]:
    """Returns every self-attention layer's probabilities."""
    layers = _find_layers(host)
    if len({layer.map_shape for layer in layers}) > 1:
        raise ValueError(
            f"The attention layers differ in shape: {[layer.map_shape for layer in layers]}. "
            "Choose layers of one shape with where=."
        )

    def hook(call: Call, attend: Attend, query: Array, key: Array, value: Array) -> Array:
        probabilities = _probabilities(attend, query, key, value)
        return _leak(attend(query, key, value), call.extras["tap"], stop_gradient(probabilities))

    def touch_all(output: PyTree) -> tuple[Array, None]:
        floats = [
            leaf
            for leaf in jax.tree.leaves(output)
            if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        ]
        return sum((jnp.sum(leaf, dtype=jnp.float32) for leaf in floats), jnp.zeros(())), None

    # A tap's gradient does not depend on the cotangent, so under jit no backward pass remains.
    taps = {layer.number: {"tap": jnp.zeros(layer.stack + layer.map_shape)} for layer in layers}
    _, _, leaked = host.differentiate(hook, taps, touch_all)
    maps = jnp.concatenate(
        [leaked[layer.number]["tap"].reshape(-1, *layer.map_shape) for layer in layers]
    )
    # A layer that runs several times leaks the sum of its maps, which this averages. One that no
    # gradient reaches leaks zeros, which this turns to NaN so that they cannot pass for a map.
    maps /= maps.sum(axis=-1, keepdims=True)
    return einops.rearrange(maps, "l ... h q k -> (...) l h q k")


def paired_gradients(
    host: Host, masks: Masks | None, axis: str, has_aux: bool
) -> tuple[Any, PyTree, dict[int, Extras]]:
    """Returns the function's value, its plain gradient, and each layer's masked gradients."""
    if hasattr(masks, "mask"):
        raise ValueError("masks must be an array. Pass the running mean's .mask.")
    layers = _find_layers(host)
    extras = (
        {} if masks is None else _probes_and_masks(host, layers, jnp.asarray(masks, jnp.float32))
    )

    def hook(call: Call, attend: Attend, query: Array, key: Array, value: Array) -> Array:
        if call.normalizes_qk or (axis == "key" and not call.is_standard):
            raise ValueError(
                "The adapter cannot see into a layer with normalize_qk, nor with axis='key' into "
                "one with its own attention_fn. Call arcl_jax.paired_attention in that layer."
            )
        probes = [
            jnp.tensordot(
                stop_gradient(x).astype(like.dtype), call.extras[name].astype(like.dtype), 1
            )
            for name, x, like in zip(PROJECTIONS, call.inputs, (query, key, value), strict=True)
        ]
        return paired_attention(
            query, key, value, probes, call.extras["mask"], axis=axis, attend=attend
        )

    (loss, aux), grads, masked = host.differentiate(
        hook, extras, lambda out: out if has_aux else (out, None)
    )
    return (loss, aux) if has_aux else loss, grads, masked


@dataclasses.dataclass(frozen=True)
class _Layer:
    number: int
    stack: tuple[int, ...]  # The leading axes that a scan gives its kernels.
    map_shape: tuple[int, ...]


def _find_layers(host: Host) -> list[_Layer]:
    """Returns the self-attention layers in the order in which they first run."""
    found: dict[int, _Layer] = {}

    def hook(call: Call, attend: Attend, query: Array, key: Array, value: Array) -> Array:
        *batch, tokens, heads, depth = query.shape
        if key.shape[-3] == tokens:  # Otherwise it is cross-attention, such as a pooling head.
            shape = host.kernels[call.layer]["query"].shape
            if shape[-3:] != (call.inputs[0].shape[-1], heads, depth):
                raise ValueError(f"Kernels must be stacked on their leading axes; got {shape}.")
            found[call.layer] = _Layer(call.layer, shape[:-3], (*batch, heads, tokens, tokens))
        return attend(query, key, value)

    host.trace(hook)
    if not found:
        raise ValueError(
            "Found no self-attention layer. The adapter sees Flax's multi-head attention layers "
            "that the function runs with the parameters that it is given, and that where= admits. "
            "It cannot see into a jitted function, so jit around the adapter instead. "
            "For attention of your own, call arcl_jax.retained_attention_qkv."
        )
    return list(found.values())


def _probes_and_masks(host: Host, layers: list[_Layer], masks: Array) -> dict[int, Extras]:
    counts = [math.prod(layer.stack) for layer in layers]
    if masks.ndim not in (2, 3) or len(masks) != sum(counts):
        raise ValueError(
            f"masks must be [{sum(counts)}, tokens] or [{sum(counts)}, heads, tokens], one for "
            f"each self-attention layer; got {list(masks.shape)}."
        )
    extras = {}
    for layer, count in zip(layers, counts, strict=True):
        own, masks = masks[:count].reshape(layer.stack + masks.shape[1:]), masks[count:]
        extras[layer.number] = jax.tree.map(jnp.zeros_like, host.kernels[layer.number]) | {
            "mask": own
        }
    return extras


def _probabilities(attend: Attend, query: Array, key: Array, value: Array) -> Array:
    """Reads the probabilities out of any routine, by having it average columns of the identity."""
    tokens, depth = value.shape[-3], value.shape[-1]
    identity = jnp.eye(tokens, depth * math.ceil(tokens / depth), dtype=value.dtype)
    columns = einops.rearrange(identity, "k (c d) -> c k 1 d", d=depth)
    pieces = jax.vmap(lambda piece: attend(query, key, jnp.broadcast_to(piece, value.shape)))(
        columns
    )
    return einops.rearrange(pieces, "c ... q h d -> ... h q (c d)")[..., :tokens].astype(
        jnp.float32
    )


@jax.custom_vjp
def _leak(output: Array, tap: Array, probabilities: Array) -> Array:
    """Returns `output`, and makes `probabilities` the gradient of `tap`."""
    return output


_leak.defvjp(
    lambda output, tap, probabilities: (output, probabilities),
    lambda probabilities, cotangent: (cotangent, probabilities, None),
)
