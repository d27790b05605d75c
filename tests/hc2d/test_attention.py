import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hc2d_jax
from tests.helpers import golden, run_with_lone_copy

GOLDEN = golden("hc2d")
LOSSES = [hc2d_jax.introspection_loss, hc2d_jax.positive_loss, hc2d_jax.asymmetric_loss]


@pytest.mark.parametrize(
    ("name", "loss", "teacher", "options"),
    [
        ("core", hc2d_jax.introspection_loss, "snapshot", {"alpha": 1, "beta": 0, "gamma": 0}),
        (
            "uniformity",
            hc2d_jax.introspection_loss,
            "snapshot",
            {"alpha": 0, "beta": 1, "gamma": 0},
        ),
        ("cosine", hc2d_jax.introspection_loss, "snapshot", {"alpha": 0, "beta": 0, "gamma": 1}),
        ("introspection", hc2d_jax.introspection_loss, "snapshot", {}),
        ("positive", hc2d_jax.positive_loss, "snapshot", {}),
        ("asymmetric", hc2d_jax.asymmetric_loss, "hippocampal", {}),
    ],
)
def test_value_and_gradient_match_golden(name, loss, teacher, options):
    value, (grad, teacher_grad) = jax.value_and_grad(loss, (0, 1))(
        GOLDEN["student"], GOLDEN[teacher], **options
    )
    np.testing.assert_allclose(value, GOLDEN[name], rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(grad, GOLDEN[f"{name}_grad"], rtol=1e-5, atol=1e-5)
    assert not teacher_grad.any()


@pytest.mark.parametrize(
    ("teacher", "mask"), [("snapshot", "core_mask"), ("hippocampal", "anchor_mask")]
)
def test_masks_match_golden(teacher, mask):
    np.testing.assert_array_equal(hc2d_jax.top_mass_mask(GOLDEN[teacher], 0.8), GOLDEN[mask])


@pytest.mark.parametrize(
    ("patches", "mass", "count"), [(10, 0.8, 8), (100, 0.7, 70), (64, 1.0, 64), (7, 1e-9, 1)]
)
def test_ties_go_to_the_lower_index(patches, mass, count):
    mask = hc2d_jax.top_mass_mask(np.full((1, 1, patches), 1 / patches, np.float32), mass)
    assert mask[0, 0].tolist() == [index < count for index in range(patches)]


@pytest.mark.parametrize("seed", range(5))
def test_mask_is_the_shortest_prefix_of_a_stable_sort(seed):
    rng = np.random.default_rng(seed)
    rows = rng.multinomial(64, rng.dirichlet(np.ones(16)), size=12) / 64  # Exact, with many ties.
    mass = rng.uniform(0.1, 0.99)
    masks = hc2d_jax.top_mass_mask(rows.reshape(3, 4, 16), mass).reshape(12, 16)
    for row, mask in zip(rows, np.asarray(masks), strict=True):
        order = np.argsort(-row, kind="stable")
        count = np.searchsorted(np.cumsum(row[order]), mass) + 1
        assert set(np.flatnonzero(mask)) == set(order[:count])


ONE_HOT, OTHER_HOT = np.eye(4, dtype=np.float32)[:2, None, None]
UNIFORM = np.full((1, 1, 4), 0.25, np.float32)  # Its top 0.8 is every patch.


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("student", [ONE_HOT, UNIFORM, 0 * UNIFORM])
@pytest.mark.parametrize("teacher", [ONE_HOT, OTHER_HOT, UNIFORM, 0 * UNIFORM])
def test_degenerate_rows_stay_finite(loss, student, teacher):
    value, grad = jax.value_and_grad(loss)(student, teacher)
    assert np.isfinite(value) and np.isfinite(grad).all()


@pytest.mark.parametrize("loss", LOSSES)
def test_weightless_examples_do_not_count(loss):
    student, teacher = GOLDEN["student"], GOLDEN["snapshot"]
    weighted = loss(student, teacher, weight=np.array([1, 1, 0]))
    np.testing.assert_allclose(weighted, loss(student[:2], teacher[:2]), rtol=1e-5)
    assert loss(student, teacher, weight=np.zeros(3)) == 0


@pytest.mark.parametrize("loss", LOSSES)
def test_bfloat16_is_summed_in_float32(loss):
    student, teacher = (jnp.asarray(GOLDEN[name], jnp.bfloat16) for name in ("student", "snapshot"))
    assert loss(student, teacher) == loss(student.astype("f4"), teacher.astype("f4"))


def test_anchor_from_the_mean_over_heads():
    teacher = np.float32([[[0.7, 0.1, 0.2], [0.1, 0.7, 0.2]]])  # The mean's top 0.7 is [0, 1].
    student = np.float32([[[0.25, 0.25, 0.5]] * 2])
    shared = hc2d_jax.asymmetric_loss(student, teacher, mass=0.7, per_head=False)
    np.testing.assert_allclose(shared, 0.875 * np.log(0.875 / 0.5), rtol=1e-5)
    np.testing.assert_allclose(hc2d_jax.asymmetric_loss(student, teacher, mass=0.7), 0, atol=1e-6)


def test_mismatched_shapes_are_named():
    with pytest.raises((ValueError, TypeError), match="17"):
        hc2d_jax.positive_loss(np.ones((2, 3, 17)), np.ones((2, 3, 16)))


def test_whole_attention_maps_are_not_taken_in_silence(recwarn):
    of_class_tokens, whole = np.full((2, 3, 4, 4), 1 / 4), np.full((2, 3, 17, 17), 1 / 17)
    hc2d_jax.positive_loss(of_class_tokens, of_class_tokens)
    assert not recwarn
    with pytest.warns(UserWarning, match="class token's row"):
        hc2d_jax.positive_loss(whole, whole)


def test_works_when_copied_alone(tmp_path):
    code = "import hc2d_jax, numpy; print(hc2d_jax.top_mass_mask(numpy.eye(3), 0.5).sum())"
    assert run_with_lone_copy("hc2d_jax", tmp_path, "-c", code).strip() == "3"
