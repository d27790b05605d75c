"""Attention whose one backward pass gives the plain and the masked gradient (equations 4 and 5).

Each of Q, K and V has a *probe*: an extra input that does not affect the output, and whose gradient
is the masked gradient. The mask has rank one, so any attention routine can be used as a black box,
and no tokens-by-tokens mask is formed.
"""

import math
from collections.abc import Callable, Collection, Sequence

import einops
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Shaped

AXES = ("key", "query")
Attend = Callable[..., Array]
Mask = Shaped[ArrayLike, "*mask_heads tokens"]
Tokens = Float[ArrayLike, "*batch tokens width"]


def paired_attention(
    query: Array,
    key: Array,
    value: Array,
    probes: Sequence[Array],
    mask: Mask | None,
    *,
    axis: str,
    attend: Attend | None = None,
) -> Array:
    """Returns the attention's output, and sends the masked gradients to `probes`.

    Query, key and value get their plain gradients, and so does anything that `attend` closes over.

    Args:
        query: [*batch, tokens, heads, depth].
        key: The same layout. If it has more tokens, the queries belong to its first tokens.
        value: The same shape as `key`.
        probes: Three arrays shaped like those. Their values are ignored, so under jit whatever
            computes them is not run. Make each as `stop_gradient(x) @ kernel_probe`, and the
            gradient of `kernel_probe` is that kernel's masked gradient.
        mask: [tokens] or [heads, tokens]. It is 1 where gradient passes. None lets all pass.
        axis: Whether the mask multiplies the attention matrix's "key" columns, as in the paper, or
            its "query" rows, as in the authors' released code.
        attend: A routine in place of plain softmax attention, such as a fused kernel. Any will do
            for "query". For "key" it is given twice the depth, so it must be a dot product scaled
            by 1/√depth, though it may add a bias, a mask or dropout.
    """
    check_choice("axis", axis, AXES)
    tokens, heads = key.shape[-3:-1]
    mask = token_mask(jnp.ones(tokens) if mask is None else mask, tokens, heads, value.dtype)
    if attend is None:
        return _paired_softmax(query, key, value, probes, mask, axis)
    return _paired_custom(query, key, value, probes, mask, axis, attend)


def retained_attention_qkv(
    x: Tokens,
    kernels: Sequence[Float[ArrayLike, "width inner"]],
    biases: Sequence[Float[ArrayLike, " inner"] | None],
    probes: Sequence[Float[ArrayLike, "width inner"]],
    mask: Mask | None,
    *,
    num_heads: int,
    axis: str,
) -> Float[Array, "*batch tokens inner"]:
    """Self-attention before the output projection, from separate Q, K and V kernels.

    Args:
        x: The normalised tokens.
        kernels: Wq, Wk and Wv, with their columns head by head.
        biases: Their biases, each of which may be None.
        probes: One for each kernel, of its shape. A probe has no effect on the value, and the
            gradient that reaches it is the kernel's masked gradient.
        mask: See `paired_attention`.
        num_heads: The number of heads.
        axis: See `paired_attention`.
    """
    x = jnp.asarray(x)
    qkv = [_project(x, kernel, bias) for kernel, bias in zip(kernels, biases, strict=True)]
    probe_qkv = [_project(stop_gradient(x), probe) for probe in probes]
    return _attend_by_head(qkv, probe_qkv, mask, num_heads, axis)


def retained_attention(
    x: Tokens,
    kernel: Float[ArrayLike, "width three_inner"],
    bias: Float[ArrayLike, " three_inner"] | None,
    probe: Float[ArrayLike, "width three_inner"],
    mask: Mask | None,
    *,
    num_heads: int,
    axis: str,
    queries: int | None = None,
    attend: Attend | None = None,
) -> Float[Array, "*batch queries inner"]:
    """`retained_attention_qkv` for one kernel that holds the columns of Wq, Wk and Wv in turn.

    With `queries`, only that many leading tokens attend: a ViT's last block needs just its class
    token's output. For `attend`, see `paired_attention`.

    >>> x, kernel = jnp.eye(2), jnp.ones((2, 6))
    >>> def loss(kernel, probe):
    ...     mask = jnp.array([0.0, 1.0])
    ...     return retained_attention(x, kernel, None, probe, mask, num_heads=1, axis="key").sum()
    >>> plain, masked = jax.grad(loss, (0, 1))(kernel, jnp.zeros_like(kernel))
    >>> plain[:, -1].tolist(), masked[:, -1].tolist()
    ([1.0, 1.0], [0.0, 1.0])
    """
    x = jnp.asarray(x)
    qkv = _project_all(x, kernel, bias, queries)
    probe_qkv = _project_all(stop_gradient(x), probe, None, queries)
    return _attend_by_head(qkv, probe_qkv, mask, num_heads, axis, attend)


def token_mask(
    mask: Mask, tokens: int, heads: int, dtype: DTypeLike
) -> Float[Array, "tokens #heads 1"]:
    """Checks a layer's mask, and lays it out as the queries and keys are."""
    mask = stop_gradient(jnp.asarray(mask, dtype))
    if mask.shape not in ((tokens,), (heads, tokens)):
        raise ValueError(f"mask must be [{tokens}] or [{heads}, {tokens}]; got {list(mask.shape)}.")
    return jnp.atleast_2d(mask).T[..., None]


def softmax_attention(query: Array, key: Array, value: Array) -> Array:
    """Plain attention, with the softmax in float32."""
    return _mix(_softmax(_scores(query, key)), value)


def _paired_softmax(
    query: Array, key: Array, value: Array, probes: Sequence[Array], mask: Array, axis: str
) -> Array:
    """Both gradients share ∇A, so the masked gradient adds only one or two products."""
    query_probe, key_probe, value_probe = probes
    if axis == "query":  # ∇Q' = m ⊙ ∇Q, ∇K' = ∇Aᵀ·(m ⊙ Q) and ∇V' = Sᵀ·(m ⊙ ∇F).
        probe_scores = _scores(masked_tokens(stop_gradient(query), mask), key_probe)
        query = share_gradient(query, masked_tokens(query_probe, mask))
    else:  # ∇Q' = ∇A·(m ⊙ K), ∇K' = m ⊙ ∇K and ∇V' = m ⊙ ∇V.
        probe_scores = _scores(query_probe, masked_tokens(stop_gradient(key), mask))
        key = share_gradient(key, masked_tokens(key_probe, mask))
        value = share_gradient(value, masked_tokens(value_probe, mask))
    weights = _softmax(share_gradient(_scores(query, key), probe_scores))
    if axis == "key":
        return _mix(weights, value)
    return share_gradient(
        _mix(weights, value), masked_tokens(_mix(stop_gradient(weights), value_probe), mask)
    )


def _paired_custom(
    query: Array,
    key: Array,
    value: Array,
    probes: Sequence[Array],
    mask: Array,
    axis: str,
    attend: Attend,
) -> Array:
    if axis == "query":
        # Masking rows equals an ordinary backward pass of the masked cotangent, which a second call
        # provides. Both calls have the same inputs, so XLA runs their forward pass once.
        output = attend(query, key, value)
        inputs = [
            share_gradient(stop_gradient(x), p)
            for x, p in zip((query, key, value), probes, strict=True)
        ]
        attend_explicit, closed_over = jax.closure_convert(lambda *qkv: attend(*qkv), *inputs)
        second_call = attend_explicit(*inputs, *stop_gradient(closed_over))
        return share_gradient(output, masked_tokens(second_call, mask))

    # Masking columns scales the gradients of K and V by token. That of Q becomes ∇A·(m ⊙ K), which
    # is the gradient of a block of zeros appended to Q when m ⊙ K is appended to K.
    (query_probe, key_probe, value_probe), depth = probes, value.shape[-1]
    doubled_query = [query, share_gradient(jnp.zeros_like(query), query_probe)]
    doubled_key = [
        share_gradient(key, masked_tokens(key_probe, mask)),
        stop_gradient(masked_tokens(key, mask)),
    ]
    doubled_value = [share_gradient(value, masked_tokens(value_probe, mask)), jnp.zeros_like(value)]
    query, key, value = (
        jnp.concatenate(x, axis=-1) for x in (doubled_query, doubled_key, doubled_value)
    )
    return attend(query * math.sqrt(2), key, value)[..., :depth]


def _scores(query: Array, key: Array) -> Float[Array, "*batch heads queries keys"]:
    query, key = query.swapaxes(-2, -3) / math.sqrt(query.shape[-1]), key.swapaxes(-2, -3)
    return jnp.einsum("...qd,...kd->...qk", query, key, preferred_element_type=jnp.float32)


def _mix(weights: Array, value: Array) -> Array:
    return (weights.astype(value.dtype) @ value.swapaxes(-2, -3)).swapaxes(-2, -3)


def _attend_by_head(
    qkv: list[Array],
    probes: list[Array],
    mask: Mask | None,
    num_heads: int,
    axis: str,
    attend: Attend | None = None,
) -> Array:
    query, key, value, *probes = (
        einops.rearrange(x, "... (h d) -> ... h d", h=num_heads) for x in (*qkv, *probes)
    )
    output = paired_attention(query, key, value, probes, mask, axis=axis, attend=attend)
    return einops.rearrange(output, "... h d -> ... (h d)")


def _project_all(
    x: Array, kernel: ArrayLike, bias: ArrayLike | None, queries: int | None
) -> list[Array]:
    if queries is None:
        return jnp.split(_project(x, kernel, bias), 3, axis=-1)
    cut = [jnp.shape(kernel)[1] // 3]
    kernels = jnp.split(kernel, cut, axis=1)
    biases = (None, None) if bias is None else jnp.split(bias, cut)
    keys_and_values = jnp.split(_project(x, kernels[1], biases[1]), 2, axis=-1)
    return [_project(x[..., :queries, :], kernels[0], biases[0]), *keys_and_values]


def _project(x: Array, kernel: ArrayLike, bias: ArrayLike | None = None) -> Array:
    rows = x.reshape(-1, x.shape[-1]) @ kernel  # One matrix is much the fastest on a CPU.
    rows = rows if bias is None else rows + jnp.asarray(bias)[None]
    # On a GPU, XLA would fuse the split into heads into the backward product, which Triton then
    # cannot tile.
    rows = jax.lax.platform_dependent(rows, cuda=jax.lax.optimization_barrier, default=lambda x: x)
    return rows.reshape(*x.shape[:-1], -1)


def masked_tokens(x: Array, mask: Float[Array, "tokens #heads 1"]) -> Array:
    """Multiplies [*batch, tokens, heads, depth] by the mask of its leading tokens."""
    return x * jnp.broadcast_to(mask[: x.shape[-3]], x.shape).astype(x.dtype)


@jax.custom_jvp
def _softmax(scores: Array) -> Array:
    """A softmax that saves only its output for the backward pass, and not the exponentials."""
    return jax.nn.softmax(scores)


@_softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    weights, (tangent,) = _softmax(*primals), tangents
    return weights, weights * (tangent - (weights * tangent).sum(-1, keepdims=True))


@jax.custom_jvp
def share_gradient(value: Array, source: Array) -> Array:
    """Returns `value`, but passes its gradient to `source` as well."""
    return value


@share_gradient.defjvp
def _graft_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return share_gradient(*primals), tangents[0] + tangents[1].astype(tangents[0].dtype)


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    """Raises unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
