"""Causal, padded and grouped-query attention, against whole matrices written out in NumPy."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import arcl_jax
import hc2d_jax
from arcl_jax import linen

RNG = np.random.default_rng(0)
TOKENS, LENGTHS = 9, (9, 6)
QUERY, COTANGENT = RNG.normal(size=(2, 2, TOKENS, 4, 8)).astype("f4")
KEY, VALUE = RNG.normal(size=(2, 2, TOKENS, 2, 8)).astype("f4")  # Two query heads share each.
MASK = RNG.random((4, TOKENS)).astype("f4")
VALID = np.arange(TOKENS) < np.array(LENGTHS)[:, None]
ALLOWED = np.tri(TOKENS, dtype=bool) & VALID[:, None, None]


def causal(scale):
    return functools.partial(jax.nn.dot_product_attention, mask=ALLOWED, scale=scale)


def by_hand(axis, mask, scale, allowed):
    """Returns the output, and equation 5's masked gradients of Q, K and V."""
    q, d_output = QUERY.swapaxes(1, 2), COTANGENT.swapaxes(1, 2)
    k, v = (np.repeat(x.swapaxes(1, 2), 2, axis=1) for x in (KEY, VALUE))
    weights = np.exp(scale * q @ k.mT) * allowed
    weights /= weights.sum(-1, keepdims=True)
    d_weights = d_output @ v.mT
    d_scores = scale * weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    mask = mask[..., None, :] if axis == "key" else mask[..., None]
    shared = (d_scores * mask).mT @ q, (weights * mask).mT @ d_output
    parts = weights @ v, d_scores * mask @ k, *(x[:, ::2] + x[:, 1::2] for x in shared)
    return [part.swapaxes(1, 2) for part in parts]


def by_lanes(mask, qkv=(QUERY, KEY, VALUE), **options):
    def loss(qkv):
        output, _ = arcl_jax.protected_attention(lambda _: qkv, (), mask, **options)
        return (output * COTANGENT).sum(), output

    (_, output), pairs = jax.jit(arcl_jax.paired_value_and_grad(loss, has_aux=True))(qkv)
    assert all(np.isfinite(pair.plain).all() for pair in pairs)
    return output, *(pair.masked for pair in pairs)


def by_probes(mask, qkv=(QUERY, KEY, VALUE), **options):
    def loss(probes, qkv):
        output = arcl_jax.paired_attention(*qkv, probes, mask, **options)
        return (output * COTANGENT).sum(), output

    masked, output = jax.jit(jax.grad(loss, has_aux=True))(qkv, qkv)
    return output, *masked


@pytest.mark.parametrize("engine", [by_lanes, by_probes])
@pytest.mark.parametrize(
    ("axis", "attend", "mask"),
    [
        ("query", None, MASK[0]),
        ("key", None, MASK),
        ("query", causal(1.0), MASK),
        ("key", causal(1.0), MASK[0]),
        ("key", causal(None), MASK),
    ],
    ids=["query", "key", "query causal", "key causal scaled", "key causal"],
)
def test_grouped_queries_under_any_scale(engine, axis, attend, mask):
    scale = attend and attend.keywords["scale"]
    expected = by_hand(axis, mask, scale or 8**-0.5, ALLOWED if attend else True)
    for ours, theirs in zip(engine(mask, axis=axis, attend=attend), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("engine", [by_lanes, by_probes])
def test_a_routine_that_is_no_dot_product_keeps_its_output_and_shows_in_the_gradient(engine):
    def cosine(query, key, value):
        return causal(3.0)(query, key / jnp.linalg.norm(key, axis=-1, keepdims=True), value)

    output, of_query, *_ = engine(MASK[0], axis="key", attend=cosine)
    np.testing.assert_allclose(output, jax.jit(cosine)(QUERY, KEY, VALUE), atol=1e-6)
    assert np.isnan(of_query).all()


@pytest.mark.parametrize("power", [1, 0.75])
def test_a_scale_that_falls_faster_with_the_depth_is_right_or_nan(power):
    def attend(query, key, value):
        return causal(0.3 * query.shape[-1] ** -power)(query, key, value)

    _, of_query, *_ = by_lanes(MASK[0], axis="key", attend=attend)
    expected = by_hand("key", MASK[0], 0.3 / 8, ALLOWED)[1]
    np.testing.assert_allclose(of_query, expected if power == 1 else np.nan, atol=1e-5)


def test_a_mask_leaves_every_bit_of_a_bfloat16_output():
    qkv = tuple(x.astype(jnp.bfloat16) for x in (QUERY, KEY, VALUE))
    output, of_query, *_ = by_lanes(MASK[0], qkv, axis="key", attend=causal(None))
    np.testing.assert_array_equal(output, jax.jit(causal(None))(*qkv))
    assert np.isfinite(of_query).all()


@pytest.mark.parametrize("length", [5, 12])
def test_a_mask_is_cut_to_a_shorter_sequence_and_passes_the_rest_of_a_longer_one(length):
    mask = np.linspace(0, 1, length, dtype="f4")
    fitted = np.append(mask, np.ones(TOKENS))[:TOKENS]
    expected = by_hand("query", fitted, 8**-0.5, True)
    for ours, theirs in zip(by_lanes(mask), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def causal_attention(tokens, layers=2):
    weights = np.exp(2 * RNG.normal(size=(1, layers, 2, tokens, tokens))) * np.tri(tokens)
    return (weights / weights.sum(-1, keepdims=True)).astype("f4")


ATTENTION = causal_attention(TOKENS)
# That sequence with padding on the right, with padding on the left, and a row of padding alone.
PADDED = np.full((3, 2, 2, 12, 12), np.nan, "f4")
PADDED[0, ..., :9, :9] = PADDED[1, ..., 3:, 3:] = ATTENTION[0]
IS_TOKEN = np.array([np.arange(12) < 9, np.arange(12) >= 3, np.zeros(12, bool)])


@pytest.mark.parametrize(("query", "rows"), [("last", [8]), ("all", range(9))])
def test_the_query_token_by_hand(query, rows):
    first, second = (np.eye(TOKENS) + ATTENTION[0].mean(1)) / 2
    expected = np.stack([first, second @ first])[:, rows].mean(1)[:, 1:]
    np.testing.assert_allclose(arcl_jax.rollout(ATTENTION, query=query)[0], expected, atol=1e-6)
    own = ATTENTION[0, 0][:, rows].mean(1)[:, 1:]
    ours = hc2d_jax.query_attention(ATTENTION[:, 0], query=query)[0]
    np.testing.assert_allclose(ours, own / own.sum(-1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize(
    ("query", "rule"), [("last", "released"), ("all", "paper"), ("first", "fixed")]
)
def test_padding_changes_no_mask_and_protects_nothing(query, rule):
    attention, padded = (x.mT if query == "first" else x for x in (ATTENTION, PADDED))
    (alone,) = np.asarray(arcl_jax.image_masks(attention, query=query, rule=rule))
    masks = np.asarray(arcl_jax.image_masks(padded, query=query, rule=rule, valid=IS_TOKEN))
    assert 0 < alone[:, 1:].mean() < 1
    np.testing.assert_array_equal([masks[0, :, :9], masks[1, :, 3:]], [alone, alone])
    assert (masks.swapaxes(1, 2)[~IS_TOKEN] == 1).all()


def test_padding_changes_no_drift_and_none_of_hc2ds_losses():
    def figures(attention, valid=None, weight=None):
        maps = arcl_jax.rollout(attention, query="last", valid=valid)
        pair = [
            hc2d_jax.query_attention(attention[:, layer], query="last", valid=valid)
            for layer in (0, 1)
        ]
        losses = hc2d_jax.introspection_loss, hc2d_jax.positive_loss, hc2d_jax.asymmetric_loss
        drift = arcl_jax.attention_drift(maps[:, 0], maps[:, 1])
        return jnp.stack([drift, *(loss(*pair, weight=weight) for loss in losses)])

    alone = jax.jit(figures)(ATTENTION)
    assert np.isfinite(alone).all() and alone.all()
    padded = jax.jit(figures)(PADDED, IS_TOKEN, np.array([1, 1, 0]))
    np.testing.assert_allclose(padded, alone, rtol=1e-5)


def test_a_routine_that_zeroes_its_padding_leaves_hc2ds_gradient_finite():
    def attention_fn(query, key, value):
        return jax.nn.dot_product_attention(query, key, value, query_seq_lengths=np.int32(LENGTHS))

    layer = nn.MultiHeadDotProductAttention(2, use_bias=False, attention_fn=attention_fn)

    def loss(params):
        maps = linen.attention_maps(layer.apply, params, QUERY[:, :, 0])
        rows = hc2d_jax.query_attention(maps[:, 0], query="last", valid=VALID)
        return hc2d_jax.positive_loss(rows, rows[:, ::-1])

    grads = jax.jit(lambda: jax.grad(loss)(layer.init(jax.random.key(0), QUERY[:, :, 0])))()
    kernel = grads["params"]["key"]["kernel"]
    assert np.isfinite(kernel).all() and kernel.any()


def test_a_sequence_too_short_for_a_threshold_is_protected_whole():
    valid = np.arange(12) < np.array([[1], [2], [3]])
    masks = arcl_jax.image_masks(PADDED[[0, 0, 0]], query="last", valid=valid)
    np.testing.assert_array_equal(masks[:, 0], ~valid)


@pytest.mark.parametrize(("query", "spread"), [("all", 1), ("last", 0.1), ("last", 0.5)])
def test_no_layer_of_a_deep_causal_model_is_masked_whole(query, spread):
    logits = spread * np.random.default_rng(1).normal(size=(4, 6, 2, 128, 128))
    weights = np.exp(logits) * np.tri(128)
    masks = arcl_jax.image_masks(weights / weights.sum(-1, keepdims=True), query=query)
    assert (np.asarray(masks).mean(axis=(0, 2)) > 0.05).all()


def test_a_long_sequence_is_not_masked_whole():
    maps = RNG.dirichlet(np.full(4096, 2.0)).astype("f4")
    assert 0.2 < (maps <= float(arcl_jax.threshold(maps))).mean() < 1


def test_batches_of_two_lengths_give_the_mean_of_their_padded_masks():
    short, long = RNG.random((2, 1, 3)) < 0.5, RNG.random((3, 1, 5)) < 0.5
    expected = np.vstack([np.pad(short, ((0, 0), (0, 0), (0, 2)), constant_values=1), long]).mean(0)
    for first, second in ((short, long), (long, short)):
        mean = arcl_jax.update_mask_mean(arcl_jax.update_mask_mean(None, first), second)
        np.testing.assert_allclose(mean.mask, expected, rtol=1e-6)


EMPTY = {
    "rollout": lambda: arcl_jax.rollout(ATTENTION),
    "masks": lambda: arcl_jax.image_masks(ATTENTION),
    "jitted masks": lambda: (
        arcl_jax.update_mask_mean(None, jax.jit(arcl_jax.image_masks)(ATTENTION)).mask
    ),
    "drift": lambda: arcl_jax.attention_drift(*[jax.jit(arcl_jax.rollout)(ATTENTION)[:, -1]] * 2),
    "hc2d": lambda: hc2d_jax.query_attention(ATTENTION[:, 0], query="first"),
}


@pytest.mark.parametrize("name", EMPTY)
def test_the_first_token_of_a_causal_model_is_refused(name):
    with pytest.raises(ValueError, match="query='last'"):
        EMPTY[name]()
