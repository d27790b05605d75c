import jax
import jax.numpy as jnp
import numpy as np
import pytest

import arcl_jax
from tests.helpers import golden

GOLDEN = golden("arcl")
AXES = ["key", "query"]
OWN = {"attend": jax.nn.dot_product_attention}


def by_head(qkv):
    return list(jnp.unstack(qkv.reshape(*qkv.shape[:2], 3, 3, -1), axis=2))


def gradients(
    axis,
    mask=GOLDEN["mask"],
    probe=0.0,
    dtype=jnp.float32,
    cotangent=GOLDEN["cotangent"],
    queries=None,
    **options,
):
    def loss(x, kernel, probe):
        query, key, value = by_head(x @ kernel + GOLDEN["bias"].astype(dtype)[None, None])
        probes = by_head(jax.lax.stop_gradient(x) @ probe)
        probes[0] = probes[0][:, :queries]
        output = arcl_jax.paired_attention(
            query[:, :queries], key, value, probes, mask, axis=axis, **options
        ).reshape(len(x), -1, 12)
        return (output * cotangent[:, : output.shape[1]]).sum(), output

    arguments = GOLDEN["x"], GOLDEN["kernel"], np.full((12, 36), probe)
    return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(
        *(jnp.asarray(a, dtype) for a in arguments)
    )


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("options", [{}, OWN, OWN | {"default_scale": True}])
def test_matches_golden_whatever_the_probe_holds(axis, options):
    (x_grad, plain, masked), output = gradients(axis, probe=np.nan, **options)
    np.testing.assert_allclose(output, GOLDEN["output"], atol=1e-4)
    np.testing.assert_allclose(x_grad, GOLDEN["x_grad"], atol=1e-4)
    np.testing.assert_allclose(plain, GOLDEN["kernel_grad"], atol=1e-4)
    np.testing.assert_allclose(masked, GOLDEN[f"masked_grad_{axis}"], atol=1e-4)


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("attend", [None, jax.nn.dot_product_attention])
def test_leading_queries_give_what_all_do_when_the_rest_go_unused(axis, attend):
    grads, output = gradients(axis, queries=4, attend=attend)
    expected, _ = gradients(axis, cotangent=GOLDEN["cotangent"] * (np.arange(10) < 4)[:, None])
    np.testing.assert_allclose(output, GOLDEN["output"][:, :4], atol=1e-4)
    for ours, theirs in zip(grads, expected, strict=True):
        assert theirs.any()
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("axis", AXES)
def test_each_head_obeys_its_own_mask(axis):
    (_, _, masked), _ = gradients(axis, np.stack([np.zeros(10), np.ones(10), GOLDEN["mask"]]))
    heads = [
        grad.reshape(12, 3, 3, 4)
        for grad in (masked, GOLDEN["kernel_grad"], GOLDEN[f"masked_grad_{axis}"])
    ]
    assert not heads[0][:, :, 0].any()
    for head in (1, 2):
        np.testing.assert_allclose(heads[0][:, :, head], heads[head][:, :, head], atol=1e-4)


@pytest.mark.parametrize("axis", AXES)
def test_bfloat16(axis):
    (_, _, masked), output = gradients(axis, dtype=jnp.bfloat16)
    assert masked.dtype == output.dtype == jnp.bfloat16
    expected = GOLDEN[f"masked_grad_{axis}"]
    assert np.linalg.norm(masked.astype("f4") - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("axis", AXES)
def test_a_trained_bias_inside_the_routine_keeps_its_plain_gradient(axis):
    rng = np.random.default_rng(0)
    qkv, bias = (
        jnp.asarray(rng.normal(size=(3, 2, 10, 3, 4))),
        jnp.asarray(rng.normal(size=(1, 3, 10, 10))),
    )

    def plain(bias):
        return jnp.sin(jax.nn.dot_product_attention(*qkv, bias)).sum()

    def paired(bias, probes):
        def attend(*qkv):
            return jax.nn.dot_product_attention(*qkv, bias)

        return jnp.sin(
            arcl_jax.paired_attention(*qkv, list(probes), GOLDEN["mask"], axis=axis, attend=attend)
        ).sum()

    np.testing.assert_allclose(
        jax.jit(jax.grad(paired, (0, 1)))(bias, qkv)[0], jax.jit(jax.grad(plain))(bias), atol=1e-5
    )


def test_the_probes_projection_is_not_computed():
    def flops(function):
        arguments = np.ones((64, 8, 96), "f4"), np.ones((96, 288), "f4"), np.ones((96, 288), "f4")
        return jax.jit(function).lower(*arguments).compile().cost_analysis()["flops"]

    def attend(x, kernel, probe):
        probes = by_head(x @ probe)
        return arcl_jax.paired_attention(*by_head(x @ kernel), probes, np.ones(8), axis="query")

    assert flops(attend) < 1.2 * flops(lambda x, kernel, probe: x @ kernel)


@pytest.mark.parametrize(
    ("axis", "mask", "message"),
    [
        ("rows", GOLDEN["mask"], "'key', 'query'; got 'rows'"),
        ("key", np.ones((2, 10)), r"\[3, tokens\]"),
    ],
)
def test_bad_arguments(axis, mask, message):
    with pytest.raises(ValueError, match=message):
        gradients(axis, mask)


@pytest.mark.parametrize("axis", AXES)
def test_no_mask_lets_everything_pass(axis):
    (_, _, masked), _ = gradients(axis, mask=None)
    np.testing.assert_allclose(masked, GOLDEN["kernel_grad"], atol=1e-4)


@pytest.mark.parametrize("axis", AXES)
def test_protected_attention_matches_golden(axis):
    def loss(params):
        def project(x):
            qkv = x @ params["kernel"] + GOLDEN["bias"][None, None]
            return jnp.unstack(qkv.reshape(*x.shape[:2], 3, 3, 4), axis=2)

        output, _ = arcl_jax.protected_attention(project, params["x"], GOLDEN["mask"], axis=axis)
        return (output.reshape(GOLDEN["output"].shape) * GOLDEN["cotangent"]).sum()

    params = {name: GOLDEN[name] for name in ("x", "kernel")}
    _, grads = jax.jit(arcl_jax.paired_value_and_grad(loss))(params)
    np.testing.assert_allclose(grads["kernel"].masked, GOLDEN[f"masked_grad_{axis}"], atol=1e-4)
    np.testing.assert_allclose(grads["kernel"].plain, GOLDEN["kernel_grad"], atol=1e-4)
    np.testing.assert_allclose(grads["x"], GOLDEN["x_grad"], atol=1e-4)
    with pytest.raises(TypeError, match="would ignore its mask"):
        jax.eval_shape(jax.grad(loss), params)
